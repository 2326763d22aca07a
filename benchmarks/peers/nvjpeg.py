"""nvJPEG through torchvision, which decodes a batch in one call and uses the GPU's JPEG engines where there are any.

The files are in memory and the pixels stay on the GPU, both of which favour it.
"""

import itertools
import multiprocessing
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms.v2 import functional

from benchmarks.recipe import SIDE, Crops
from benchmarks.timing import Batches


def batches(crops: Crops, processes: int, resize: bool) -> Batches:
    """It has one decoder for each process, and each crop is launched from Python, so several processes help."""
    context = multiprocessing.get_context("fork")  # CUDA has not been started yet.
    pipes = []
    for number in range(processes):
        pipe, theirs = context.Pipe()
        share = crops.batches()[number::processes]
        context.Process(target=_work, args=(crops, share, resize, theirs), daemon=True).start()
        theirs.close()
        pipes.append(pipe)
    for pipe in pipes:  # All have made a batch before any goes on.
        pipe.recv()
    for pipe in pipes:
        pipe.send(None)
    while True:
        for pipe in (ready for ready in wait(pipes) if isinstance(ready, Connection)):
            pipe.send(None)
            yield pipe.recv()


def _work(crops: Crops, share: list[slice], resize: bool, pipe: Connection) -> None:
    torch.set_num_threads(1)
    files = [read_file(path) for path in crops.paths]
    for rows in itertools.cycle(share):
        images = decode_jpeg([files[i] for i in crops.order[rows]], ImageReadMode.RGB, device="cuda")
        if resize:
            windows = crops.windows[rows].tolist()
            batch = torch.stack([_resized(image, window) for image, window in zip(images, windows, strict=True)])
            batch[::2] = batch[::2].flip(-1)
            images = batch.round_().to(torch.uint8)
        torch.cuda.synchronize()
        pipe.send(len(images))
        pipe.recv()


def _resized(image: Any, window: list[int]) -> Any:
    """As floats, which are rounded for the whole batch at once."""
    return functional.resize(functional.crop(image, *window).float(), [SIDE, SIDE], antialias=True)
