"""A token crosses a network without TLS only where both sides have been told to trust that network."""

import socket

import grpc
import psutil
import pytest
from click.testing import CliRunner

import feedline
import feedline_server as fs
from feedline._cli import main
from tests.folders import numbered_folder
from tests.requirements import require

TOKEN = "0123456789abcdef0123"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    numbered_folder((root := tmp_path_factory.mktemp("clear")) / "photos", 6)
    (root / "tokens").write_text(TOKEN)
    return root


@pytest.fixture(scope="module")
def port(root):
    with fs.serve(root / "photos", host="0.0.0.0", token_file=root / "tokens", insecure=True) as server:
        yield server.target.rpartition(":")[2]


@pytest.fixture(scope="module")
def outer_target(port):
    """That server, at an address of this machine that is not loopback."""
    ups = [addresses for name, addresses in psutil.net_if_addrs().items() if psutil.net_if_stats()[name].isup]
    own = [each.address for addresses in ups for each in addresses if each.family == socket.AF_INET]
    require(outer := [address for address in own if not address.startswith("127.")], "needs a network interface")
    return f"{outer[0]}:{port}"


@pytest.fixture
def no_network(monkeypatch):
    """Gives the attempts to look up a name or to open a channel, none of which is carried out."""
    attempts = []

    def record(*arguments, **options):
        attempts.append(arguments)
        raise OSError

    for module, name in ((socket, "getaddrinfo"), (grpc, "insecure_channel"), (grpc, "secure_channel")):
        monkeypatch.setattr(module, name, record)
    return attempts


def test_a_server_refuses_tokens_beyond_loopback_without_tls(root):
    with pytest.raises(feedline.InvalidRequestError, match=r"without TLS.*--tls-cert.*--insecure"):
        fs.serve(root / "photos", host="0.0.0.0", token_file=root / "tokens").stop()


@pytest.mark.parametrize(
    "target",
    [
        *("192.0.2.7:1", "[2001:db8::7]:1", "[::ffff:192.0.2.7]:1", "input.invalid:1", "localhost.invalid:1"),
        *("127.0.0.1.invalid:1", "127.0.0.1:1,192.0.2.7:1"),
    ],
)
def test_a_client_refuses_before_it_looks_up_or_connects(target, no_network, monkeypatch):
    with pytest.raises(feedline.InvalidRequestError, match=r"without TLS.*ca=.*insecure=True.*FEEDLINE_INSECURE"):
        feedline.connect(target, token=TOKEN)
    monkeypatch.setenv("FEEDLINE_TOKEN", TOKEN)
    with pytest.raises(feedline.InvalidRequestError, match="without TLS"):
        feedline.connect(target)
    for command in ("ls", "peek", "bench", "top"):
        result = CliRunner().invoke(main, [command, target])
        assert (result.exit_code, "--insecure" in result.output, TOKEN in result.output) == (2, True, False)
    assert no_network == []


@pytest.mark.parametrize(
    ("variable", "insecure", "message"),
    [
        *((word, None, "without TLS") for word in ("", "0", "False", "no")),
        ("1", False, "without TLS"),
        ("maybe", None, "FEEDLINE_INSECURE must be"),
        ("", "false", "insecure must be"),
    ],
)
def test_only_a_plain_yes_allows_it(variable, insecure, message, no_network, monkeypatch):
    monkeypatch.setenv("FEEDLINE_INSECURE", variable)
    with pytest.raises(feedline.InvalidRequestError, match=message):
        feedline.connect("192.0.2.7:1", token=TOKEN, insecure=insecure)
    assert no_network == []


def test_on_a_trusted_network_the_token_is_sent_and_still_checked(outer_target, monkeypatch):
    feedline.connect(outer_target, token=TOKEN, insecure=True).close()
    for command in ("ls", "top"):
        assert CliRunner().invoke(main, [command, outer_target, "--token", TOKEN, "--insecure"]).exit_code == 0
    with pytest.raises(feedline.AccessDeniedError):
        feedline.connect(outer_target)  # With no token there is nothing to protect, so it is the server that refuses.
    monkeypatch.setenv("FEEDLINE_INSECURE", "True")
    with feedline.connect(outer_target, token=TOKEN) as client:
        assert len(client.peek().ids) == 6
    with pytest.raises(feedline.AccessDeniedError):
        feedline.connect(outer_target, token=TOKEN[::-1])


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "0.0.0.0"])
def test_on_loopback_a_token_needs_no_setting_and_goes_to_no_proxy(host, port, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        feedline.connect(f"{host}:{port}", token=TOKEN, timeout=20).close()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
