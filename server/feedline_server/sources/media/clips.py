"""Decides how many clips a video has, and which frames each shows. This is arithmetic on times alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.samples import Ids

SECOND = 1_000_000  # Times are whole microseconds.
_ROUNDING = 1000  # Matroska and FLV round times to milliseconds.


@dataclass(frozen=True)
class Cutting:
    """How videos are cut. A single frame is a clip of length 1. With `fps`, steps and strides count its ticks."""

    length: int
    step: int
    stride: int
    fps: float | None
    per_video: int | None
    """How many clips each video has. Without it, one begins at every `stride`."""
    is_random: bool

    @property
    def span(self) -> int:
        return (self.length - 1) * self.step + 1

    def fitting(self, frames: Ids, last_times: Ids) -> Ids:
        """Returns how many clips fit into each video at the stride, given its frames' number and last time."""
        if self.fps is not None:
            frames = ((last_times + _ROUNDING) * self.fps / SECOND).astype(np.int64) + 1
        counts: Ids = np.maximum((frames - self.span) // self.stride + 1, 0)
        return counts

    def frames(self, times: Ids, number: int, draw: float) -> Ids:
        """Returns the frames of a video's clip. A video that is too short for it ends in repeats of its last frame."""
        steps = np.arange(self.length) * self.step
        first, steps = (
            (self._start(times, number, draw), steps) if self.per_video else (0, steps + number * self.stride)
        )
        if self.fps is None:
            return np.minimum(first + steps, len(times) - 1)
        frames = _shown_at(times, times[first] + steps * SECOND / self.fps)
        return np.where(steps == 0, first, frames)

    def _start(self, times: Ids, number: int, draw: float) -> int:
        assert self.per_video is not None
        if self.fps is None:
            latest = max(len(times) - self.span, 0)
        else:
            latest = int(_shown_at(times, times[-1:] - (self.span - 1) * SECOND / self.fps)[0])
        if self.is_random:
            return int(draw * (latest + 1))
        return latest // 2 if self.per_video == 1 else round(number * latest / (self.per_video - 1))


def _shown_at(times: Ids, moments: NDArray[np.floating]) -> Ids:
    frames: Ids = np.maximum(times.searchsorted((moments + _ROUNDING).astype(np.int64), "right") - 1, 0)
    return frames
