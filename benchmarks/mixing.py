"""MixUp, CutMix and the weighted orders alone, on one thread."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from feedline_server.core.keyed import RandomKeys
from feedline_server.pipelines.sampling.orders import GroupTurnsOrder, SampleWeightsOrder
from feedline_server.steps.batch.mixing import Blend, Patch, partners_of

BATCH, SIDE, SAMPLES, CLASSES = 256, 224, 1_281_167, 1000


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    """The median CPU time."""
    times = []
    for _ in range(repeats):
        began = time.thread_time()
        work()
        times.append(time.thread_time() - began)
    return float(np.median(times)) * 1000


def main() -> None:
    rng, partners = np.random.default_rng(0), partners_of(BATCH, ())
    pixels = rng.integers(0, 256, (BATCH, SIDE, SIDE, 3), np.uint8)
    ways: dict[str, Blend | Patch] = {"MixUp": Blend(0.3), "CutMix": Patch.around(100, 100, 0.5, SIDE, SIDE)}
    for dtype in ("uint8", "float32", "float16"):
        images = pixels.astype(dtype)
        for name, way in ways.items():
            print(f"{name}, {dtype}: {milliseconds(partial(way.apply, images, partners), 5) / BATCH:.3f} ms an image")

    ids, keys = np.arange(SAMPLES), RandomKeys(0, 50, np.arange(BATCH) + SAMPLES // 2)
    sizes = np.bincount(ids * ids * CLASSES // SAMPLES**2)
    starts = np.cumsum(sizes) - sizes
    orders = {
        "balanced classes": GroupTurnsOrder(np.full(CLASSES, 1 / CLASSES), starts, sizes, ids),
        "square-root classes": GroupTurnsOrder(np.sqrt(sizes) / np.sqrt(sizes).sum(), starts, sizes, ids),
        "a weight for each sample": SampleWeightsOrder(ids, rng.random(SAMPLES), np.zeros_like(ids)),
    }
    print(f"the plain shuffle: {milliseconds(partial(keys.shuffled, SAMPLES), 101):.2f} ms a batch")
    for name, order in orders.items():
        print(f"{name}: {milliseconds(partial(order.ids, keys, SAMPLES), 101):.2f} ms a batch")


if __name__ == "__main__":
    main()
