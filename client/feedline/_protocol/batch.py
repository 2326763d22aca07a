"""What a trainer receives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class BadSample:
    """A sample that could not be decoded. Its `row` of the batch holds a filler instead."""

    row: int
    id: int
    key: str
    reason: str
    cause: str


@dataclass(eq=False, repr=False)
class Batch:
    """One rank's rows of one step. Unpacks as `(features, labels)`. The arrays are writable and yours to keep."""

    features: Any
    labels: Any
    ids: NDArray[np.int64]
    """Row `i` of every feature and label belongs to sample `ids[i]`."""
    valid: NDArray[np.bool_]
    """False for fillers: real samples that stand in for a bad one, or fill up the end of an epoch."""
    epoch: int
    step: int
    """Counted within the epoch."""
    errors: list[BadSample]
    lengths: dict[str, NDArray[np.int64]]
    """The true lengths of the fields that were padded."""
    state: dict[str, Any]
    """The stream's state just after this batch, for code that reads ahead. Empty for `Client.load`."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.features, self.labels))

    def __getitem__(self, index: int) -> Any:
        return (self.features, self.labels)[index]

    def __repr__(self) -> str:
        return f"<Batch of {len(self.ids)} rows ({self.valid.sum()} valid), epoch {self.epoch}, step {self.step}>"


def map_nested(function: Callable[[Any], Any], values: Any) -> Any:
    """Dicts and tuples like these, with the function's result for each value in them but None."""
    if isinstance(values, dict):
        return {key: map_nested(function, value) for key, value in values.items()}
    if isinstance(values, tuple):
        return tuple(map_nested(function, value) for value in values)
    return None if values is None else function(values)


def flatten(values: Any) -> list[Any]:
    """The values in some dicts and tuples, in the order of their fields."""
    found: list[Any] = []
    map_nested(found.append, values)
    return found
