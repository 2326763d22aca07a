"""`feedline serve --ray` on a real cluster."""

import re
import signal
import socket

import psutil
import pytest

import feedline
from tests.folders import file_of
from tests.processes import eventually, get
from tests.ray.clusters import is_alive

pytestmark = pytest.mark.heavy
FREE_PORTS = "--port", 0, "--http-port", 0


def until(process, pattern):
    shown = ""
    while not (found := re.search(pattern, shown)):
        line = process.stdout.readline()
        assert line, process.stderr.read()
        shown += line
    return found


def batches(client):
    return [(batch.ids.tolist(), batch.features.tobytes()) for batch in client.stream(batch_size=4, seed=1)]


def ports_on(cluster, node):
    sockets = [each for process in cluster.feedlines(node) for each in process.net_connections()]
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


def test_a_fleet_spreads_restarts_a_replica_on_its_port_and_stops_cleanly(cluster, folder, serve):
    expected = batches(serve(folder))
    with cluster.running("serve", folder, "--replicas", 2, "--threads", 1, *FREE_PORTS) as process:
        found = until(process, r"Target for trainers: (\S+)")
        assert "train: 40 samples" in found.string
        for url in re.findall(r"Metrics at (\S+)", found.string):
            assert get(url)[0] == 200
        ports = {int(target.rpartition(":")[2]) for target in found[1].split(",")}
        assert [len(ports & ports_on(cluster, node)) for node in ("head", "second")] == [1, 1]

        (port,), (victim,) = ports & ports_on(cluster, "second"), cluster.feedlines("second")
        with feedline.connect(found[1]) as client:
            assert batches(client) == expected
            victim.kill()
            assert batches(client) == expected
        assert until(process, r"Replica \d serves on (\S+),")[1] == f"127.0.0.1:{port}"
        assert port in ports_on(cluster, "second")

        cluster.kill("second")  # Both nodes are on one machine, so the port still holds.
        assert until(process, r"Replica \d serves on (\S+),")[1] == f"127.0.0.1:{port}"
        assert ports <= ports_on(cluster, "head")
        with feedline.connect(f"127.0.0.1:{port}") as client:
            assert batches(client) == expected
        cluster.start("second")

        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, "New target" in out, "Traceback" in err) == (0, False, False)
    assert "It is started again" in err


def test_a_taken_port_gives_a_new_target_sighup_reloads_and_replicas_end_with_a_killed_command(cluster, folder):
    with cluster.running("serve", folder, "--replicas", 1, *FREE_PORTS) as process:
        port, (replica,) = int(until(process, r"Target for trainers: \S+:(\d+)")[1]), cluster.feedlines()
        process.send_signal(signal.SIGSTOP)
        replica.kill()
        eventually(lambda: not psutil.pid_exists(replica.pid))
        with socket.create_server(("127.0.0.1", port)):
            process.send_signal(signal.SIGCONT)
            target = until(process, r"New target for trainers: (\S+)")[1]
        with feedline.connect(target) as client:
            assert client.pipelines()["train"].num_samples == 40
            file_of(folder, 0).unlink()
            process.send_signal(signal.SIGHUP)
            eventually(lambda: client.pipelines()["train"].num_samples == 39)
        (replica,) = cluster.feedlines()
        process.kill()
        eventually(lambda: not is_alive(replica))


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--replicas", 1, "--host", "0.0.0.0"), "--insecure"), (("--replicas", 3, "--threads", 2), "room for 2 of 3")],
)
def test_what_cannot_be_served_is_refused(cluster, folder, flags, message):
    result = cluster.run("serve", folder, *flags, *FREE_PORTS)
    assert (result.returncode, message in result.stderr, "Target" in result.stdout) == (2, True, False)
