"""Draws the demo data: 900 JPEGs of circles, squares and triangles, in a folder for each. Keeps those that are there.

python examples/shapes.py FOLDER
"""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

CORNERS = {"circle": 60, "square": 4, "triangle": 3}
EACH = 300


def draw(corners: int, rng: random.Random) -> Image.Image:
    size = rng.randint(400, 520), rng.randint(320, 420)
    image = Image.new("RGB", size, tuple(rng.randint(180, 255) for _ in "rgb"))
    circle = size[0] / 2, size[1] / 2, rng.randint(70, 130)
    colour = tuple(rng.randint(0, 160) for _ in "rgb")
    ImageDraw.Draw(image).regular_polygon(circle, corners, rotation=rng.randint(0, 359), fill=colour)
    return image


def main(folder: str) -> None:
    unfinished = Path(folder, ".unfinished")
    for shape, corners in CORNERS.items():
        Path(folder, shape).mkdir(parents=True, exist_ok=True)
        for number in range(EACH):
            if not (path := Path(folder, shape, f"{number:03}.jpg")).exists():
                draw(corners, random.Random(f"{shape} {number}")).save(unfinished, "JPEG", quality=90)
                unfinished.rename(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
