"""A server with tokens, as strangers and as trainers see it."""

import base64
import json
import logging
import threading
from contextlib import closing
from http.client import HTTPConnection

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

import feedline
import feedline_server as fs
from feedline.v1 import feedline_pb2 as pb
from tests.api.rpc.calls import METHODS, REFLECTION, ask, good_request, pipelines
from tests.commands.test_commands import feedline_command
from tests.folders import numbered_folder
from tests.processes import eventually, metric

ALL, SOME, NONE, WRONG = (f"{word}-0123456789abcdef" for word in ("all", "some", "none", "wrong"))
TOKENS = f"{ALL}\n{SOME} train live\n{NONE} elsewhere\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("guarded")
    (root / "tokens").write_text(TOKENS)
    with fs.serve(pipelines(numbered_folder(root / "photos", 6)), token_file=root / "tokens") as server:
        yield server


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.target) as channel:
        yield channel


def page(server, route, authorization=None, **headers):
    with closing(HTTPConnection(server.http_url.removeprefix("http://"), timeout=30)) as connection:
        connection.request("GET", route, headers=headers | ({"Authorization": authorization} if authorization else {}))
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize("method", METHODS)
def test_each_call_needs_a_token_that_is_for_its_pipeline(channel, method):
    request = good_request(method)
    for token, expected in {None: "UNAUTHENTICATED", WRONG: "UNAUTHENTICATED", NONE: "PERMISSION_DENIED"}.items():
        status, details, responses = ask(channel, method, request, token=token)
        assert (status, responses) == (expected, [])
        assert not any(word in details for word in ("0123456789", "hidden"))
    for token in (ALL, SOME):
        status, _, responses = ask(channel, method, request, token=token)
        assert (status, bool(responses)) == ("OK", True)


@pytest.mark.parametrize("method", [method for method in METHODS if method != "ListPipelines"])
def test_outside_its_scope_a_token_cannot_tell_what_exists(channel, method):
    hidden, absent = (ask(channel, method, good_request(method, name), token=SOME) for name in ("hidden", "absent"))
    assert hidden == ("PERMISSION_DENIED", absent[1].replace("absent", "hidden"), [])
    assert "hidden" not in ask(channel, method, good_request(method, ""), token=SOME)[1]


def test_the_keys_of_a_batch_come_from_the_pipeline_that_was_allowed(channel):
    request = pb.GetKeysRequest(pipeline="hidden", batch=good_request("ReadBatches"))
    assert ask(channel, "GetKeys", request, token=SOME)[0] == "PERMISSION_DENIED"


def test_reflection_needs_a_token_and_health_does_not(channel):
    request = ServerReflectionRequest(list_services="")
    statuses = [ask(channel, REFLECTION, request, token=token)[0] for token in (None, WRONG, SOME)]
    assert statuses == ["UNAUTHENTICATED", "UNAUTHENTICATED", "OK"]
    health, question = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
    assert (
        health.Check(question).status == next(health.Watch(question)).status == health_pb2.HealthCheckResponse.SERVING
    )


def test_a_stranger_is_refused_before_its_request_has_come(channel):
    never = threading.Event()
    call = channel.stream_stream("/feedline.v1.Feedline/LoadBatch")(iter(never.wait, True), timeout=30)
    assert call.code() == grpc.StatusCode.UNAUTHENTICATED
    never.set()


def test_the_client_sees_only_its_pipelines(server):
    for token in (None, WRONG, NONE):
        with pytest.raises(feedline.AccessDeniedError):
            feedline.connect(server.target, token=token)
    with feedline.connect(server.target, token=SOME) as client:
        assert list(client.pipelines()) == ["train", "live"]
        assert len(client.peek("train").ids) == 6
    assert metric(server, "refused_requests_total", reason="token") >= 2


def test_the_commands_take_a_token(server):
    listed = feedline_command("ls", server.target, "--json", "--token", SOME)
    assert list(json.loads(listed.stdout)["pipelines"]) == ["train", "live"]
    refused = feedline_command("peek", server.target, "--token", WRONG, status=2)
    assert (refused.stderr.count("\n"), WRONG in refused.stderr) == (1, False)
    for token, status in {SOME: 0, WRONG: 2}.items():
        shown = feedline_command("top", server.target, "--token", token, status=status).output
        assert ("live" in shown, "hidden" in shown) == (token == SOME, False)


