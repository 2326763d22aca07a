"""Small data sets, with images whose pixels say which sample they are."""

import os
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
from PIL import Image

from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.sources.folders import image_files


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((8, 8, 3), 128, np.uint8) if pixels is None else pixels).save(path, **options)
    return path


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def label_of(number, count):
    return number * min(count, 3) // count


def numbered(number):
    """Noise in blue, with the number in red and green, so that any crop of it can be recognized."""
    pixels = noise(20 + number % 5, 24, seed=number)
    pixels[..., :2] = divmod(number, 256)
    return pixels


def numbered_folder(root, count):
    for number in range(count):
        save(root / f"class{label_of(number, count)}" / f"{number:04}.png", numbered(number))
    return root


def write_examples(path, rows):
    """A TFRecord file from dicts of bytes, ints, floats and lists of them."""
    tf = import_tensorflow()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, value in row.items():
                values = value if isinstance(value, list) else [value]
                kind = {bytes: "bytes_list", float: "float_list"}.get(type(next(iter(values), 0)), "int64_list")
                getattr(example.features.feature[name], kind).value.extend(values)
            writer.write(example.SerializeToString())
    return path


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


def intercept_reads(monkeypatch, read):
    """Has every local image file read by `read(path, size)`, so that a test can make it slow or fail."""
    monkeypatch.setattr(image_files, "native", SimpleNamespace(built=False))
    monkeypatch.setattr(image_files, "_read", read)
