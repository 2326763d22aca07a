"""The tf.data peers, tuned as TensorFlow's performance guide advises. Run as a module, this is a tf.data service."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.processes import started
from benchmarks.race import Batches
from feedline_server import RandomResizedCrop
from feedline_server.kernels import WINDOW
from feedline_server.steps.geometry import Geometry
from feedline_server.tensorflow import import_tensorflow


def train_windows(sizes: NDArray[np.int64]) -> NDArray[np.int32]:
    """Crops with the same distribution as Feedline's. They are drawn beforehand, which spares the peers that work."""
    geometry, rng = Geometry(sizes), np.random.default_rng(0)
    RandomResizedCrop(224).apply(geometry, lambda count: rng.random((len(sizes), count)))
    return geometry.passes()[:, 0, WINDOW].astype(np.int32)


def train_recipe(jpeg: Any, window: Any) -> Any:
    """With TensorFlow's fastest choices, which are not Feedline's: the fast DCT, and no antialiasing."""
    tf = import_tensorflow()
    image = tf.image.resize(tf.io.decode_and_crop_jpeg(jpeg, window, channels=3), (224, 224))
    return tf.image.random_flip_left_right(tf.cast(image, tf.uint8))


def unordered(dataset: Any) -> Any:
    options = import_tensorflow().data.Options()
    options.deterministic = False
    return dataset.with_options(options)


def consume(dataset: Any) -> Batches:
    """For a dataset of (features, labels)."""
    for _, labels in unordered(dataset.prefetch(import_tensorflow().data.AUTOTUNE)).as_numpy_iterator():
        yield len(labels)


@contextmanager
def through_service(dataset: Any) -> Iterator[Any]:
    """Without compression, which costs more than it saves on loopback."""
    service = import_tensorflow().data.experimental.service
    with started([sys.executable, "-m", __name__], r"(grpc://\S+)") as (target, _):
        yield unordered(dataset).apply(service.distribute("parallel_epochs", target, compression=None))


def _serve() -> None:
    service = import_tensorflow().data.experimental.service
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.removeprefix("grpc://")))
    print(dispatcher.target, flush=True)
    worker.join()


if __name__ == "__main__":
    _serve()
