"""`gs://`, against a stand-in for Cloud Storage's XML API.

An object is its bytes, or a list of answers to give in turn, in which a number stands for that status. The stand-in
also plays the services that give out tokens.
"""

import gzip
import hashlib
import json
import os
import re
import ssl
import subprocess
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pytest

import feedline_server as fs
from feedline_server.core.errors import OutageError, StorageError
from feedline_server.storage import FileState, ObjectReader, Piece, watch
from tests.folders import file_of
from tests.processes import eventually
from tests.requirements import program
from tests.sources.records.shards import write_tar
from tests.storage.buckets import require_storage

PAGE = 5


class Gzipped(bytes):
    """An object that is stored with `Content-Encoding: gzip`."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        key = unquote(url.path).removeprefix("/data").removeprefix("/")
        self.server.authorizations.append(self.headers.get("Authorization"))
        if url.path == "/v1/credentials":
            self.give_token()
        elif not key:
            self.send(200, self.listing(objects, {name: values[0] for name, values in parse_qs(url.query).items()}))
        elif key not in objects:
            self.send(404, b"<Error><Code>NoSuchKey</Code></Error>")
        elif isinstance(content := objects[key], list) and isinstance(content := content.pop(0), int):
            self.send(content, b"")
        elif isinstance(content, Gzipped) and "gzip" not in self.headers.get("Accept-Encoding", ""):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + gzip.decompress(content))  # It has no length and no range.
        else:
            headers = {"ETag": etag(content), "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
            headers |= {"Content-Encoding": "gzip"} if isinstance(content, Gzipped) else {}
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(content)}"
                content = content[int(span[1]) : int(span[2]) + 1]
            self.send(206 if span else 200, content, headers)

    do_HEAD = do_GET

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.give_token()

    def give_token(self):
        """The answer has the fields of Google's token and impersonation services, and of Amazon's for containers."""
        seconds, token = self.server.token_seconds, "impersonated" if "generateAccessToken" in self.path else "plain"
        if seconds is None:
            self.send(self.server.token_fault, b"{}")
            return
        end = (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
        google = {"access_token": token, "expires_in": seconds, "accessToken": token, "expireTime": end}
        amazon = {"AccessKeyId": "id", "SecretAccessKey": "key", "Token": token, "Expiration": end}
        self.send(200, json.dumps(google | amazon).encode())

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
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    token_seconds, token_fault = 3600, 400


def etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


@pytest.fixture
def cloud(monkeypatch):
    require_storage()
    with Server(("127.0.0.1", 0), Handler) as server:
        server.objects, server.authorizations, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.startswith(("GOOGLE_", "AWS_"))]:
            monkeypatch.delenv(name)
        account = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
        monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, server.url.removeprefix("http://"))
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def objects(cloud):
    return cloud.objects


@pytest.fixture
def credentials(cloud, tmp_path, monkeypatch):
    """Writes a credentials file of the kind that `gcloud iam workload-identity-pools create-cred-config` makes."""

    def write(**more):
        (tmp_path / "identity").write_text("token of another provider")
        federated = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/locations/global/workforcePools/pool/providers/provider",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{cloud.url}/v1/token",
            "credential_source": {"file": str(tmp_path / "identity")},
        }
        (file := tmp_path / "credentials.json").write_text(json.dumps(federated | more))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))

    monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT_KEY")
    return write


@pytest.fixture
def piece(monkeypatch):
    monkeypatch.setattr(watch, "_RETRY_PAUSES", (0, 0, 0))
    return Piece("gs://data/a", FileState(2, 0), 0, 2, "a")


def test_a_read_is_attempted_four_times_however_many_layers_watch_it(objects, piece):
    objects["a"] = [503] * 3 + [b"ok"] + [503] * 5
    assert ObjectReader().read([piece], watch.retrying) == [b"ok"]
    with pytest.raises(OutageError, match=r"'a', after 4 attempts: .*HTTP 503"):
        ObjectReader().read([piece], watch.retrying)
    assert objects["a"] == [503]


def test_a_fault_that_a_prefetch_has_met_does_not_fail_the_later_read(objects, piece):
    objects["a"] = [503] * 4 + [b"ok"]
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


@pytest.mark.parametrize(("status", "message"), [(400, "refuses the request"), (416, "has changed since")])
def test_a_refusal_that_cannot_pass_is_final_at_once(objects, piece, status, message):
    objects["a"] = [status, b"ok"]
    with pytest.raises(StorageError, match=message) as caught:
        read(piece)
    assert (type(caught.value), objects["a"]) == (StorageError, [b"ok"])


def test_federated_credentials_work(cloud, credentials, piece):
    credentials()
    cloud.objects["a"] = b"ok"
    assert (read(piece), cloud.authorizations[-1]) == (b"ok", "Bearer plain")


def test_impersonated_credentials_work(cloud, credentials, piece, tmp_path, monkeypatch):
    """Google's library asks for an impersonated token only over TLS."""
    pem, name = tmp_path / "service.pem", ("-subj", "/CN=service", "-addext", "subjectAltName=IP:127.0.0.1")
    key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", tmp_path / "service.key"
    subprocess.run([program("openssl"), "req", "-x509", *key, *name, "-out", pem], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem, tmp_path / "service.key")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem))
    with Server(("127.0.0.1", 0), Handler) as service:
        service.socket = tls.wrap_socket(service.socket, server_side=True)
        threading.Thread(target=service.handle_request, daemon=True).start()
        accounts = f"https://127.0.0.1:{service.server_port}/v1/projects/-/serviceAccounts"
        credentials(service_account_impersonation_url=f"{accounts}/reader@example.com:generateAccessToken")
        cloud.objects["a"] = b"ok"
        assert (read(piece), cloud.authorizations[-1]) == (b"ok", "Bearer impersonated")


