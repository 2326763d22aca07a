"""How much of a busy server's work holds the GIL."""

import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

import feedline
from benchmarks.processes import cpu_seconds, family, feedline_server
from benchmarks.recipe import BATCH_SIZE
from benchmarks.served import Served
from benchmarks.trainer import ask_for

_LOOKS_A_SECOND = 500


@dataclass(frozen=True)
class GilShare:
    of_time: float
    of_cpu: float
    looks: int

    def __str__(self) -> str:
        return f"the GIL is held {self.of_time:.1%} of the time, which is {self.of_cpu:.1%} of the server's CPU time"


def gil_share(served: Served, transport: str, py_spy: Path, seconds: float) -> GilShare | str:
    """Or why it is absent."""
    if not py_spy.exists():
        return "absent: py-spy is not installed"
    ask_for(transport)
    with (
        feedline_server(served.file, *served.flags) as (target, server),
        feedline.connect(target) as client,
        client.stream("train", batch_size=BATCH_SIZE, epochs=None) as stream,
        tempfile.TemporaryDirectory() as scratch,
    ):
        for _ in range(16):
            next(stream)
        duration, processes = max(round(seconds), 1), family(server)
        command = _command(py_spy, server, duration, Path(scratch, "stacks"))
        began, cpu_before = time.perf_counter(), cpu_seconds(processes)
        with Path(scratch, "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as spy:
            while spy.poll() is None:
                next(stream)
        busy_cores = (cpu_seconds(processes) - cpu_before) / (time.perf_counter() - began)
        output = Path(scratch, "log").read_text().strip()

    if not (counts := re.search(r"Samples: (\d+) Errors: (\d+)", output)):
        return f"absent: py-spy failed: {' '.join(output.split())[:200]}"
    # A look fails when the stack changes under it, which takes the GIL.
    held = (int(counts[1]) + int(counts[2])) / (looks := duration * _LOOKS_A_SECOND)
    return GilShare(held, held / busy_cores, looks)


def _command(py_spy: Path, server: psutil.Process, duration: int, stacks: Path) -> list[str]:
    """It never pauses the server, and keeps one sample for each look that finds the GIL held."""
    options = f"--gil --idle --nonblocking --subprocesses --format raw --rate {_LOOKS_A_SECOND} --duration {duration}"
    return [str(py_spy), "record", "--pid", str(server.pid), "--output", str(stacks), *options.split()]
