"""Large photos made of small ones. Enlarging would leave them without a camera's detail, and too cheap to decode."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks import photos
from feedline_server.host.machine import usable_cores

ABOUT = (
    "Each file is a mosaic of 8 × 8 of the photos: 4,000 × 3,000, baseline, 4:2:0, at a quality that gives 2 to 4 MB."
)

_COUNT = 128
_TILES = 256
_TILE = (500, 375)
_ACROSS = 8
_QUALITIES = (85, 92, 75, 96, 60, 100, 40)


def write_mosaics(source: Path, folder: Path) -> Path:
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        tiles = list(pool.map(_tile, photos.pick(source, _TILES)))
        list(pool.map(partial(_write, tiles, folder), range(_COUNT)))
    return folder


def _tile(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.fit(image.convert("RGB"), _TILE)


def _write(tiles: list[Image.Image], folder: Path, number: int) -> None:
    (width, height), path = _TILE, folder / str(number % 2) / f"{number}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    mosaic = Image.new("RGB", (width * _ACROSS, height * _ACROSS))
    for place, tile in enumerate(np.random.default_rng(number).integers(len(tiles), size=_ACROSS**2)):
        mosaic.paste(tiles[tile], (place % _ACROSS * width, place // _ACROSS * height))
    for quality in _QUALITIES:
        mosaic.save(path, quality=quality, subsampling="4:2:0")
        if 2e6 <= path.stat().st_size <= 4e6:
            return
    raise SystemExit("No quality gives a mosaic of these photos 2 to 4 MB; use photos with more usual detail")