def test_a_public_bucket_is_read_whatever_credentials_the_machine_has(cloud, credentials, piece, monkeypatch):
    credentials(type="unknown")
    cloud.objects["a"] = b"ok"
    with pytest.raises(StorageError, match="no usable credentials"):
        read(piece)
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    assert (read(piece), cloud.authorizations) == (b"ok", [None])


def test_a_failed_renewal_does_no_harm_while_the_old_token_holds(cloud, credentials, piece, monkeypatch):
    monkeypatch.setattr("feedline_server.storage.google_tokens._RENEWAL_PAUSE_SECONDS", 0)
    credentials()
    cloud.objects["a"], cloud.token_seconds = b"ok", 100
    read(piece)
    cloud.token_seconds = None
    time.sleep(0.15)  # obstore waits so long before it asks for another token.
    assert read(piece) == b"ok"


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_failed_renewal_may_pass_but_credentials_that_never_worked_are_refused(
    cloud, credentials, piece, tmp_path, monkeypatch, scheme
):
    credentials()
    monkeypatch.setenv("AWS_ENDPOINT_URL", cloud.url)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", cloud.url)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{cloud.url}/v1/credentials")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "identity"))
    cloud.objects["a"], cloud.token_seconds, piece = b"ok", None, piece._replace(path=f"{scheme}://data/a")
    with pytest.raises(StorageError, match="no usable credentials"):
        read(piece)
    cloud.token_seconds = -1
    assert read(piece) == b"ok"
    cloud.token_seconds = None
    with pytest.raises(OutageError, match="the credentials cannot be renewed"):
        read(piece)
    cloud.token_seconds = 3600
    assert read(piece) == b"ok"


def test_objects_stored_with_a_gzip_encoding_are_served_as_they_were_uploaded(objects, serve, folder, tmp_path):
    write_tar(tmp_path / "0.tar", {f"{number}.png": file_of(folder, number).read_bytes() for number in range(40)})
    (tmp_path / "rows.csv").write_text("x\n" + "".join(f"{number**5}\n" for number in range(5000)))
    objects.update(
        (str(p.relative_to(tmp_path)), Gzipped(gzip.compress(p.read_bytes()))) for p in tmp_path.rglob("*.*")
    )
    cropped = {"steps": [fs.RandomCrop(8)], "features": "image"}
    sources = {"photos": fs.ImageFolder, "0.tar": fs.WebDataset, "rows.csv": fs.Csv}
    client = serve(
        {
            f"{place} {name}": fs.Pipeline(source(f"{root}/{name}"), **({} if source is fs.Csv else cropped))
            for place, root in {"local": tmp_path, "remote": "gs://data"}.items()
            for name, source in sources.items()
        },
        jpeg_index=False,
    )
    for name in sources:
        local, remote = (next(client.stream(f"{place} {name}", batch_size=40)) for place in ("local", "remote"))
        np.testing.assert_equal(remote.features, local.features)


def read(piece):
    return ObjectReader().read([piece], watch.retrying)[0]
