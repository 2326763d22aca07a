"""The photos that benchmarks read."""

import itertools
import math
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from feedline_server.sources.folders.image_files import is_image_file
from feedline_server.sources.folders.splits import find_splits

_DRAWN = Path("out/benchmark-photos")


def photo_folder(data: Path | None) -> Path:
    """The user's folder, or its training split; or else 1,000 drawn textures of the size and weight of ImageNet's."""
    if data is not None:
        return data / find_splits(data, is_image_file).get("train", "")
    for number in range(1000):
        path = _DRAWN / str(number % 10) / f"{number}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            _texture(np.random.default_rng(number)).save(path, quality=95)
    return _DRAWN


def jpegs(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))


def linked(paths: list[Path], folder: Path) -> Path:
    """A folder of links to the files, in classes by their folders' names. A file may be given several times."""
    classes = {name: number for number, name in enumerate(sorted({path.parent.name for path in paths}))}
    for number, path in enumerate(paths):
        link = folder / str(classes[path.parent.name]) / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve())
    return folder


def copied(paths: list[Path], folder: Path, count: int) -> Path:
    """A folder of so many copies of the files, each in turn, so that no cache of the processor holds them all."""
    folder.mkdir()
    for number, path in zip(range(count), itertools.cycle(paths)):
        shutil.copy(path, folder / f"{number}.jpg")
    return folder


def pick(folder: Path, limit: int) -> list[Path]:
    """Up to so many of a folder's JPEGs, evenly spread. ImageNet has a PNG so named, which would stop some peers."""
    paths = jpegs(folder)
    return [path for path in paths[:: math.ceil(len(paths) / limit) or 1] if _is_jpeg(path)]


def _is_jpeg(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\xff\xd8"


def describe(folder: Path) -> str:
    paths = jpegs(folder)
    return f"{len(paths):,} JPEGs of {sum(path.stat().st_size for path in paths) / len(paths) / 1000:.0f} KB on average"


def _texture(rng: np.random.Generator) -> Image.Image:
    """Noise at several scales, weaker towards the finest, as in photographs."""
    size = (500, 375) if rng.random() < 0.75 else (375, 500)
    pixels = np.zeros((size[1], size[0], 3))
    for coarseness, weight in ((64, 0.5), (16, 0.25), (4, 0.15), (1, 0.1)):
        noise = rng.integers(0, 256, (size[1] // coarseness, size[0] // coarseness, 3), np.uint8)
        pixels += weight * np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC))
    return Image.fromarray(pixels.astype(np.uint8))
