"""The ranks of `torch.distributed`."""

import os
import time

import torch.distributed as dist

from feedline._adapters.passes import Ranks

_PATIENCE_SECONDS, _POLL_SECONDS = 10.0, 0.02


def find_ranks() -> Ranks:
    if dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size(), exchange)
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal():
        return Ranks(int(rank), int(world_size))
    # Lightning has started this process, and will form the group in `fit`. Until then it is alone, as its parent is.
    return Ranks(0, 1) if "LOCAL_RANK" in os.environ and "NODE_RANK" in os.environ else Ranks()


def exchange(occasion: str, text: str) -> list[str]:
    """Through the group's store. A collective would need the GPU to be chosen already, and would hang if the other
    ranks wait at a barrier for this one to go first. A rank that comes late is still compared with the first."""
    prefix = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{occasion}"
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    first = store.compare_set("first", "", text).decode()
    if first != text:
        store.set("different", text)
    arrived, deadline = store.add("arrived", 1), time.monotonic() + _PATIENCE_SECONDS
    while arrived < dist.get_world_size() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        arrived = store.add("arrived", 0)
    return [first, store.get("different").decode()] if store.check(["different"]) else [first]
