"""The train recipe on a folder of JPEGs: Feedline beside tf.data in the trainer's process, and tf.data service."""

from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

import feedline
from benchmarks import photos, tf_data
from benchmarks.processes import feedline_server
from benchmarks.race import Batches, race, race_options
from feedline_server.machine import usable_cores
from feedline_server.tensorflow import import_tensorflow

BATCH_SIZE = 64
_CROPS = 200_000  # More than a run takes, so that no crop repeats.


def feedline_batches(path: Path, batch_size: int, *flags: str) -> Batches:
    with feedline_server(path, *flags) as (target, _), feedline.connect(target) as client:
        for batch in client.stream("train", batch_size=batch_size, epochs=None):
            yield len(batch.ids)


def tf_data_batches(folder: Path) -> Batches:
    yield from tf_data.consume(_dataset(folder))


def tf_service_batches(folder: Path) -> Batches:
    with tf_data.through_service(_dataset(folder)) as dataset:
        yield from tf_data.consume(dataset)


def _dataset(folder: Path) -> Any:
    tf, paths, rng = import_tensorflow(), photos.jpegs(folder), np.random.default_rng(0)
    sizes = np.array([Image.open(path).size[::-1] for path in paths])
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    order = np.concatenate([rng.permutation(len(paths)) for _ in range(_CROPS // len(paths) + 1)])
    names = tf.constant([str(path.absolute()) for path in paths])

    def load(index: Any, window: Any, label: Any) -> Any:
        return tf_data.train_recipe(tf.io.read_file(names[index]), window), label

    dataset = tf.data.Dataset.from_tensor_slices((order, tf_data.train_windows(sizes[order]), labels[order]))
    return dataset.repeat().map(load, num_parallel_calls=tf.data.AUTOTUNE).batch(BATCH_SIZE, drop_remainder=True)


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@race_options
def main(data: Path | None, rounds: int, seconds: float) -> None:
    folder = photos.photo_folder(data)
    loaders = {
        "Feedline": partial(feedline_batches, folder, BATCH_SIZE),
        "tf.data in one process": partial(tf_data_batches, folder),
        "tf.data service": partial(tf_service_batches, folder),
    }
    race(f"{photos.describe(folder)}, batch {BATCH_SIZE}, {usable_cores()} cores", loaders, rounds, seconds)


if __name__ == "__main__":
    main()
