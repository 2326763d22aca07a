"""Runs a function on several ranks of `torch.distributed`.

The ranks are forked, so that the libraries are imported only once. Each has fresh global state, and can be killed.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings

import torch
import torch._dynamo  # Every optimizer imports it.
import torch.distributed as dist

import feedline
from tests.processes import free_port

GUIDE = "guides/pytorch"


def on_ranks(target, world_size=2, *, killed=False, joins_group=True):
    """A decorator, which calls a function with a client on each rank, and gives the ranks' results in its place."""

    def run(function):
        context, port = multiprocessing.get_context("fork"), free_port()
        ranks = []
        for rank in range(world_size):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(
                target=_as_rank, args=(function, target, rank, world_size, port, joins_group, theirs)
            )
            process.start()
            theirs.close()
            ranks.append((process, ours))
        try:
            results = [_receive(pipe) for _, pipe in ranks]
            for process, _ in ranks:
                process.join()
        finally:
            for process, pipe in ranks:
                process.kill()
                pipe.close()
        assert [process.exitcode for process, _ in ranks] == [-signal.SIGKILL if killed else 0] * world_size
        return results

    return run


def _as_rank(function, target, rank, world_size, port, joins_group, pipe):
    try:
        warnings.simplefilter("ignore")
        if world_size > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
            os.environ.update({name: str(value) for name, value in (place | meeting).items()})
            if joins_group:
                dist.init_process_group("gloo")
        with feedline.connect(target) as client:
            pipe.send_bytes(pickle.dumps(function(client)))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
    os._exit(0)


def _receive(pipe):
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return None


def die():
    """End all ranks as a power cut would."""
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def from_all(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def weights(model):
    return [tensor.numpy().tobytes() for tensor in model.state_dict().values()]


def numbers_in(images):
    """Which of the first 256 numbered images these are."""
    return (images[:, 1, 0, 0] * 255).round().long()


def perfect(images):
    """The logits of a model that knows the class of each of 100 numbered images."""
    return torch.nn.functional.one_hot(numbers_in(images) * 3 // 100, 3).float()
