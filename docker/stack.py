"""Runs a server, a trainer and Prometheus on loopback, as Compose does but without Docker, for `make stack`."""

import contextlib
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path

import click
import yaml

ROOT = Path(__file__).resolve().parent.parent
PROMETHEUS = ROOT / "docker/prometheus"
HOST = "127.0.0.1"
STOP_SECONDS = 30  # A server drains for up to 20 seconds.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StackError(click.ClickException):
    exit_code = 2


class ProcessGroup:
    """Holds processes that are stopped together, in the reverse order of their starts."""

    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *command: object) -> None:
        """Start a process in a session of its own, so that Ctrl-C does not stop the server before the trainer."""
        self._processes[name] = subprocess.Popen(list(map(str, command)), start_new_session=True)

    def check(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise StackError(f"{name} has ended with status {process.returncode}")

    def await_ready(self, port: int, route: str) -> None:
        while True:
            self.check()
            with contextlib.suppress(OSError), contextlib.closing(HTTPConnection(HOST, port, timeout=5)) as connection:
                connection.request("GET", route)
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.2)

    def close(self) -> None:
        for number in STOP_SIGNALS:  # A second Ctrl-C must not leave a process running.
            signal.signal(number, signal.SIG_IGN)
        for process in reversed(self._processes.values()):
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def free_ports(wanted: dict[str, int]) -> Iterator[int]:
    """Yield a free port for each flag. Every port is held until all are chosen, so that no two are the same."""
    with contextlib.ExitStack() as held:
        for flag, port in wanted.items():
            try:
                yield held.enter_context(socket.create_server((HOST, port))).getsockname()[1]
            except OSError as error:
                raise StackError(
                    f"cannot listen on port {port}: {error.strerror}. Choose another {flag}, or 0 for any"
                ) from None


def prometheus_configuration(server: str) -> str:
    """Return Compose's configuration for Prometheus, with `server` in place of the name to look up."""
    configuration = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    configuration["rule_files"] = [str(PROMETHEUS / name) for name in configuration["rule_files"]]
    (job,) = configuration["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [server]}]
    return yaml.safe_dump(configuration)


@click.command(context_settings={"show_default": True})
@click.argument("data", required=False)
@click.option("--port", type=click.IntRange(0, 65535), default=50051, help="The gRPC port. 0 picks a free one.")
@click.option("--http-port", type=click.IntRange(0, 65535), default=9051, help="The status page's port.")
@click.option("--prometheus-port", type=click.IntRange(0, 65535), default=9090, help="The port of Prometheus.")
@click.option("--step-seconds", type=click.FloatRange(0), default=0.1, help="How long the trainer's steps take.")
def main(data: str | None, port: int, http_port: int, prometheus_port: int, step_seconds: float) -> None:
    """Serve DATA, or some drawn images, to an example trainer, with Prometheus watching. Ctrl-C stops all three.

    The server takes any further flag as FEEDLINE_<FLAG>.
    """
    if (prometheus := shutil.which("prometheus")) is None:
        raise StackError("Prometheus is not on PATH. Try `apt-get install prometheus` or `brew install prometheus`")
    wanted = {"--port": port, "--http-port": http_port, "--prometheus-port": prometheus_port}
    port, http_port, prometheus_port = free_ports(wanted)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)

    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="feedline-stack-") as scratch,
        contextlib.closing(ProcessGroup()) as stack,
    ):
        configuration = Path(scratch, "prometheus.yml")
        configuration.write_text(prometheus_configuration(f"{HOST}:{http_port}"))
        storage, address = f"--storage.tsdb.path={scratch}/series", f"--web.listen-address={HOST}:{prometheus_port}"
        stack.start("Prometheus", prometheus, f"--config.file={configuration}", storage, address, "--log.level=error")

        if data is None:
            click.echo("Drawing some labelled JPEGs. To use your own, run: make stack DATA=folder")
            subprocess.run([sys.executable, ROOT / "examples/shapes.py", data := f"{scratch}/shapes"], check=True)
        ports = ["--host", HOST, "--port", port, "--http-port", http_port]
        stack.start("the server", sys.executable, "-m", "feedline", "serve", data, *ports)
        stack.await_ready(http_port, "/readyz")
        stack.await_ready(prometheus_port, "/-/ready")

        pace = ["--forever", "--step-seconds", step_seconds]
        stack.start("the trainer", sys.executable, ROOT / "examples/trainer.py", f"{HOST}:{port}", *pace)
        click.echo(f"\nStatus page  http://{HOST}:{http_port}\nPrometheus   http://{HOST}:{prometheus_port}")
        click.echo("Ctrl-C stops all three.\n")
        while True:
            stack.check()
            time.sleep(0.2)


if __name__ == "__main__":
    main()
