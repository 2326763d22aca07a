"""Masks: their raw values, and the passes of their image applied by nearest. All kernels share this."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.errors import BadSampleError
from feedline_server.kernels.budget import DECODE_BUDGET
from feedline_server.kernels.containers import check_png_length, check_png_sums
from feedline_server.kernels.exif import set_upright
from feedline_server.kernels.interface import FLIP, KEPT, RESIZED, WINDOW, EncodedImage
from feedline_server.kernels.pillow_guard import opened

__all__ = ["decode_mask", "render_mask"]

_BYTES_PER_PIXEL = 12


def decode_mask(image: EncodedImage) -> NDArray[Any]:
    """Height × width. A palette gives its indices, and nothing is scaled or composited."""
    if image.format == "PNG":
        check_png_sums(image.file)
    with DECODE_BUDGET.claim(image.height * image.width * _BYTES_PER_PIXEL), opened(image.file, image.format) as file:
        file.load()
        if image.format == "PNG":
            check_png_length(image.file)
        values, mode = np.asarray(file), file.mode
    if mode == "1":
        values = values.astype(np.uint8).clip(max=1)
    elif mode == "L" and image.format == "PNG" and (depth := image.file[24]) < 8:
        values = values // (255 // (2**depth - 1))  # Pillow has stretched them to 255.
    elif values.ndim == 3:
        grey = mode in ("LA", "PA") or (mode in ("RGB", "RGBA") and (values[..., :3] == values[..., :1]).all())
        if not grey:
            raise BadSampleError("unsupported", "it is in colour; a mask holds one class number for each pixel")
        values = values[..., 0]
    elif values.dtype.kind == "f":
        raise BadSampleError("unsupported", "it holds fractions; a mask holds one class number for each pixel")
    return set_upright(values, image.orientation)


def render_mask(mask: NDArray[Any], passes: NDArray[Any], fill: int, out: NDArray[Any]) -> None:
    """`passes` are those of one image."""
    (rows, rows_inside), (columns, columns_inside) = (_sources(passes, axis, mask.shape[axis]) for axis in (0, 1))
    out[:] = mask.take(rows, axis=0).take(columns, axis=1)
    out[~rows_inside] = fill
    out[:, ~columns_inside] = fill


def _sources(passes: NDArray[Any], axis: int, size: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For each place of the output along one axis, the place of the mask that it shows, and whether there is one."""
    input_sizes = [size, *passes[:-1, KEPT][:, 2 + axis].tolist()]
    places = np.arange(passes[-1, KEPT][2 + axis])
    inside = np.ones(len(places), np.bool_)
    for numbers, input_size in zip(passes[::-1].tolist(), input_sizes[::-1], strict=True):
        (start, length), (kept_start, kept_length) = numbers[WINDOW][axis::2], numbers[KEPT][axis::2]
        resized = numbers[RESIZED][axis]
        places = kept_start + (kept_length - 1 - places if numbers[FLIP][axis] else places)
        inside &= (places >= 0) & (places < resized)
        places = start + (2 * places + 1) * length // (2 * resized)  # The pixel under this one's centre.
        inside &= (places >= 0) & (places < input_size)
        places = places.clip(0, input_size - 1)
    return places, inside
