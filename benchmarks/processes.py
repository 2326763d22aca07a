"""The processes that benchmarks start, and what they use."""

import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

MEMORY_CAP = 8 << 30


def cap_memory() -> None:
    """For this process and each that it starts."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (process.cpu_times() for process in processes))


def peak_memory(process: psutil.Process) -> int:
    """The most that it has ever had resident, on Linux; elsewhere, what it has now."""
    status = Path(f"/proc/{process.pid}/status")
    peak = re.search(r"VmHWM:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return int(peak[1]) << 10 if peak else process.memory_info().rss


@contextmanager
def started(command: list[str], ready: str) -> Iterator[tuple[str, psutil.Process]]:
    """Run a server until the block ends. Gives the first group of the pattern `ready`, once a line matches it."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            match = next(filter(None, (re.match(ready, line) for line in process.stdout or ())), None)
            if match is None:
                raise SystemExit(f"{' '.join(command)} did not start")
            yield match[1], psutil.Process(process.pid)
        finally:
            process.kill()


@contextmanager
def feedline_server(path: Path | str, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    """Gives the server's target and its process."""
    serve = [sys.executable, "-m", "feedline", "serve", str(path), "--port", "0", "--http-port", "0", *flags]
    with started([*serve, "--kernel", "native"], r"Serving on (\S+)") as server:
        yield server
