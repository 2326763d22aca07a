"""TurboLoader, from a tar of the JPEGs and from its own decoded file. It draws its own crops, and gives only floats."""

import itertools
import tarfile
from pathlib import Path
from typing import Any

import turboloader

from benchmarks.recipe import BATCH_SIZE, SIDE, STORED_SIDE
from benchmarks.timing import Batches


def batches(paths: list[str], scratch: Path, cores: int) -> Batches:
    yield from _epochs(_tar_of(paths, scratch), num_workers=cores, output_format="pytorch")


def decoded_batches(paths: list[str], scratch: Path, cores: int) -> Batches:
    if not (decoded := scratch / "turboloader.tbl").exists():
        turboloader.preprocess_to_tbl(str(_tar_of(paths, scratch)), decoded, STORED_SIDE, num_workers=cores)
    yield from _epochs(decoded, dtype="float16")  # The fastest of its types and layouts.


def _epochs(path: Path, **options: Any) -> Batches:
    loader = turboloader.DataLoader(str(path), BATCH_SIZE, shuffle=True, image_size=SIDE, train_aug=True, **options)
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        for images, _ in loader:
            yield len(images)


def _tar_of(paths: list[str], scratch: Path) -> Path:
    if not (file := scratch / "turboloader.tar").exists():
        with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT, dereference=True) as tar:
            for number, path in enumerate(paths):
                tar.add(path, f"{number:08}.jpg")
    return file