def test_the_status_page_needs_a_token_and_shows_its_pipelines(server):
    refused = [None, f"Bearer {WRONG}", "Bearer", ALL, "Basic ???", "Basic ü", f"Bearer {NONE}"]
    assert [page(server, "/", header)[0] for header in refused] == [401] * 6 + [403]
    assert "hidden:" in page(server, "/", f"Bearer {ALL}")[1]
    for header in (f"bearer {SOME}", f"Basic {base64.b64encode(f'anyone:{SOME}'.encode()).decode()}"):
        status, text = page(server, "/", header)
        assert (status, "train: 6 samples" in text, "hidden:" in text) == (200, True, False)
    assert [page(server, route)[0] for route in ("/healthz", "/readyz", "/metrics")] == [200] * 3


@pytest.mark.parametrize("route", ["/status.json", "/samples.json?pipeline=train"])
def test_the_pages_data_needs_a_token(server, route):
    headers = [None, *(f"Bearer {token}" for token in (WRONG, NONE, SOME, ALL))]
    assert [page(server, route, header)[0] for header in headers] == [401, 401, 403, 200, 200]


def test_the_status_and_the_samples_are_of_the_tokens_pipelines(server, channel):
    for token, names in {SOME: ["train", "live"], ALL: ["train", "hidden", "live"]}.items():
        (answer,) = ask(channel, "GetStatus", b"", token=token)[2]
        shown = json.loads(page(server, "/status.json", f"Bearer {token}")[1])["pipelines"]
        assert [each.name for each in pb.Status.FromString(answer).pipelines] == [p["name"] for p in shown] == names
    hidden, absent = (page(server, f"/samples.json?pipeline={name}", f"Bearer {SOME}") for name in ("hidden", "absent"))
    assert (hidden[0], hidden) == (403, absent)
    assert page(server, "/samples.json?pipeline=absent", f"Bearer {ALL}")[0] == 404


def test_without_a_token_the_page_is_not_for_a_foreign_name(server, serve, folder):
    unguarded, hosts = serve(folder).server, ["localhost:1", "[::1]:1", "site.example", "localhost.example", "["]
    assert [page(unguarded, "/status.json", Host=host)[0] for host in hosts] == [200, 200, 403, 403, 403]
    assert page(unguarded, "/metrics", Host="site.example")[0] == 200
    assert page(server, "/status.json", f"Bearer {ALL}", Host="site.example")[0] == 200


def test_private_metrics_need_a_token_and_show_its_pipelines(folder, tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    with fs.serve(pipelines(folder), token_file=tmp_path / "tokens", private_metrics=True) as server:
        assert [page(server, "/metrics", header)[0] for header in (None, f"Bearer {WRONG}")] == [401, 401]
        shown = {token: page(server, "/metrics", f"Bearer {token}")[1] for token in (ALL, SOME, NONE)}
        assert [('"train"' in text, '"hidden"' in text) for text in shown.values()] == [(1, 1), (1, 0), (0, 0)]
        assert page(server, "/readyz")[0] == 200


@pytest.mark.usefixtures("quick_clocks")
def test_tokens_rotate_and_no_damage_to_the_file_keeps_a_removed_one(folder, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    (file := tmp_path / "tokens").write_text(ALL)
    with fs.serve(pipelines(folder), token_file=file) as server, grpc.insecure_channel(server.target) as channel:

        def admitted():
            request = good_request("GetKeys")
            return [
                token for token in (None, "", ALL, SOME) if ask(channel, "GetKeys", request, token=token)[0] == "OK"
            ]

        with feedline.connect(server.target, token=ALL) as client, client.stream("live", batch_size=1) as live:
            next(live)
            file.write_text(SOME)
            eventually(lambda: admitted() == [SOME])
            with pytest.raises(feedline.AccessDeniedError):
                list(live)

        for damage, said, left in (
            (lambda: file.write_text(f'{ALL}\n"{NONE}"'), "line 2", [ALL]),
            (lambda: file.write_text(f"{ALL}\n{SOME}\n{SOME} live"), "line 3", [ALL]),
            (lambda: file.write_text(ALL, "utf-16"), "UTF-8", []),
            (file.unlink, "No such file", []),
        ):
            file.write_text(f"{ALL}\n{SOME}")
            eventually(lambda: admitted() == [ALL, SOME])
            damage()
            eventually(lambda said=said: said in caplog.text)
            assert (admitted(), metric(server, "access_files_valid")) == (left, 0)
            assert page(server, "/", f"Bearer {SOME}")[0] == 401
        file.write_text("")
        eventually(lambda: metric(server, "access_files_valid"))
        assert admitted() == []
        assert page(server, "/")[0] == 401
        file.write_text(ALL)
        eventually(lambda: admitted() == [ALL])
        assert metric(server, "access_files_valid", pipeline="train") == 1
    assert "0123456789" not in caplog.text
