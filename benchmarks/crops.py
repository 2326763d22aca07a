"""Draws the peers' crops with Feedline's own step, so that they have the same distribution."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks import photos
from benchmarks.recipe import SIDE, Crops
from feedline_server import RandomResizedCrop
from feedline_server.host.machine import usable_cores
from feedline_server.kernels.interface import WINDOW
from feedline_server.steps.stages.geometry import Geometry

_RATE_LIMIT = 3000  # Images a second for each core, which no peer comes near.
_UNTIMED_SECONDS = 10


def train_windows(sizes: NDArray[np.int64]) -> NDArray[np.int32]:
    geometry, rng = Geometry(sizes), np.random.default_rng(0)
    RandomResizedCrop(SIDE).apply(geometry, lambda count: rng.random((len(sizes), count)))
    return geometry.passes()[:, 0, WINDOW].astype(np.int32)


def draw_crops(folder: Path, seconds: float) -> Crops:
    """More than a run of so many seconds takes. A peer that ran out would fail, not start again."""
    paths, rng = photos.jpegs(folder), np.random.default_rng(0)
    sizes = np.array([Image.open(path).size[::-1] for path in paths])
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    epochs = int(_RATE_LIMIT * usable_cores() * (seconds + _UNTIMED_SECONDS)) // len(paths) + 1
    order = np.concatenate([rng.permutation(len(paths)) for _ in range(epochs)])
    return Crops(
        [str(path) for path in paths], labels, order, train_windows(sizes[order]), np.ones_like(order, np.int32)
    )
