"""Feedline for JAX: batches that are already on its devices.

for images, labels in feedline.jax.batches(client, "train", batch_size=64, epochs=90):
    ...
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding
from numpy.typing import NDArray

from feedline._adapters.jax_ranks import check_fixed_lengths, find_ranks, local_parts
from feedline._adapters.passes import Pass, Passes
from feedline._protocol.arguments import whole_number
from feedline._protocol.batch import Batch, map_nested
from feedline._protocol.errors import InvalidRequestError
from feedline._stream.client import Client

__all__ = ["Batches", "batches"]


def batches(
    client: Client, name: str | None = None, *, sharding: Any = None, prefetch: int = 2, **stream_arguments: Any
) -> "Batches":
    """Make a loader of `jax.Array`s. Each loop over it gives one epoch, or with `epochs` all of them.

    Args:
        client: What `feedline.connect` returned.
        name: The pipeline. May be left out if there is only one.
        sharding: A `NamedSharding` or a device. An array with fewer dimensions than the spec takes the start of it.
            If the mesh spans processes, the arrays are global. Sharded rows need `remainder="pad"` or `"drop"`.
        prefetch: How many batches are sent to the devices ahead of the caller.
        **stream_arguments: As for `Client.stream`. `batch_size` counts this process's rows.
    """
    return Batches(client, name, sharding, prefetch, stream_arguments)


class Batches(Passes):
    """The loader that `batches` returns. Its state counts the batches received, and not those sent ahead."""

    def __init__(
        self, client: Client, name: str | None, sharding: Any, prefetch: int, arguments: dict[str, Any]
    ) -> None:
        self._prefetch = whole_number("prefetch", prefetch, 0, bits=10)
        if isinstance(sharding, jax.Device):
            sharding = SingleDeviceSharding(sharding)
        if not isinstance(sharding, NamedSharding | SingleDeviceSharding | None):
            raise InvalidRequestError(f"sharding must be a NamedSharding or a device, not {sharding!r}")
        self._sharding = sharding
        rows = self._sharding_for(1)
        ranks = find_ranks(rows)
        parts, is_global = (1, False) if rows is None else (local_parts(rows), not rows.is_fully_addressable)
        # Shapes are checked here, since a batch that does not fit would fail in one process and hang the others.
        if (parts > 1 or is_global) and arguments.get("remainder", "keep") == "keep":
            raise InvalidRequestError(
                "this sharding needs batches of one shape, but the end of an epoch or a bad sample makes a batch "
                'shorter. Pass remainder="pad" to fill such batches up, and count only the rows where batch.valid is '
                'true; or, for training, remainder="drop" to leave out the last short batch'
            )
        super().__init__(client, name, arguments, lambda: ranks, runs_on=True)
        if self.batch_size % parts:
            raise InvalidRequestError(
                f"the sharding cuts this process's rows into {parts} parts, so batch_size must be a multiple of "
                f"{parts}, not {self.batch_size}"
            )
        if is_global:
            check_fixed_lengths(self.info)

    def __iter__(self) -> Iterator[Batch]:
        return Pass(self, self._place, self._prefetch)

    def _sharding_for(self, dimensions: int) -> Sharding | None:
        if isinstance(self._sharding, NamedSharding):
            return self._sharding.update(spec=PartitionSpec(*tuple(self._sharding.spec)[:dimensions]))
        return self._sharding

    def _place(self, batch: Batch) -> Batch:
        names = "features", "labels", "ids", "valid", "lengths"
        return replace(batch, **{name: map_nested(self._put, getattr(batch, name)) for name in names})

    def _put(self, array: NDArray[Any]) -> Any:
        """No copy is needed: JAX keeps a reference while it reads the array, so the stream does not reuse it."""
        if array.dtype == object:
            return array
        _check_range(array)
        if (sharding := self._sharding_for(array.ndim)) is None or sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        global_shape = len(array) * self.world_size, *array.shape[1:]
        return jax.make_array_from_process_local_data(sharding, array, global_shape)


def _check_range(array: NDArray[Any]) -> None:
    """Refuse an integer that JAX would silently cut to 32 bits."""
    if array.dtype.kind in "iu" and array.size and (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype:
        for value in (array.min(), array.max()):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise InvalidRequestError(f"a batch holds {value}, which does not fit {dtype}; set jax_enable_x64")
