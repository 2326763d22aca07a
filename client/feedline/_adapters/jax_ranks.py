"""Finds the ranks of JAX's processes, for the JAX loader and for Keras on JAX."""

from collections import defaultdict

import jax
import numpy as np
from jax.experimental import multihost_utils

from feedline._adapters.ranks import Ranks
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.schema import PipelineInfo, leaves

_TEXT_BYTES = 4096  # All processes must give arrays of one shape.


def find_ranks(rows: jax.sharding.Sharding | None) -> Ranks:
    """Find this process's rank from the sharding of a batch's rows. Processes with the same rows share a rank."""
    if jax.process_count() == 1:
        return Ranks()
    if rows is None or rows.is_fully_addressable:
        return Ranks(jax.process_index(), jax.process_count(), _exchange)
    shares = _shares(rows)
    distinct = sorted(set(shares.values()))
    is_everyone = len(shares) == jax.process_count()
    return Ranks(distinct.index(shares[jax.process_index()]), len(distinct), _exchange if is_everyone else None)


def local_parts(rows: jax.sharding.Sharding) -> int:
    """The number of parts into which the sharding cuts this process's rows."""
    return len(_shares(rows)[jax.process_index()])


def check_fixed_lengths(info: PipelineInfo) -> None:
    """Refuse a field whose length varies, since each process must give its part of a global array in one shape."""
    for spec in leaves(info.features, info.labels):
        has_bucket = info.always_grouped and None in spec.shape[1:]  # All ranks have one bucket in a step.
        if None in spec.shape and not spec.is_text and not has_bucket:
            raise InvalidRequestError(
                f'the length of "{spec.name}" would differ between the processes; give it a pad_to in the pipeline'
            )


def _shares(rows: jax.sharding.Sharding) -> dict[int, tuple[int, ...]]:
    """For each process, the first row of each part that its devices hold."""
    starts = defaultdict(set)
    for device, (part,) in rows.devices_indices_map((len(rows.device_set),)).items():
        starts[device.process_index].add(part.start or 0)
    return {process: tuple(sorted(own)) for process, own in starts.items()}


def _exchange(occasion: str, text: str) -> list[str]:
    gathered = multihost_utils.process_allgather(np.frombuffer(text.encode().ljust(_TEXT_BYTES), np.uint8))
    return [bytes(row).decode() for row in np.asarray(gathered).reshape(-1, _TEXT_BYTES)]
