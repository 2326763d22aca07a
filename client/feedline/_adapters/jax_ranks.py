"""The ranks of JAX's processes."""

from collections import defaultdict

import jax
import numpy as np
from jax.experimental import multihost_utils

from feedline._adapters.ranks import Ranks

_TEXT_BYTES = 4096  # All processes must give arrays of one shape.


def find_ranks(rows: jax.sharding.Sharding | None) -> Ranks:
    """`rows` shards an array of one dimension. Processes whose devices hold the same rows share a rank."""
    if jax.process_count() == 1:
        return Ranks()
    if rows is None or rows.is_fully_addressable:
        return Ranks(jax.process_index(), jax.process_count(), exchange)
    shares = _shares(rows)
    distinct = sorted(set(shares.values()))
    is_everyone = len(shares) == jax.process_count()
    return Ranks(distinct.index(shares[jax.process_index()]), len(distinct), exchange if is_everyone else None)


def local_parts(rows: jax.sharding.Sharding) -> int:
    """Into how many parts this process's rows are cut."""
    return len(_shares(rows)[jax.process_index()])


def _shares(rows: jax.sharding.Sharding) -> dict[int, tuple[int, ...]]:
    """By process, where the parts begin that its devices hold."""
    starts = defaultdict(set)
    for device, (part,) in rows.devices_indices_map((len(rows.device_set),)).items():
        starts[device.process_index].add(part.start or 0)
    return {process: tuple(sorted(own)) for process, own in starts.items()}


def exchange(occasion: str, text: str) -> list[str]:
    gathered = multihost_utils.process_allgather(np.frombuffer(text.encode().ljust(_TEXT_BYTES), np.uint8))
    return [bytes(row).decode() for row in np.asarray(gathered).reshape(-1, _TEXT_BYTES)]
