"""TLS, with certificates that the `openssl` program makes."""

import shutil
import ssl
import subprocess
from contextlib import closing
from http.client import HTTPSConnection

import grpc
import pytest

import feedline
import feedline_server as fs
from tests.api.rpc.calls import ask, good_request
from tests.processes import FEEDLINE, eventually, get
from tests.requirements import program

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("quick_clocks")]


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """The authorities `ours` and `theirs`, each with a certificate for a server and for a client."""
    root = tmp_path_factory.mktemp("pems")

    def make(name, *options):
        key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", f"{name}.key"
        command = [program("openssl"), "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.pem", *options]
        subprocess.run(command, cwd=root, check=True, capture_output=True)

    for ca in ("ours", "theirs"):
        make(ca, "-addext", "keyUsage=critical,keyCertSign")
        for side in ("server", "client"):
            extensions = "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"
            make(f"{ca}-{side}", "-CA", f"{ca}.pem", "-CAkey", f"{ca}.key", *extensions)
    return root


def pair(pems, name):
    return pems / f"{name}.pem", pems / f"{name}.key"


def reaches(server, pems, ca, client=None):
    cert, key = (path.read_bytes() for path in pair(pems, client)) if client else (None, None)
    credentials = grpc.ssl_channel_credentials((pems / f"{ca}.pem").read_bytes(), key, cert)
    with grpc.secure_channel(server.target, credentials, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        return ask(channel, "GetKeys", good_request("GetKeys"))[0] == "OK"


def status_page(server, pems, ca, client=None):
    context = ssl.create_default_context(cafile=pems / f"{ca}.pem")
    if client:
        context.load_cert_chain(*pair(pems, client))
    with closing(HTTPSConnection(server.http_url.removeprefix("http://"), timeout=30, context=context)) as connection:
        try:
            connection.request("GET", "/")
            return connection.getresponse().status
        except OSError:
            return None


def test_a_certificate_is_replaced_under_a_running_stream(folder, pems, tmp_path, caplog):
    cert, key = (shutil.copy(path, tmp_path) for path in pair(pems, "ours-server"))
    with (
        fs.serve(folder, tls_cert=cert, tls_key=key) as server,
        feedline.connect(server.target, ca=pems / "ours.pem") as client,
        grpc.insecure_channel(server.target) as plain,
    ):
        stream = client.stream(batch_size=1)
        next(stream)
        assert ask(plain, "GetKeys", good_request("GetKeys"))[0] == "UNAVAILABLE"
        assert [get(server.http_url + route)[0] for route in ("/", "/readyz", "/metrics")] == [403, 200, 200]

        shutil.copy(pems / "theirs-server.pem", cert)
        eventually(lambda: "cannot be used as the key" in caplog.text)
        assert [reaches(server, pems, ca) for ca in ("ours", "theirs")] == [True, False]
        assert [status_page(server, pems, ca) for ca in ("ours", "theirs")] == [200, None]

        shutil.copy(pems / "theirs-server.key", key)
        eventually(lambda: reaches(server, pems, "theirs"))
        assert [reaches(server, pems, ca) for ca in ("ours", "theirs")] == [False, True]
        assert [status_page(server, pems, ca) for ca in ("ours", "theirs")] == [None, 200]
        assert len(list(stream)) == 39


def test_mutual_tls_admits_only_clients_of_the_authority_in_force(folder, pems, tmp_path, caplog):
    cert, key, authority = pems / "ours-server.pem", tmp_path / "server.key", tmp_path / "clients.pem"
    shutil.copy(pems / "ours-server.key", key)
    shutil.copy(pems / "ours.pem", authority)
    with fs.serve(folder, tls_cert=cert, tls_key=key, tls_client_ca=authority) as server:

        def admitted():
            clients = None, "ours-client", "theirs-client"
            over_grpc = [client for client in clients if reaches(server, pems, "ours", client)]
            return over_grpc, [client for client in clients if status_page(server, pems, "ours", client) == 200]

        assert admitted() == (["ours-client"],) * 2
        flags = ["--ca", pems / "ours.pem", "--cert", pems / "ours-client.pem", "--key", pems / "ours-client.key"]
        assert "train: 40 samples" in subprocess.check_output([*FEEDLINE, "ls", server.target, *flags], text=True)
        authority.write_text("")
        eventually(lambda: "expected a certificate" in caplog.text)
        assert admitted() == ([], [])
        shutil.copy(pems / "theirs.pem", authority)
        eventually(lambda: admitted() == (["theirs-client"],) * 2)

        key.write_text("")
        eventually(lambda: "The old certificate is used" in caplog.text)
        assert admitted() == (["theirs-client"],) * 2
        shutil.copy(pems / "ours.pem", authority)  # Dropped while another file is faulty.
        eventually(lambda: admitted() == ([], []))
        shutil.copy(pems / "ours-server.key", key)
        eventually(lambda: admitted() == (["ours-client"],) * 2)
        authority.unlink()
        eventually(lambda: admitted() == ([], []))


def test_a_connection_does_not_outlast_its_authority(folder, pems, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline_server.api.rpc.listener._CERTIFICATE_SECONDS", 1)
    (cert, key), authority = pair(pems, "ours-server"), tmp_path / "clients.pem"
    authority.write_text((pems / "ours.pem").read_text() + (pems / "theirs.pem").read_text())
    client_cert, client_key = pair(pems, "ours-client")
    dropped_cert, dropped_key = (path.read_bytes() for path in pair(pems, "theirs-client"))
    credentials = grpc.ssl_channel_credentials((pems / "ours.pem").read_bytes(), dropped_key, dropped_cert)
    with (
        fs.serve(folder, tls_cert=cert, tls_key=key, tls_client_ca=authority) as server,
        feedline.connect(server.target, ca=pems / "ours.pem", cert=client_cert, key=client_key) as client,
        grpc.secure_channel(server.target, credentials) as dropped,
    ):
        stream = client.stream(batch_size=1, epochs=None)
        assert ask(dropped, "GetKeys", good_request("GetKeys"))[0] == "OK"
        shutil.copy(pems / "ours.pem", authority)
        eventually(lambda: next(stream) and ask(dropped, "GetKeys", good_request("GetKeys"))[0] != "OK")
        assert len(list(client.stream(batch_size=1))) == 40


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tls_cert": "ours.pem"}, "both"),
        ({"tls_client_ca": "ours.pem"}, "needs --tls-cert"),
        ({"tls_cert": "ours.key", "tls_key": "ours.pem"}, r"ours\.key: expected a certificate"),
        ({"tls_cert": "ours.pem", "tls_key": "theirs.key"}, r"theirs\.key: cannot be used.*mismatch"),
        ({"tls_cert": "ours.pem", "tls_key": "ours.pem"}, r"ours\.pem: cannot be used"),
        ({"tls_cert": "ours.pem", "tls_key": "absent.key"}, r"absent\.key: No such file"),
        ({"tls_cert": "ours.pem", "tls_key": "locked.key"}, r"locked\.key: the key is encrypted"),
    ],
)
def test_a_mistake_in_the_files_is_named(pems, files, message):
    lock = "pkey", "-in", "ours.key", "-aes128", "-passout", "pass:word", "-out", "locked.key"
    subprocess.run([program("openssl"), *lock], cwd=pems, check=True)
    with pytest.raises(feedline.InvalidRequestError, match=message):
        fs.serve(pems, **{name: pems / file for name, file in files.items()})
