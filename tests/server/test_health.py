"""The probes fail when a server can make no progress, and a frozen process is replaced."""

import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import feedline_server as fs
from feedline_server.api.rpc.listener import call_on_loop
from feedline_server.server import health
from feedline_server.server.reloading import PipelineReloader
from tests.processes import children_running, eventually, get


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(health, "_TICK_SECONDS", 0.02)
    monkeypatch.setattr(health, "STUCK_SECONDS", 0.1)


def probes(server):
    return [get(server.http_url + route)[0] for route in ("/healthz", "/readyz")]


def test_the_probes_fail_for_as_long_as_the_event_loop_is_blocked(client):
    call_on_loop((released := threading.Event()).wait)
    try:
        eventually(lambda: probes(client.server) == [503, 503])
        assert "event loop" in get(f"{client.server.http_url}/healthz")[1]
    finally:
        released.set()
    eventually(lambda: probes(client.server) == [200, 200])


def test_grpc_health_follows_a_scheduler_that_stands_still(serve, folder, monkeypatch):
    seconds = [1000.0]
    monkeypatch.setattr(PipelineReloader, "stuck_seconds", lambda self: seconds[0])
    with grpc.insecure_channel(serve(folder).server.target) as channel:

        def status():
            return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status

        eventually(lambda: status() == health_pb2.HealthCheckResponse.NOT_SERVING)
        seconds[0] = 0.0
        eventually(lambda: status() == health_pb2.HealthCheckResponse.SERVING)


@pytest.mark.heavy
def test_a_frozen_secondary_process_is_replaced(folder):
    def secondaries():
        return set(children_running("feedline_server.server.secondary")) - earlier

    earlier = set()
    earlier = secondaries()
    with fs.serve(folder, processes=2, threads=2):
        (frozen,) = secondaries()
        frozen.suspend()
        eventually(lambda: secondaries() - {frozen})
        assert not frozen.is_running()
