"""A trainer picks file names and gets them back cropped by 5%: `client.load` beside a Pillow loop and tf.data."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import yaml
from PIL import Image

import feedline
from benchmarks import photos
from benchmarks.peers import tf_data
from benchmarks.processes import feedline_server
from benchmarks.race import Batches, race, race_options
from feedline_server.host.tensorflow import import_tensorflow

BATCH_SIZE = 32


def picks(names: list[str]) -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    while True:
        yield [names[index] for index in rng.integers(len(names), size=BATCH_SIZE)]


def feedline_load(folder: Path, names: list[str]) -> Batches:
    pipeline = {"source": {"type": "on_request", "path": str(folder)}, "steps": [{"random_crop": {"fraction": 0.95}}]}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.dump({"pipelines": {"picked": pipeline}}, file)
        with feedline_server(file.name, "--no-jpeg-index") as (target, _), feedline.connect(target) as client:
            for images, _ in client.load("picked", picks(names)):
                yield len(images)


def pillow_loop(folder: Path, names: list[str], size: tuple[int, int]) -> Batches:
    rng, (height, width) = np.random.default_rng(0), _cropped(size)
    for picked in picks(names):
        batch = np.empty((len(picked), height, width, 3), np.uint8)
        for row, name in enumerate(picked):
            top, left = rng.integers(size[0] - height + 1), rng.integers(size[1] - width + 1)
            with Image.open(folder / name) as image:
                rgb = image if image.mode == "RGB" else image.convert("RGB")
                batch[row] = np.asarray(rgb)[top : top + height, left : left + width]
        yield len(batch)


def tf_data_load(folder: Path, names: list[str], size: tuple[int, int]) -> Batches:
    tf, (height, width) = import_tensorflow(), _cropped(size)

    def load(name: Any) -> Any:
        top, left = (tf.random.uniform((), 0, room + 1, tf.int32) for room in (size[0] - height, size[1] - width))
        jpeg = tf.io.read_file(f"{folder}/" + name)
        return tf.io.decode_and_crop_jpeg(jpeg, [top, left, height, width], channels=3), 0

    picked = tf.data.Dataset.from_generator(
        partial(picks, names), output_signature=tf.TensorSpec([BATCH_SIZE], tf.string)
    )
    yield from tf_data.consume(picked.unbatch().map(load, num_parallel_calls=tf.data.AUTOTUNE).batch(BATCH_SIZE))


def _cropped(size: tuple[int, int]) -> tuple[int, int]:
    return size[0] * 95 // 100, size[1] * 95 // 100


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@race_options
def main(data: Path | None, rounds: int, seconds: float) -> None:
    folder = photos.photo_folder(data).absolute()
    sizes = {str(path.relative_to(folder)): Image.open(path).size[::-1] for path in photos.jpegs(folder)}
    ((size, count),) = Counter(sizes.values()).most_common(1)  # A batch needs images of one size.
    names = [name for name in sizes if sizes[name] == size]
    loaders = {
        "client.load": partial(feedline_load, folder, names),
        "tf.data in one process": partial(tf_data_load, folder, names, size),
        "Pillow in the trainer": partial(pillow_loop, folder, names, size),
    }
    race(f"{count} JPEGs of {size[0]} × {size[1]}, batch {BATCH_SIZE}", loaders, rounds, seconds)


if __name__ == "__main__":
    main()
