"""Runs processes under a cap on memory and time, so that a fault fails its test and harms nothing else."""

import contextlib
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.processes import FEEDLINE, server_process

MIB = 1536
SECONDS = 60


def held_mib(pid):
    """The memory of a process that the system cannot take back, which leaves out the pages of files."""
    lines = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    return sum(int(lines[name].split()[0]) for name in ("Pss_Anon", "Pss_Shmem")) / 1024


@contextmanager
def capped(process, mib=MIB, seconds=SECONDS):
    """Kills the process and its descendants, and fails, if together they pass either cap. Sets `process.peak_mib`."""
    root, ended, breaches = psutil.Process(process.pid), threading.Event(), []
    process.peak_mib = 0

    def watch():
        deadline, family = time.monotonic() + seconds, [root]
        while not breaches and not ended.wait(0.02):
            total = 0
            with contextlib.suppress(psutil.Error):
                family = [root, *root.children(recursive=True)]
            for member in family:
                with contextlib.suppress(OSError, KeyError):  # It has just ended.
                    total += held_mib(member.pid)
            process.peak_mib = max(process.peak_mib, total)
            if total > mib:
                breaches.append(f"the processes took {total:.0f} MiB, which is over {mib}")
            elif time.monotonic() > deadline:
                breaches.append(f"the processes ran for over {seconds} seconds")
        for member in family if breaches else ():
            with contextlib.suppress(psutil.Error):
                member.kill()

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield process
    finally:
        ended.set()
        watcher.join()
        assert not breaches, breaches[0]


def run_capped(*words, mib=MIB, seconds=SECONDS, command=FEEDLINE, **options):
    """Runs a command of Feedline to its end. The result also has `peak_mib`."""
    line = list(map(str, [*command, *words]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, **pipes, **options) as process, capped(process, mib, seconds):
        output = process.communicate()
    result = subprocess.CompletedProcess(line, process.returncode, *output)
    result.peak_mib = process.peak_mib
    return result


@contextmanager
def capped_server(path, *flags, mib=MIB, seconds=SECONDS, **options):
    """A `server_process` with `--memory`, which is held to that figure from its start."""
    with server_process(path, "--memory", mib, *flags, watch=lambda it: capped(it, mib, seconds), **options) as process:
        yield process
