"""Finds a process's rank in `torch.distributed`, and lets the ranks compare their settings."""

import os
import time

import torch.distributed as dist

from feedline._adapters.passes import Ranks

_WAIT_SECONDS, _POLL_SECONDS = 10.0, 0.02


def find_ranks() -> Ranks:
    if dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size(), _exchange)
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal():
        return Ranks(int(rank), int(world_size))
    # A process that Lightning has started has these two, and reads alone until `fit` forms the group.
    return Ranks(0, 1) if "LOCAL_RANK" in os.environ and "NODE_RANK" in os.environ else Ranks()


def _exchange(occasion: str, text: str) -> list[str]:
    """Exchange texts through the group's store. A rank that comes after the wait is still compared with the first.

    A collective would need the GPU to be chosen already, and would hang if the other ranks wait at a barrier for this
    one to go first.
    """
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
