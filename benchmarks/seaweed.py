"""A real S3 server on loopback: SeaweedFS, whose program `weed` must be on PATH. The tests start it too."""

import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

BUCKET = "data"
KEY_ID, SECRET = "dummy-key-id", "dummy-secret"
_START_SECONDS = 90
_PARTS = ("master", "volume", "filer", "s3")


@dataclass(frozen=True)
class Seaweed:
    port: int
    pid: int
    store: S3Store
    """A client of its one bucket."""

    def upload(self, files: Mapping[str, Path | bytes]) -> None:
        """By key."""
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.store.put, files, files.values()))


def point_environment_at(port: int) -> None:
    """For this process and its children. Nothing is left that could lead a client anywhere else."""
    for name in list(os.environ):
        if name.startswith("AWS_"):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY_ID,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_METADATA_ENDPOINT=f"http://127.0.0.1:{port}",
        AWS_EC2_METADATA_DISABLED="true",
    )
    for name in ("NO_PROXY", "no_proxy"):
        os.environ[name] = ",".join(filter(None, ["127.0.0.1", os.environ.get(name)]))


@contextmanager
def seaweed(folder: Path) -> Iterator[Seaweed]:
    """Keeps its data in `folder`, and points the environment at itself."""
    identity = {"name": "user", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
    (config := folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = _free_ports([f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")])
    flags: dict[str, Any] = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true", **ports}
    flags |= {"s3.config": config, "master.peers": "none", "master.volumeSizeLimitMB": 1024, "volume.max": 32}
    flags |= {"volume.minFreeSpace": "0"}
    # Only some versions have these, and each is on by default.
    optional = {"master.telemetry": "false", "s3.port.iceberg": 0, "s3.port.lance": 0}
    usage = subprocess.run(["weed", "server", "-h"], capture_output=True, text=True)
    flags |= {name: value for name, value in optional.items() if f"-{name}" in usage.stdout + usage.stderr}
    command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]

    point_environment_at(port := ports["s3.port"])
    store = S3Store(BUCKET, client_options={"allow_http": True}, retry_config={"max_retries": 3})
    environment = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # One volume at a time, and not seven.
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(ports["filer.port"], store):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-3000:]}")
                time.sleep(0.1)
            yield Seaweed(port, process.pid, store)
        finally:
            process.kill()
            for number in ports.values():
                for left in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                    left.unlink(missing_ok=True)


def _free_ports(names: list[str]) -> dict[str, int]:
    """Below 55,536, since it adds 10,000 to a port in places."""
    ports: list[int] = []
    with ExitStack() as stack:
        while len(ports) < len(names):
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            ports += [port] * (port < 55_536)
    return dict(zip(names, ports, strict=True))


def _is_ready(filer_port: int, store: S3Store) -> bool:
    """A bucket is a folder of the filer. Once that is made, and an object can be written, all parts are up."""
    request = urllib.request.Request(f"http://127.0.0.1:{filer_port}/buckets/{BUCKET}/", method="POST")
    try:
        with socket.create_connection(("127.0.0.1", filer_port)):
            pass
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10).close()
        except urllib.error.HTTPError as error:  # It is there already.
            error.close()
        # After its first write it pauses until it is 15 seconds old, and fails writes that come together meanwhile.
        for _ in range(2):
            store.put(".ready", b"ready")
    except (OSError, BaseError):
        return False
    return True
