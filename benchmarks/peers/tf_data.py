"""The tf.data peers, tuned as TensorFlow's performance guide advises. Run as a module, this is a tf.data service."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from benchmarks.processes import awaited, running
from benchmarks.recipe import BATCH_SIZE, REDUCTIONS, SIDE, Crops
from benchmarks.timing import Batches
from feedline_server.host.tensorflow import import_tensorflow


def batches(crops: Crops, antialias: bool) -> Batches:
    yield from consume(train_dataset(crops, antialias))


def service_batches(crops: Crops) -> Batches:
    with through_service(lambda: train_dataset(crops, antialias=False)) as dataset:
        yield from consume(dataset)


def train_dataset(crops: Crops, antialias: bool) -> Any:
    tf, scaled = import_tensorflow(), crops.reductions.max() > 1
    paths = tf.constant(crops.paths)

    def load(file: Any, window: Any, level: Any, label: Any) -> Any:
        recipe = partial(train_recipe, tf.io.read_file(paths[file]), window, antialias)
        # The ratio is fixed in the graph, so each has a branch.
        return tf.switch_case(level, [partial(recipe, ratio) for ratio in REDUCTIONS]) if scaled else recipe(), label

    levels = np.searchsorted(REDUCTIONS, crops.reductions).astype(np.int32)
    dataset = tf.data.Dataset.from_tensor_slices((crops.order, crops.windows, levels, crops.labels[crops.order]))
    return dataset.map(load, num_parallel_calls=tf.data.AUTOTUNE).batch(BATCH_SIZE, drop_remainder=True)


def train_recipe(jpeg: Any, window: Any, antialias: bool = False, ratio: int = 1) -> Any:
    """With TensorFlow's defaults, which cost less than Feedline's pixels: the fast DCT, and no antialiasing."""
    tf = import_tensorflow()
    crop = tf.io.decode_and_crop_jpeg(jpeg, window, channels=3, ratio=ratio)
    return tf.image.random_flip_left_right(tf.cast(tf.image.resize(crop, (SIDE, SIDE), antialias=antialias), tf.uint8))


def unordered(dataset: Any) -> Any:
    options = import_tensorflow().data.Options()
    options.deterministic = False
    return dataset.with_options(options)


def consume(dataset: Any) -> Batches:
    """For a dataset of (features, labels)."""
    for _, labels in unordered(dataset.prefetch(import_tensorflow().data.AUTOTUNE)).as_numpy_iterator():
        yield len(labels)


@contextmanager
def through_service(make_dataset: Callable[[], Any]) -> Iterator[Any]:
    """Without compression, which costs more than it saves on loopback."""
    with running([sys.executable, "-m", __name__]) as server:
        dataset = unordered(make_dataset())  # Both processes import TensorFlow at once.
        target, service = awaited(server, r"(grpc://\S+)"), import_tensorflow().data.experimental.service
        yield dataset.apply(service.distribute("parallel_epochs", target, compression=None))


def _serve() -> None:
    service = import_tensorflow().data.experimental.service
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.removeprefix("grpc://")))
    print(dispatcher.target, flush=True)
    worker.join()


if __name__ == "__main__":
    _serve()
