"""The native image kernel alone, on one thread: CPU time an image for each stage and path of the train recipe."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np

from benchmarks import photos
from feedline_server import RandomFlip, RandomResizedCrop
from feedline_server.core.errors import BadSampleError
from feedline_server.kernels import _native
from feedline_server.kernels.interface import RAW, EncodedImage, Kernel, Passes
from feedline_server.kernels.loading import load_kernel
from feedline_server.steps.stages.geometry import Geometry

SIDE = 224
SLICE = 64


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


def good(images: list[EncodedImage | BadSampleError]) -> list[EncodedImage]:
    return [image for image in images if isinstance(image, EncodedImage)]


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

    ways = {"cold": images, "indexed": good(kernel.read_headers(files, indexes))}
    if not scaled:
        ways["from decoded pixels"] = [_decoded(kernel, image) for image in images]
    for name, inputs in ways.items():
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
    for name in watches[0].seconds:
        print(f"{name:30}{min(watch.seconds[name] for watch in watches) / len(paths) * 1000:8.3f} ms")


if __name__ == "__main__":
    main()
