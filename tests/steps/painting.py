"""Runs one step that works on pixels, without a server."""

import numpy as np

from feedline_server.kernels.operations import SIZE
from feedline_server.kernels.reference_painter import ReferencePainter


def planned(step, image, draws=()):
    """`draws` are the step's first ones. All others are a half."""

    def draw(count):
        return np.array([[*draws, *[0.5] * count][:count]])

    return step.operations(np.array([image.shape[:2]]), draw)


def painted(step, image, draws=()):
    operations = planned(step, image, draws)
    size = operations[0, 0, SIZE].astype(int) if step.resizes() else image.shape[:2]
    ReferencePainter().paint([image], operations, [out := np.empty((*size, 3), np.uint8)])
    return out
