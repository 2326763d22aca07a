"""What a server costs before it works: the time to its first batch, its idle memory, and its memory over reloads.

The time is set beside that of `import tensorflow`, in turns. DATA is a folder of photos; without it, they are drawn.
"""

import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

import feedline
from benchmarks import photos
from benchmarks.processes import SERVING, awaited, cpu_of_ended_children, cpu_seconds, family, running, serve_command

_IDLE_SECONDS = 3.0
_RELOADS = 20
_WITH_ARRAY = """
import numpy as np
{imports}
import feedline_server as fs

table = np.ones((25_000, 1000), np.float32)  # 100 MB

def look_up(record):
    return {{"row": {row}}}

pipelines = {{"train": fs.Pipeline(fs.Rows([{{"x": x}} for x in range(64)]), [fs.{step}(look_up)])}}
"""
_LOOKUPS = {"NumpyMap": 'table[record["x"]]', "Map": 'tf.gather(table, record["x"])'}


def _import_tensorflow() -> tuple[float, float]:
    """The seconds that it takes, and the CPU seconds."""
    began, cpu_before = time.perf_counter(), cpu_of_ended_children()
    subprocess.run([sys.executable, "-c", "import tensorflow"], check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - began, cpu_of_ended_children() - cpu_before


def _start(folder: Path) -> tuple[float, float, float]:
    """The seconds from the command to the first batch with an empty cache, the server's CPU seconds, and idle MB."""
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        with running(serve_command(folder, "--cache-dir", cache)) as server:
            with feedline.connect(awaited(server, SERVING)) as client:
                next(client.stream(next(iter(client.pipelines())), batch_size=64))
                seconds, processes = time.perf_counter() - began, family(psutil.Process(server.pid))
                cpu = cpu_seconds(processes)
            time.sleep(_IDLE_SECONDS)
            return seconds, cpu, sum(process.memory_info().rss for process in processes) / 1e6


def _reload(step: str) -> list[float]:
    """The MB of the server and its workers after each reload of a file whose `step` uses an array of 100 MB."""
    with tempfile.TemporaryDirectory() as scratch:
        text = _WITH_ARRAY.format(step=step, row=_LOOKUPS[step], imports="import tensorflow as tf" * (step == "Map"))
        (file := Path(scratch, "pipelines.py")).write_text(text)
        command = serve_command(file, "--cache-dir", scratch, "--processes", "1")
        with running(command, stderr=subprocess.STDOUT) as server, feedline.connect(awaited(server, SERVING)) as client:
            sizes = []
            for _ in range(_RELOADS):
                server.send_signal(signal.SIGHUP)
                awaited(server, r".*(Reloaded)")
                client.peek()
                time.sleep(0.5)  # The old pipelines are closed in the background.
                sizes.append(sum(each.memory_info().rss for each in family(psutil.Process(server.pid))) / 1e6)
            return sizes


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", type=click.IntRange(1), default=5, help="The table has the medians of so many starts.")
def main(data: Path | None, rounds: int) -> None:
    folder = photos.photo_folder(data)
    runs = [(*_import_tensorflow(), *_start(folder)) for _ in range(rounds)]
    theirs, their_cpu, ours, our_cpu, idle = map(statistics.median, zip(*runs, strict=True))
    print("| Figure | Measured | Aim |\n|---|---|---|")
    print(f"| `import tensorflow` | {theirs:.2f} s ({their_cpu:.2f} s of CPU) | |")
    print(f"| First batch | {ours:.2f} s ({our_cpu:.2f} s of CPU), {ours / theirs:.0%} of that | under 50% |")
    print(f"| Idle memory | {idle:.0f} MB | under 250 MB |")
    for step in _LOOKUPS:
        sizes = _reload(step)
        first, last = statistics.median(sizes[:5]), statistics.median(sizes[-5:])
        print(f"| Memory early and late in {_RELOADS} reloads, `{step}` | {first:.0f}, {last:.0f} MB | level |")


if __name__ == "__main__":
    main()
