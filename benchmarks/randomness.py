"""How random the block shuffle is, beside the full one. It computes and does not time, so its table never varies."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.keyed import RandomKeys
from feedline_server.sources.block_shuffle import BlockShuffle

SAMPLES, CLASSES, BATCH, EPOCHS = 256_000, 200, 256, 3
_NEAR = 64
_BLOCKS = ((8, 128), (32, 128), (32, 32), (256, 32), (32, 1))


def measures(order: Callable[[RandomKeys], NDArray[np.int64]]) -> tuple[float, float, float]:
    """For data that is sorted by class, which is the worst case: the classes in a batch; the entropy of its labels, in
    bits; and how many of a sample's nearest neighbours in storage are in its batch."""
    batches = np.concatenate([order(RandomKeys(0, epoch, np.arange(SAMPLES))) for epoch in range(EPOCHS)]).reshape(
        -1, BATCH
    )
    counts = np.array([np.bincount(batch * CLASSES // SAMPLES, minlength=CLASSES) for batch in batches])
    shares = counts / BATCH
    entropy = -(shares * np.log2(np.where(counts, shares, 1))).sum(axis=1)
    near = [
        (batch.searchsorted(batch + _NEAR // 2, "right") - batch.searchsorted(batch - _NEAR // 2) - 1).mean()
        for batch in np.sort(batches)
    ]
    return float((counts > 0).sum(axis=1).mean()), float(entropy.mean()), float(np.mean(near))


def table() -> Iterator[str]:
    orders: dict[str, Callable[[RandomKeys], NDArray[np.int64]]] = {"`true`": lambda keys: keys.shuffled(SAMPLES)}
    for block, window in _BLOCKS:
        orders[f"`{{block: {block}, window: {window}}}`"] = partial(
            BlockShuffle(block, window).order, num_samples=SAMPLES
        )
    orders["`false`"] = lambda keys: keys.positions
    yield f"| `shuffle` | Classes in a batch | Entropy of its labels | Of a sample's {_NEAR} neighbours, in its batch |"
    yield "|---|---|---|---|"
    for name, order in orders.items():
        classes, entropy, near = measures(order)
        yield f"| {name} | {classes:.0f} | {entropy:.2f} bits | {near:.1f} |"


if __name__ == "__main__":
    print("\n".join(table()))
