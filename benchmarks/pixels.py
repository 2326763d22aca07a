"""Whether cold, indexed and decoded give the same bytes over gRPC, on the photos and on JPEGs of each kind."""

import hashlib
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import feedline
from benchmarks import photos
from benchmarks.processes import feedline_server
from benchmarks.recipe import BATCH_SIZE
from benchmarks.served import WAYS, Served, prepare
from benchmarks.setting import Setting

_EPOCHS = 2
_SIZES = ((500, 375), (333, 517), (641, 47), (17, 9))
_RESTART_INTERVALS = (0, 1, 7, 64)


def run(setting: Setting) -> dict[str, Any]:
    given, kinds = photos.jpegs(setting.photos), _write_kinds(setting.scratch / "kinds")
    folder = photos.linked(given + kinds, setting.scratch / "compared")
    cold, *others = (_digests(prepare(way, folder, setting.scratch, max_bad_fraction=1)) for way in WAYS)
    different = sum(len(set(crop)) > 1 for crop in zip(cold, *others, strict=True))
    print(
        f"{len(given):,} photos, and {len(kinds)} JPEGs made in each chroma subsampling, with odd sizes and restart "
        f"intervals: {different:,} of {len(cold):,} crops differ between {', '.join(WAYS)}."
    )
    return {"photos": len(given), "generated": len(kinds), "crops": len(cold), "different": different}


def _write_kinds(folder: Path) -> list[Path]:
    folder.mkdir()
    rng, kinds = (
        np.random.default_rng(0),
        itertools.product(("grey", "4:4:4", "4:2:2", "4:2:0"), _SIZES, _RESTART_INTERVALS),
    )
    for number, (chroma, size, interval) in enumerate(kinds):
        image = Image.fromarray(rng.integers(0, 256, (100, 100, 3), np.uint8)).resize(size)
        image, subsampling = (image.convert("L"), "4:4:4") if chroma == "grey" else (image, chroma)
        image.save(folder / f"{number}.jpg", quality=90, subsampling=subsampling, restart_marker_blocks=interval)
    return photos.jpegs(folder)


def _digests(served: Served) -> list[bytes]:
    flags = served.flags or ("--cache-dir", str(served.file.with_name("cache")))
    with feedline_server(served.file, *flags) as (target, _), feedline.connect(target) as client:
        stream = client.stream("train", batch_size=BATCH_SIZE, epochs=_EPOCHS)
        return [hashlib.sha256(image).digest() for images, _ in stream for image in images]
