"""Pixels that stay in the cache's files until the image kernel reads them, which spares a copy of each picture."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


class RereadError(Exception):
    """Deferred pixels have failed their checksum. Reading the slice again with nothing deferred repairs them."""


@dataclass(frozen=True)
class DeferredPixels:
    """The RGB pictures of one field of a slice. They are in memory, so reading them does not wait for storage."""

    places: NDArray[np.int64]
    """For each picture: its row in the slice, where it begins among its sample's bytes, its height and its width."""
    checked_bytes: Callable[[], object]
    """Returns a capsule with a `CheckedBytes` of server/native/data/checked_bytes.h, for use by one thread."""
