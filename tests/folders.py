"""Image folders whose pixels say which file they came from."""

import os
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((8, 8, 3), 128, np.uint8) if pixels is None else pixels).save(path, **options)
    return path


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def label_of(number, count):
    return number * min(count, 3) // count


def numbered_folder(root, count):
    """Sample `n` is noise in blue, with `n` in red and green, so that any crop of it can be recognized."""
    for number in range(count):
        pixels = noise(20 + number % 5, 24, seed=number)
        pixels[..., :2] = divmod(number, 256)
        save(root / f"class{label_of(number, count)}" / f"{number:04}.png", pixels)
    return root


def numbers_in(images):
    return images[:, 0, 0, 0].astype(int) * 256 + images[:, 0, 0, 1]


def file_of(root, number):
    return next(root.glob(f"*/{number:04}.png"))


@contextmanager
def hanging(path):
    """Meanwhile, opening `path` blocks, as on a dead network mount."""
    content, pipe = path.read_bytes(), path.with_name(".pipe")
    path.unlink()
    os.mkfifo(path)
    try:
        yield
    finally:
        path.rename(pipe)
        path.write_bytes(content)
        with suppress(OSError):  # Wakes the readers, if there are any.
            os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
        pipe.unlink()
