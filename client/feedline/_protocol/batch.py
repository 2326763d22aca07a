"""The batch that a trainer receives, and functions on its nested and padded arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

NO_DICT = "a batch is not a dict, but the pair (features, labels). Its fields are in batch.features and batch.labels"


@dataclass(frozen=True)
class BadSample:
    """A sample that could not be decoded.

    Attributes:
        row: The row that it would have had in its batch. With `remainder="pad"` or `"drop"`, a filler stands there.
        key: Where it comes from, as in `Client.keys`.
        reason: One word for the kind of fault, such as "truncated".
        cause: The fault in full.
    """

    row: int
    id: int
    key: str
    reason: str
    cause: str


@dataclass(eq=False, repr=False)
class Batch:
    """One rank's rows of one step. It unpacks as `(features, labels)`, and its arrays are writable and yours to keep.

    Attributes:
        features, labels: NumPy arrays, nested as the pipeline declares. Text is in object arrays. `labels` may be None.
        ids: Row `i` of every feature and label belongs to the sample `ids[i]`.
        valid: False for a filler. By default, a rank gets a filler only if it would otherwise have no row.
        step: The batch's number within its epoch.
        errors: The bad samples that were left out or replaced.
        lengths: By field, the true length of each row, if the field was padded.
        state: The stream's state just after this batch, for code that reads ahead. Empty for `Client.load`.
    """

    features: Any
    labels: Any
    ids: NDArray[np.int64]
    valid: NDArray[np.bool_]
    epoch: int
    step: int
    errors: list[BadSample]
    lengths: dict[str, NDArray[np.int64]]
    state: dict[str, Any]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.features, self.labels))

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, str):
            raise TypeError(NO_DICT)
        return (self.features, self.labels)[index]

    def __repr__(self) -> str:
        return f"<Batch of {len(self.ids)} rows ({self.valid.sum()} valid), epoch {self.epoch}, step {self.step}>"


def map_nested(function: Callable[[Any], Any], values: Any) -> Any:
    """Apply a function to each value in nested dicts and tuples, and keep their nesting. None stays None."""
    if isinstance(values, dict):
        return {key: map_nested(function, value) for key, value in values.items()}
    if isinstance(values, tuple):
        return tuple(map_nested(function, value) for value in values)
    return None if values is None else function(values)


def flatten(values: Any) -> list[Any]:
    """List the values in nested dicts and tuples, in the order of their fields."""
    found: list[Any] = []
    map_nested(found.append, values)
    return found


def padded(array: NDArray[Any], length: int, blank: object) -> NDArray[Any]:
    """Pad an array's second dimension to `length`. An array that is long enough is not copied."""
    if array.shape[1] == length:
        return array
    longer = np.full((len(array), length, *array.shape[2:]), blank, array.dtype)
    longer[:, : array.shape[1]] = array
    return longer


def blank_of(dtype: np.dtype[Any]) -> object:
    """The value that a field of this declared dtype is padded with by default: zero, or empty text."""
    return dtype.type().item()


def concatenate_padded(arrays: Sequence[NDArray[Any]], blank: object) -> NDArray[Any]:
    """Join the rows of some arrays, after padding their second dimension to the longest."""
    if arrays[0].ndim > 1:
        longest = max(array.shape[1] for array in arrays)
        arrays = [padded(array, longest, blank) for array in arrays]
    return np.concatenate(arrays)
