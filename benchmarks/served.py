"""The ways in which Feedline serves the train recipe.

`cold` has the seek index off. `unwarmed` has the default settings and an empty cache, and counts from its second
epoch. `indexed` follows `feedline warm`. `decoded` caches pixels at their full size, and `resized` caches them
as small squares.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import yaml

from benchmarks import photos
from benchmarks.processes import cpu_of_ended_children
from benchmarks.race import Loader
from benchmarks.recipe import SIDE, STORED_SIDE
from benchmarks.trainer import batches_of_unwarmed, batches_over

WAYS = ("cold", "unwarmed", "indexed", "decoded")


@dataclass(frozen=True)
class Warming:
    """What `feedline warm` took. The times leave out those of a second start, which has nothing to do.

    A start takes seconds, so they are rough for a few thousand photos.
    """

    seconds: float
    cpu_seconds_per_image: float
    whole_command_seconds: float
    stored_bytes: int
    share_of_data: float

    def __str__(self) -> str:
        return (
            f"`feedline warm` worked for {self.seconds:.1f} s ({self.whole_command_seconds:.1f} s with its start), "
            f"{self.cpu_seconds_per_image * 1000:.2f} ms of CPU an image. "
            f"It stored {self.stored_bytes / 1e6:,.1f} MB, which is {self.share_of_data:.1%} of the data's size."
        )


@dataclass(frozen=True)
class Served:
    file: Path
    flags: tuple[str, ...]
    """There are none if each run is to have a new cache."""
    warming: Warming | None

    def loader(self, transport: str) -> Loader:
        if not self.flags:
            return Loader.of(partial(batches_of_unwarmed, transport, self.file))
        return Loader.of(partial(batches_over, transport, self.file, *self.flags))


def prepare(
    way: str, folder: Path, scratch: Path, *, scaled: bool = False, more_steps: Sequence[Any] = (), **options: Any
) -> Served:
    """Write a pipeline file with a cache directory of its own, and warm that if the way calls for it."""
    steps: list[Any] = [{"decode_image": {"scaled": True}}] if scaled else []
    steps += [{"resize": {"size": [STORED_SIDE, STORED_SIDE]}}] if way == "resized" else []
    steps += ["cache"] if way in ("decoded", "resized") else []
    steps += [{"random_resized_crop": {"size": SIDE}}, "random_flip", *more_steps]
    pipeline = {"source": {"type": "image_folder", "path": str(folder)}, "steps": steps, **options}
    file = Path(tempfile.mkdtemp(dir=scratch)) / "pipelines.yaml"
    file.write_text(yaml.dump({"pipelines": {"train": pipeline}}))
    flags = "--cache-dir", str(file.with_name("cache"))
    if way == "unwarmed":
        return Served(file, (), None)
    if way == "cold":
        return Served(file, (*flags, "--no-jpeg-index"), None)

    (seconds, cpu, stored), (idle_seconds, idle_cpu, _) = _warm(file, *flags), _warm(file, *flags)
    if not stored:
        raise click.ClickException(f"`feedline warm` stored nothing for {folder}, so it would not be {way}")
    sizes = [path.stat().st_size for path in photos.jpegs(folder)]
    work, cpu_per_image = max(seconds - idle_seconds, 0), max(cpu - idle_cpu, 0) / len(sizes)
    return Served(file, flags, Warming(work, cpu_per_image, seconds, stored, stored / sum(sizes)))


def _warm(file: Path, *flags: str) -> tuple[float, float, int]:
    """Its seconds, its CPU seconds, and the bytes stored."""
    command = [sys.executable, "-m", "feedline", "warm", str(file), "--json", "--no-verify", "--kernel", "native"]
    began, cpu_before = time.perf_counter(), cpu_of_ended_children()
    report = json.loads(subprocess.check_output([*command, *flags]))["pipelines"]["train"]
    return time.perf_counter() - began, cpu_of_ended_children() - cpu_before, report["stored_bytes"]
