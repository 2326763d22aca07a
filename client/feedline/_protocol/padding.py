"""Arrays whose second dimension is a length that varies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def padded(array: NDArray[Any], length: int, blank: object) -> NDArray[Any]:
    """The array with that length: itself, or a longer copy."""
    if array.shape[1] == length:
        return array
    longer = np.full((len(array), length, *array.shape[2:]), blank, array.dtype)
    longer[:, : array.shape[1]] = array
    return longer


def blank_of(dtype: np.dtype[Any]) -> object:
    """What a field of this declared dtype is padded with: zero, or empty text."""
    return dtype.type().item()


def concatenate_padded(arrays: Sequence[NDArray[Any]], blank: object) -> NDArray[Any]:
    if arrays[0].ndim > 1:
        longest = max(array.shape[1] for array in arrays)
        arrays = [padded(array, longest, blank) for array in arrays]
    return np.concatenate(arrays)
