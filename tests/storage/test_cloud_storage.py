"""`gs://`, against a stand-in for Cloud Storage's XML API.

An object is its bytes, or a list of answers to give in turn, in which None stands for a 503.
"""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import feedline_server as fs
from feedline_server.core.errors import OutageError
from feedline_server.storage import FileState, ObjectReader, Piece, watch
from tests.folders import file_of
from tests.processes import eventually
from tests.sources.records.shards import write_tar
from tests.storage.buckets import require_storage

PAGE = 5


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        key = unquote(url.path).removeprefix("/data").removeprefix("/")
        if not key:
            self.send(200, self.listing(objects, {name: values[0] for name, values in parse_qs(url.query).items()}))
        elif key not in objects:
            self.send(404, b"<Error><Code>NoSuchKey</Code></Error>")
        elif isinstance(content := objects[key], list) and (content := content.pop(0)) is None:
            self.send(503, b"")
        else:
            headers = {"ETag": etag(content), "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(content)}"
                content = content[int(span[1]) : int(span[2]) + 1]
            self.send(206 if span else 200, content, headers)

    do_HEAD = do_GET

    def listing(self, objects, query):
        prefix, start = query.get("prefix", ""), int(query.get("continuation-token", 0))
        below = (key.removeprefix(prefix).partition("/") for key in objects if key.startswith(prefix))
        names = sorted({prefix + name + slash for name, slash, _ in below})
        parts = [
            f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"
            if name.endswith("/")
            else f"<Contents><Key>{name}</Key><Size>{len(objects[name])}</Size><ETag>{etag(objects[name])}</ETag>"
            "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
            for name in names[start : start + PAGE]
        ]
        more = f"<NextContinuationToken>{start + PAGE}</NextContinuationToken>" * (start + PAGE < len(names))
        return f"<ListBucketResult>{''.join(sorted(parts))}{more}</ListBucketResult>".encode()

    def send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


@pytest.fixture
def objects(monkeypatch):
    require_storage()
    with Server(("127.0.0.1", 0), Handler) as server:
        server.objects, url = {}, f"http://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.startswith("GOOGLE_")]:
            monkeypatch.delenv(name)
        account = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
        monkeypatch.setenv("GOOGLE_BASE_URL", url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.objects
        server.shutdown()


@pytest.fixture
def piece(monkeypatch):
    monkeypatch.setattr(watch, "_RETRY_PAUSES", (0, 0, 0))
    return Piece("gs://data/a", FileState(2, 0), 0, 2, "a")


def test_a_read_is_attempted_four_times_however_many_layers_watch_it(objects, piece):
    objects["a"] = [None] * 3 + [b"ok"] + [None] * 5
    assert ObjectReader().read([piece], watch.retrying) == [b"ok"]
    with pytest.raises(OutageError, match=r"'a', after 4 attempts: .*HTTP 503"):
        ObjectReader().read([piece], watch.retrying)
    assert objects["a"] == [None]


def test_a_fault_that_a_prefetch_has_met_does_not_fail_the_later_read(objects, piece):
    objects["a"] = [None] * 4 + [b"ok"]
    (reader := ObjectReader()).expect([piece])
    eventually(reader._held._fetches[piece][0].done)
    assert reader.read([piece], watch.retrying) == [b"ok"]


def test_files_and_shards_are_served_as_from_a_local_copy(objects, serve, folder, tmp_path):
    write_tar(tmp_path / "0.tar", {f"{number}.png": file_of(folder, number).read_bytes() for number in range(40)})
    objects.update((str(path.relative_to(tmp_path)), path.read_bytes()) for path in tmp_path.rglob("*.*"))
    pipelines = {
        f"{place} {kind}": fs.Pipeline(source, [fs.RandomCrop(8)], features="image")
        for place, root in {"local": tmp_path, "remote": "gs://data"}.items()
        for kind, source in {
            "files": fs.ImageFolder(f"{root}/photos"),
            "shards": fs.WebDataset(f"{root}/*.tar"),
        }.items()
    }
    client = serve(pipelines, jpeg_index=False)
    for kind in ("files", "shards"):
        local, remote = (next(client.stream(f"{place} {kind}", batch_size=40)) for place in ("local", "remote"))
        assert (remote.features.tobytes(), remote.state) == (local.features.tobytes(), local.state)
