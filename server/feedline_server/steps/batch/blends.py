"""The arithmetic of MixUp and CutMix. Results are new arrays, since other streams may share a batch's memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from feedline_server.core.samples import Column, Ids

_CHUNK = 1 << 18  # Elements at a time, so that what is worked on stays in the processor's cache.
_USUAL_CHANNELS = 4


def partners_of(rows: int, fillers: Sequence[int]) -> Ids:
    """Each valid row gets the valid row before it, and the first the last. A filler gets itself."""
    partners = np.arange(rows)
    valid = np.delete(partners, np.array(fillers, np.int64))
    partners[valid] = np.roll(valid, 1)
    return partners


@dataclass(frozen=True)
class Blend:
    """MixUp: each row keeps the share `kept`, and takes the rest from its partner."""

    kept: float

    def apply(self, values: Column, partners: Ids) -> Column:
        result = np.empty(values.shape, values.dtype)
        size, whole = max(_CHUNK // max(values[0].size, 1), 1), values.dtype == np.uint8
        # Bytes are blended in 256ths, which fit 16 bits. Half floats have no quick arithmetic of their own.
        work = np.dtype(np.uint16) if whole else np.promote_types(values.dtype, np.float32)
        kept, taken = (round(self.kept * 256), 256 - round(self.kept * 256)) if whole else (self.kept, 1 - self.kept)
        scratch = np.empty((2, min(size, len(values)), *values.shape[1:]), work)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(values), size):
                rows = slice(start, start + size)
                own, other = scratch[:, : len(partners[rows])]
                own[...], other[...] = values[rows], values[partners[rows]]
                own *= kept
                other *= taken
                own += other
                if whole:
                    own += 128
                    own >>= 8
                result[rows] = own
        alone = partners == np.arange(len(partners))
        result[alone] = values[alone]  # Rounding would change floats a little.
        return result


@dataclass(frozen=True)
class Patch:
    """CutMix: each row takes one rectangle from its partner."""

    rows: slice
    columns: slice
    kept: float
    """The share of the image that lies outside it."""

    @classmethod
    def around(cls, y: int, x: int, kept: float, height: int, width: int) -> "Patch":
        """It would leave the share `kept` of the image, but is clipped at the edges."""
        reach = math.sqrt(1 - kept) / 2
        down, across = int(reach * height), int(reach * width)
        top, bottom, left, right = max(y - down, 0), min(y + down, height), max(x - across, 0), min(x + across, width)
        return cls(slice(top, bottom), slice(left, right), 1 - (bottom - top) * (right - left) / (height * width))

    def apply(self, values: Column, partners: Ids) -> Column:
        channels = [slice(None)] * (-2 - height_axis(values.shape[1:]))
        window: tuple[EllipsisType | slice, ...] = (..., self.rows, self.columns, *channels)
        result = values.copy()
        result[window] = values[window][partners]
        return result


def height_axis(shape: Sequence[int]) -> int:
    """Counted from the end. The channels are the last axis if that is short, or shorter than the third from last."""
    return -3 if len(shape) > 2 and (shape[-1] <= _USUAL_CHANNELS or shape[-1] < shape[-3]) else -2


def hides_channels(shape: Sequence[int]) -> bool:
    """Whether the axis that is taken for the channels could as well be the height or the width."""
    channels = min(shape[-1], shape[-3]) if len(shape) > 2 else 0
    return channels > _USUAL_CHANNELS and shape[-3:].count(channels) > 1
