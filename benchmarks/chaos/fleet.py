"""The servers' and the ranks' processes."""

import re
import resource
import signal
import subprocess
import threading
import time
import urllib.request
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import click
import psutil

from benchmarks.processes import SERVING, awaited, family, running, serve_command
from benchmarks.relay import Relay

HANG_SECONDS = 120.0


class Member:
    """A server behind a relay, whose address stays when the server is started again."""

    def __init__(self, file: Path, processes: int, stack: ExitStack) -> None:
        self._file, self._processes, self._starts = file, processes, 0
        self._running = stack.enter_context(ExitStack())
        self.relay = stack.enter_context(closing(Relay()))

    def start(self) -> None:
        """Each time with other settings, none of which may change a byte."""
        self._starts += 1
        flags = ["--threads", str(self._starts % 2 + self._processes), "--processes", str(self._processes)]
        flags += ["--shared-cache", str(self._starts % 3 * 16)]
        flags += ["--cache-dir", str(self._file.with_name("cache")), *["--no-jpeg-index"] * (self._starts % 4 == 0)]
        self._running.close()
        self.process = self._running.enter_context(running(serve_command(self._file, *flags)))

    def await_ready(self) -> None:
        (deadline := threading.Timer(HANG_SECONDS, self.process.kill)).start()
        try:
            target, self._metrics = awaited(self.process, SERVING), awaited(self.process, r"Metrics at (\S+)")
        finally:
            deadline.cancel()
        self.relay.target = target

    def count(self, series: str) -> float:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self._metrics, timeout=HANG_SECONDS) as response:
            text = response.read().decode()
        return sum(map(float, re.findall(rf"^{re.escape(series)}\S* (\S+)$", text, re.MULTILINE)))

    def await_count(self, series: str, above: float, otherwise: str) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while self.count(series) <= above:
            if time.monotonic() > deadline:
                raise click.ClickException(f"{otherwise} within {HANG_SECONDS:g} s")
            time.sleep(0.2)

    def signal_all(self, number: signal.Signals) -> None:
        for process in family(psutil.Process(self.process.pid)):
            with suppress(psutil.NoSuchProcess):  # A worker may end at any time.
                process.send_signal(number)

    def limit_files(self, size: int) -> None:
        """Lets no file grow beyond a size, which is how a full disk looks to this server alone."""
        for process in family(psutil.Process(self.process.pid)):
            with suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def stop(self, number: signal.Signals) -> None:
        self.process.send_signal(number)
        status = self.process.wait(HANG_SECONDS)
        self.relay.target = None
        if number == signal.SIGTERM and status:
            raise click.ClickException(f"a server ended with status {status} on SIGTERM")


class Rank:
    """Follows what a trainer's process prints."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process
        self.digests: list[str] = []
        self.waits: list[float] = []
        self.transports: set[str] = set()
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        for line in self.process.stdout or ():
            if line.endswith("\n"):
                digest, waited, transport = line.split()
                self.transports.add(transport)
                self.waits.append(float(waited))
                self.digests.append(digest)
