"""The train recipe that every loader follows: a random resized crop, a flip, and batches of `uint8`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SIDE = 224
STORED_SIDE = 256  # Of the squares that loaders store when they decode once and crop later.
BATCH_SIZE = 64
CLIP_LENGTH, FRAME_STEP, CLIP_BATCH_SIZE = 16, 4, 8
REDUCTIONS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Crops:
    """Shuffled epochs with their windows, drawn beforehand. That spares the peers the draws and the headers."""

    paths: list[str]
    labels: NDArray[np.int64]
    order: NDArray[np.int64]
    """For each crop, its file's place in `paths`."""
    windows: NDArray[np.int32]
    """For each crop: top, left, height and width, in the pixels of the reduced picture."""
    reductions: NDArray[np.int32]
    """For each crop, what JPEG's scaled decode divides the picture's sides by."""

    def batches(self) -> list[slice]:
        return [slice(end - BATCH_SIZE, end) for end in range(BATCH_SIZE, len(self.order) + 1, BATCH_SIZE)]

    def reduced(self) -> "Crops":
        """By Feedline's rule: as far as keeps the window at least as large as the output."""
        corners, sizes = self.windows[:, :2], self.windows[:, 2:]
        fits = sizes.min(axis=1, keepdims=True) >= SIDE * np.array(REDUCTIONS)
        by = np.where(fits, REDUCTIONS, 1).max(axis=1, keepdims=True).astype(np.int32)
        windows = np.hstack([corners // by, sizes // by])
        return Crops(self.paths, self.labels, self.order, windows, by[:, 0])
