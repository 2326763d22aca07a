import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

import feedline
import feedline_server as fs
from tests.processes import free_port, metric
from tests.requirements import program


def test_the_target_defaults_to_the_environment(client, monkeypatch):
    with pytest.raises(feedline.InvalidRequestError, match="FEEDLINE_TARGET"):
        feedline.connect()
    monkeypatch.setenv("FEEDLINE_TARGET", client.server.target)
    with feedline.connect() as other:
        assert list(other.pipelines()) == ["train"]
    with pytest.raises(feedline.InvalidRequestError, match="closed"):
        other.pipelines()


@pytest.mark.parametrize("target", ["localhost", "http://localhost:50051", "localhost:99999", 50051])
def test_a_target_that_is_not_host_and_port_is_refused_at_once(target):
    with pytest.raises(feedline.InvalidRequestError, match="host:port"):
        feedline.connect(target)


def test_a_proxy_for_the_internet_is_not_used(client, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("no_proxy", raising=False)
    with feedline.connect(client.server.target, timeout=10) as other:
        assert list(other.pipelines()) == ["train"]


def test_an_absent_server_is_named():
    with pytest.raises(feedline.UnavailableError, match=(target := f"127.0.0.1:{free_port()}")):
        feedline.connect(target, timeout=0.1)


def test_connect_waits_for_a_server_that_is_starting(serve, folder):
    port, began = free_port(), threading.Event()
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(lambda: began.set() or feedline.connect(f"127.0.0.1:{port}"))
        began.wait()
        serve(folder, port=port)
        with connecting.result() as client:
            assert len(client.peek().ids) == 8


def test_several_servers_share_a_stream_and_one_with_other_output_is_left_out(serve, folder):
    servers = [serve(fs.Pipeline(fs.ImageFolder(folder), [fs.RandomCrop(size)])).server for size in (8, 8, 9)]
    targets = [f"127.0.0.1:{free_port()}", *(server.target for server in servers)]
    with (
        feedline.connect(targets) as client,
        pytest.warns(RuntimeWarning, match=f"leaving out the server {targets[3]}"),
    ):
        shapes = {batch.features.shape for batch in client.stream(batch_size=40, epochs=8)}
    assert shapes == {(40, 8, 8, 3)}
    assert [metric(server, "batches_total") > 0 for server in servers] == [True, True, False]


def ask_for_token(request, context):
    """Stands for a proxy that asks for a token, in front of a server without pipelines."""
    if dict(context.invocation_metadata()).get("authorization") != "Bearer sesame":
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
    return b""


@contextmanager
def gatekeeper(cert, key):
    methods = {"ListPipelines": grpc.unary_unary_rpc_method_handler(ask_for_token)}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("feedline.v1.Feedline", methods)])
    tls = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], cert.read_bytes(), True)
    port = server.add_secure_port("127.0.0.1:0", tls)
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0).wait()


def test_the_token_and_certificates_are_presented(tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    request += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([program("openssl"), *request, "-out", cert, "-keyout", key], check=True, capture_output=True)
    monkeypatch.setenv("FEEDLINE_TOKEN", "sesame")
    with gatekeeper(cert, key) as target:
        with feedline.connect(target, ca=cert, cert=cert, key=key) as client:
            assert client.pipelines() == {}
        with pytest.raises(feedline.AccessDeniedError, match="wrong token"):
            feedline.connect(target, token="barley", ca=cert, cert=cert, key=key)
        with pytest.raises(feedline.UnavailableError):
            feedline.connect(target, ca=cert, timeout=0.2)
        with pytest.raises(feedline.InvalidRequestError, match=r"absent\.pem"):
            feedline.connect(target, ca=tmp_path / "absent.pem")
