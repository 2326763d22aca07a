"""Batches on JAX's devices.

sharding = NamedSharding(mesh, PartitionSpec("data"))
for images, labels in feedline.jax.batches(client, "train", batch_size=64, epochs=90, sharding=sharding):
    ...
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding
from numpy.typing import NDArray

from feedline._adapters.jax_ranks import find_ranks, local_parts
from feedline._adapters.passes import Pass, Passes
from feedline._protocol.arguments import whole_number
from feedline._protocol.batch import Batch, map_nested
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.schema import leaves
from feedline._stream.client import Client

__all__ = ["Batches", "batches"]


def batches(
    client: Client, name: str | None = None, *, sharding: Any = None, prefetch: int = 2, **stream_arguments: Any
) -> "Batches":
    """Batches of `jax.Array`s: one epoch for each `for`, or with `epochs` all of them in one.

    Args:
        client: What `feedline.connect` returned.
        name: The pipeline. May be left out if there is only one.
        sharding: A `NamedSharding` or a device; by default JAX's default device. An array with fewer dimensions than
            the sharding's spec takes the start of it. If the mesh spans processes, the arrays are global.
        prefetch: How many batches are sent to the devices ahead of the caller.
        **stream_arguments: As for `Client.stream`. `batch_size` counts this process's rows, and `remainder` is "pad"
            by default, so that all batches have one shape.
    """
    return Batches(client, name, sharding, prefetch, {"remainder": "pad", **stream_arguments})


class Batches(Passes):
    """What `batches` returns. Its state counts the batches that the caller has received, not those sent ahead."""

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
        super().__init__(client, name, arguments, lambda: ranks, runs_on=True)
        if rows is not None:
            self._check_shapes(rows, arguments["remainder"])

    def __iter__(self) -> Iterator[Batch]:
        return Pass(self, self._place, self._prefetch)

    def _sharding_for(self, dimensions: int) -> Sharding | None:
        if isinstance(self._sharding, NamedSharding):
            return self._sharding.update(spec=PartitionSpec(*tuple(self._sharding.spec)[:dimensions]))
        return self._sharding

    def _check_shapes(self, rows: Sharding, remainder: str) -> None:
        """Now, since a batch that does not fit would fail in some processes and leave the others waiting."""
        parts, is_global = local_parts(rows), not rows.is_fully_addressable
        if self.batch_size % parts:
            raise InvalidRequestError(
                f"the sharding cuts this process's rows into {parts} parts, so batch_size must be a multiple of "
                f"{parts}, not {self.batch_size}"
            )
        if remainder == "keep" and (parts > 1 or is_global):
            raise InvalidRequestError('a short batch cannot be sharded; use remainder="pad" or "drop"')
        for spec in leaves(self.info.features, self.info.labels):
            if is_global and None in spec.shape and not spec.is_text:
                raise InvalidRequestError(
                    f'the length of "{spec.name}" would differ between the processes; give it a pad_to in the pipeline'
                )

    def _place(self, batch: Batch) -> Batch:
        names = "features", "labels", "ids", "valid", "lengths"
        return replace(batch, **{name: map_nested(self._put, getattr(batch, name)) for name in names})

    def _put(self, array: NDArray[Any]) -> Any:
        """JAX holds the array for as long as it reads it, so its memory is not used again meanwhile."""
        if array.dtype == object:
            return array
        _check_range(array)
        if (sharding := self._sharding_for(array.ndim)) is None or sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        global_shape = len(array) * self.world_size, *array.shape[1:]
        return jax.make_array_from_process_local_data(sharding, array, global_shape)


def _check_range(array: NDArray[Any]) -> None:
    """JAX cuts integers to 32 bits without a word."""
    if array.dtype.kind in "iu" and array.size and (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype:
        for value in (array.min(), array.max()):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise InvalidRequestError(f"a batch holds {value}, which does not fit {dtype}; set jax_enable_x64")
