"""The processes that benchmarks start, and what they use."""

import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

MEMORY_CAP = 8 << 30
SERVING = r"Serving on (\S+)"


def cap_memory() -> None:
    """For this process and each that it starts."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def family(head: psutil.Process | None = None) -> list[psutil.Process]:
    """A process, by default this one, and its descendants."""
    head = head or psutil.Process()
    return [head, *head.children(recursive=True)]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (process.cpu_times() for process in processes))


def cpu_of_ended_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def peak_memory(process: psutil.Process) -> int:
    """The most that it has ever had resident, on Linux; elsewhere, what it has now."""
    status = Path(f"/proc/{process.pid}/status")
    peak = re.search(r"VmHWM:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return int(peak[1]) << 10 if peak else process.memory_info().rss


@contextmanager
def running(command: list[str], stderr: int | None = None) -> Iterator["subprocess.Popen[str]"]:
    """Run a command, with pipes to and from it, until the block ends. Then kill it and what it started."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in family(psutil.Process(process.pid)):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def awaited(process: "subprocess.Popen[str]", pattern: str) -> str:
    """The first group of the pattern, once a line of output matches it."""
    match = next(filter(None, (re.match(pattern, line) for line in process.stdout or ())), None)
    if match is None:
        raise SystemExit(f"{process.args!r} ended before it printed {pattern!r}")
    return match[1]


@contextmanager
def started(command: list[str], ready: str) -> Iterator[tuple[str, psutil.Process]]:
    """Run a server until the block ends. Gives the first group of the pattern `ready`, once a line matches it."""
    with running(command) as process:
        yield awaited(process, ready), psutil.Process(process.pid)


def serve_command(path: Path | str, *flags: str) -> list[str]:
    ports = "--port", "0", "--http-port", "0"
    return [sys.executable, "-m", "feedline", "serve", str(path), *ports, "--kernel", "native", *flags]


@contextmanager
def feedline_server(path: Path | str, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    """Gives the server's target and its process."""
    with started(serve_command(path, *flags), SERVING) as server:
        yield server
