"""The pipelines that the servers have: a healthy one for the ranks, and those that the faults are aimed at.

This file is copied beside the data, and served from there.
"""

import ctypes
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import feedline_server as fs

SAMPLES = 1001
FATAL_ROW = 40
CACHED = ("pixels", "table", "tokens")


def write_data(folder: Path) -> Path:
    """Returns the pipeline file. The photos have a bad sample, and a count that leaves a remainder."""
    rng = np.random.default_rng(0)
    for name, count in (("few", 64), ("photos", SAMPLES)):
        for number in range(count):
            (path := folder / name / str(number % 7) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((128, 96)).save(path)
    path.write_bytes(path.read_bytes()[:-99])
    (folder / "rows.csv").write_text("row,x,text\n" + "".join(f"{n},{rng.random():.4f},t{n}\n" for n in range(4000)))
    (folder / "steps.csv").write_text("row\n" + "".join(f"{number}\n" for number in range(64)))
    (file := folder / "pipelines.py").write_text(Path(__file__).read_text())
    return file


def doubled(sample: dict[str, Any]) -> dict[str, Any]:
    return {"row": sample["row"] * 2}


def hang(sample: dict[str, Any]) -> dict[str, Any]:
    while sample["row"] == FATAL_ROW:
        time.sleep(1)
    return sample


def crash(sample: dict[str, Any]) -> dict[str, Any]:
    if sample["row"] == FATAL_ROW:
        ctypes.string_at(0)
    return sample


def tokens(number: int) -> Iterator[dict[str, Any]]:
    for row in range(50):
        yield {"tokens": np.random.default_rng([number, row]).integers(0, 50_000, 64)}


pipelines = {
    "healthy": fs.Pipeline(fs.ImageFolder("photos"), [fs.RandomResizedCrop(64), fs.RandomFlip()]),
    "code": fs.Pipeline(fs.Csv("steps.csv"), [fs.NumpyMap(doubled)], features="row"),
    "hangs": fs.Pipeline(fs.Csv("steps.csv"), [fs.NumpyMap(hang)], features="row"),
    "crashes": fs.Pipeline(fs.Csv("steps.csv"), [fs.NumpyMap(crash)], features="row"),
    "pixels": fs.Pipeline(fs.ImageFolder("few"), [fs.Cache(), fs.RandomResizedCrop(64)]),
    "table": fs.Pipeline(fs.Csv("rows.csv"), features=["row", "x", "text"]),
    "tokens": fs.Pipeline(fs.Generated(range(4), tokens), features="tokens"),
}
