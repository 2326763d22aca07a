"""The native image kernel alone, on one thread: CPU time an image for each stage and path of the train recipe."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks import photos
from feedline_server import RandomFlip, RandomResizedCrop
from feedline_server.kernels import _native
from feedline_server.kernels.interface import RAW, EncodedImage, EncodedImages, Failures, Kernel, Passes
from feedline_server.kernels.loading import load_kernel
from feedline_server.steps.stages.geometry import Geometry

SIDE = 224
SLICE = 64
MOST_PROFILED = 1000  # Photos, roughly: all their pixels are held at once.

# A sample of the profile counts for the first stage whose pattern is in its library or its function's name.
STAGES = {
    "Progressive scans": "ProgressiveDecoder",
    "Huffman tables": "Table::update|Code::assign",
    "Walk the scan": "Walker",
    "Huffman decoding": "Decoder",
    "Checksum and seek": "checksum|seek",
    "Remove stuffing": "Stream::",
    "Inverse DCT": "inverse_dct|Planes::take",
    "Upsampling": "upsample",
    "Colour": "to_rgb|Planes::pixels",
    "Resize: weights": "plan_taps",
    "Resize: across": "across",
    "Resize: down": "::down|row_down",
    "libjpeg-turbo": "libjpeg",
    "Clearing and copying": "memset|memmove|memcpy",
    "Other": "",
}


class Stopwatch:
    def __init__(self, clock: Callable[[], float] = time.thread_time) -> None:
        self._clock = clock
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = self._clock()
        yield
        self.seconds[name] += self._clock() - start


def train_passes(images: list[EncodedImage], rng: np.random.Generator) -> Passes:
    geometry = Geometry(np.array([(image.height, image.width) for image in images]))
    for step in RandomResizedCrop(SIDE), RandomFlip():
        step.apply(geometry, lambda count: rng.random((len(images), count)))
    return geometry.passes().astype(np.int32)


def _decoded(kernel: Kernel, image: EncodedImage) -> EncodedImage:
    size = np.array([(image.height, image.width)])
    pixels = np.zeros((image.height, image.width, 3), np.uint8)
    kernel.render([image], Geometry(size).passes().astype(np.int32), [pixels])
    return EncodedImage(pixels, image.height, image.width, RAW)


def good(headers: tuple[EncodedImages, Failures]) -> list[EncodedImage]:
    return list(headers[0])


def _shares_of_stages(work: Callable[[], object]) -> dict[str, float]:
    """Samples this process with `perf` while it does `work` for two seconds of CPU time."""
    with tempfile.NamedTemporaryFile() as profile:
        record = ["perf", "record", "--quiet", "--freq=5000", f"--pid={os.getpid()}", "--output=-"]
        with subprocess.Popen(record, stdout=profile) as perf:
            end = time.thread_time() + 2
            while time.thread_time() < end:
                work()
            perf.send_signal(signal.SIGINT)
        profile.seek(0)
        script = ["perf", "script", "--input=-", "--fields=ip,sym,dso"]
        samples = subprocess.run(script, stdin=profile, capture_output=True, text=True).stdout.splitlines()
    counts = Counter(next(stage for stage, names in STAGES.items() if re.search(names, line)) for line in samples)
    return {stage: counts[stage] / len(samples) for stage in STAGES} if samples else {}


def _print_stages(kernel: Kernel, paths: list[Path], scaled: bool, milliseconds: dict[str, float]) -> None:
    """Divides each way's time among its stages, as a profile of it does."""
    images = good(kernel.read_headers([path.read_bytes() for path in paths]))
    passes = train_passes(images, np.random.default_rng(0))
    out = list(np.ones((SLICE, SIDE, SIDE, 3), np.uint8))

    def render(inputs: list[EncodedImage]) -> None:
        for start in range(0, len(inputs), SLICE):
            part = inputs[start : start + SLICE]
            kernel.render(part, passes[start : start + SLICE], out[: len(part)], scaled=scaled)

    ways = _ways(kernel, images, kernel.index(images), scaled)
    shares = {name: _shares_of_stages(partial(render, inputs)) for name, inputs in ways.items()}
    if not all(shares.values()):
        print("perf was not allowed to sample this process, so there are no costs of stages.")
        return
    print(f"\n{'Stage, in ms':24}" + "".join(f"{name:>21}" for name in ways))
    for stage in STAGES:
        print(
            f"{stage:24}" + "".join(f"{shares[name][stage] * milliseconds[f'Render, {name}']:21.3f}" for name in ways)
        )


def _ways(
    kernel: Kernel, images: list[EncodedImage], indexes: Sequence[bytes | None], scaled: bool
) -> dict[str, list[EncodedImage]]:
    ways = {"cold": images, "indexed": good(kernel.read_headers([image.file for image in images], indexes))}
    if not scaled:
        ways["from decoded pixels"] = [_decoded(kernel, image) for image in images]
    return ways


def _time_slice(kernel: Kernel, paths: list[Path], scaled: bool, rng: np.random.Generator, timed: Stopwatch) -> int:
    """Returns the size of the slice's seek indexes."""
    files = [path.read_bytes() for path in paths]
    with timed("Read the header"):
        headers = kernel.read_headers(files)
    images = good(headers)
    files = [image.file for image in images]
    passes, out = train_passes(images, rng), list(np.ones((len(images), SIDE, SIDE, 3), np.uint8))
    with timed("Check the whole file"):
        for file in files:
            _native.verify_jpeg(file)
    with timed("Make the seek index"):
        indexes = kernel.index(images)

    for name, inputs in _ways(kernel, images, indexes, scaled).items():
        with timed(f"Render, {name}"):
            kernel.render(inputs, passes, out, scaled=scaled)
    return sum(len(index) for index in indexes if index)


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", default=5, help="The best of these counts. All have the same crops.")
@click.option("--scaled", is_flag=True, help="Use the scaled decode, as for large photos.")
def main(data: Path | None, rounds: int, scaled: bool) -> None:
    folder, kernel = photos.photo_folder(data), load_kernel("native")
    paths = photos.jpegs(folder)
    watches = [Stopwatch() for _ in range(rounds)]
    for watch in watches:
        rng = np.random.default_rng(0)
        slices = (paths[start : start + SLICE] for start in range(0, len(paths), SLICE))
        index_size = sum(_time_slice(kernel, part, scaled, rng, watch) for part in slices)

    share = index_size / sum(path.stat().st_size for path in paths)
    print(f"{photos.describe(folder)}, with seek indexes of {share:.1%} of that")
    print(f"Instructions: {_native.INSTRUCTIONS}")
    best = {name: min(watch.seconds[name] for watch in watches) / len(paths) * 1000 for name in watches[0].seconds}
    for name, milliseconds in best.items():
        print(f"{name:30}{milliseconds:8.3f} ms")
    if shutil.which("perf"):
        _print_stages(kernel, paths[:: max(len(paths) // MOST_PROFILED, 1)], scaled, best)
    else:
        print("Install perf to see the cost of each stage.")


if __name__ == "__main__":
    main()
