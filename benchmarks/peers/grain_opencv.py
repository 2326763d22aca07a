"""Grain with OpenCV. OpenCV releases the GIL, so threads do, and nothing is copied between processes."""

from functools import partial
from typing import Any

import cv2
import grain

from benchmarks.recipe import BATCH_SIZE, SIDE, Crops
from benchmarks.timing import Batches

_REDUCED = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}


def batches(crops: Crops, cores: int) -> Batches:
    cv2.setNumThreads(0)
    dataset = grain.MapDataset.range(len(crops.order)).map(partial(_load, crops)).batch(BATCH_SIZE)
    for images, _ in dataset.to_iter_dataset(grain.ReadOptions(num_threads=cores, prefetch_buffer_size=4 * cores)):
        yield len(images)


def _load(crops: Crops, number: int) -> tuple[Any, Any]:
    file, (top, left, height, width) = crops.order[number], crops.windows[number].tolist()
    # The flags for grey are the bare bits of the reduction.
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | _REDUCED[int(crops.reductions[number])]
    picture: Any = cv2.imread(crops.paths[file], flags)
    image = cv2.resize(picture[top : top + height, left : left + width], (SIDE, SIDE), interpolation=cv2.INTER_LINEAR)
    return cv2.flip(image, 1) if number % 2 else image, crops.labels[file]
