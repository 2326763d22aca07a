"""The default painter: the C++ in server/native, which takes a whole slice in one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.kernels import _native
from feedline_server.kernels.budget import DECODE_BUDGET
from feedline_server.kernels.interface import Pixels
from feedline_server.kernels.operations import Operations

__all__ = ["NativePainter"]


class NativePainter:
    def paint(self, images: Sequence[Pixels], operations: Operations, out: Sequence[Pixels]) -> None:
        with DECODE_BUDGET.claim(_largest(out)):
            _native.paint(images, np.ascontiguousarray(operations), out)

    def move(
        self, masks: Sequence[NDArray[Any]], operations: Operations, out: Sequence[NDArray[Any]], fill: np.generic
    ) -> None:
        with DECODE_BUDGET.claim(_largest(out)):
            sources, targets = [*map(_bytes_of_items, masks)], [*map(_bytes_of_items, out)]
            _native.move_masks(sources, np.ascontiguousarray(operations), targets, fill.tobytes())

    def look_up(self, images: Sequence[Pixels], table: NDArray[Any], out: Sequence[NDArray[Any]]) -> None:
        _native.look_up(images, _bytes_of_items(np.ascontiguousarray(table)), [each.view(np.uint8) for each in out])


def _largest(pictures: Sequence[NDArray[Any]]) -> int:
    """An operation that reads other pixels than it writes takes a copy of its picture."""
    return max((picture.nbytes for picture in pictures), default=0)


def _bytes_of_items(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array[..., None].view(np.uint8)
