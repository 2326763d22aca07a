"""Finds a process's rank in PyTorch or TensorFlow. Each function imports only its own framework."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

_WAIT_SECONDS, _POLL_SECONDS = 10.0, 0.02


class Ranks(NamedTuple):
    """A process's place among those that share an epoch. None leaves rank and world size to `Client.stream`."""

    rank: int | None = None
    world_size: int | None = None
    exchange: Callable[[str, str], list[str]] | None = None
    """Sends this rank's text, under a name that all ranks use for the occasion, and returns texts of other ranks. If
    any rank's text differs, at least one of those returned does."""


def ranks_in_tensorflow() -> Ranks:
    import tensorflow as tf

    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    cluster = resolver.cluster_spec().as_dict()
    trainers = [(kind, number) for kind in ("chief", "worker") for number in range(len(cluster.get(kind, ())))]
    task = resolver.task_type, resolver.task_id
    return Ranks(trainers.index(task), len(trainers)) if task in trainers and "ps" not in cluster else Ranks()


def ranks_in_torch() -> Ranks:
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size(), _exchange_in_torch)
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal():
        return Ranks(int(rank), int(world_size))
    # A process that Lightning has started has these two, and reads alone until `fit` forms the group.
    return Ranks(0, 1) if "LOCAL_RANK" in os.environ and "NODE_RANK" in os.environ else Ranks()


def _exchange_in_torch(occasion: str, text: str) -> list[str]:
    """Exchange texts through the group's store. A rank that comes after the wait is still compared with the first.

    A collective would need the GPU to be chosen already, and would hang if the other ranks wait at a barrier for this
    one to go first.
    """
    import torch.distributed as dist

    prefix = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{occasion}"
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    first = store.compare_set("first", "", text).decode()
    if first != text:
        store.set("different", text)
    arrived, deadline = store.add("arrived", 1), time.monotonic() + _WAIT_SECONDS
    while arrived < dist.get_world_size() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        arrived = store.add("arrived", 0)
    return [first, store.get("different").decode()] if store.check(["different"]) else [first]
