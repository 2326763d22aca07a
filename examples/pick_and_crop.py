"""A script that picks B file names each step, and gets back B × H × W × 3, cropped at random by 5%."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import feedline
import feedline_server as fs

B, STEPS = 8, 20


def main(folder: Path) -> None:
    names = np.array([f"{number}.jpg" for number in range(50)])
    for number, name in enumerate(names):
        Image.new("RGB", (200, 100), (5 * number,) * 3).save(folder / name)
    losses, rng = np.ones(len(names)), np.random.default_rng(0)
    picked = np.arange(B)

    def requests() -> Iterator[list[str]]:
        """With prefetch=0 this runs after each step, so it sees that step's losses."""
        for _ in range(STEPS):
            picked[:] = rng.choice(len(names), B, replace=False, p=losses / losses.sum())
            yield names[picked].tolist()

    pipeline = fs.Pipeline(fs.OnRequest(folder), [fs.RandomCrop(fraction=0.95)])
    with fs.serve({"picked": pipeline}) as server, feedline.connect(server.target) as client:
        for images, _ in client.load("picked", requests(), prefetch=0):
            losses[picked] = 0.01 + images.mean(axis=(1, 2, 3)) / 255  # Stands for a model that finds bright ones hard.
    print(f"{STEPS} steps of {images.dtype}{list(images.shape)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
