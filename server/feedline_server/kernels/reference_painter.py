"""The painter in NumPy, for installs without the native one. Both do the same arithmetic, in whole numbers."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from statistics import NormalDist
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.kernels.interface import Pixels
from feedline_server.kernels.operations import Kind, Operations, Painter

_Levels: TypeAlias = NDArray[Any]  # Height × width × 3, in a type with room for the arithmetic.

_FACTOR_BITS = 12
_BLUR_BITS, _SPARE_BITS = 16, 8
_NOISE_BITS = 12  # So many random bits pick a value from the normal distribution.
_BYTES_PER_PIXEL = 200
_MATRIX_BITS = 24
_PLACE_BITS = _MATRIX_BITS + 1  # Pixels' centres lie at halves.
_WEIGHT_BITS = 10
_WHOLE = 1 << _WEIGHT_BITS


class ReferencePainter(Painter):
    def paint(self, images: Sequence[Pixels], operations: Operations, out: Sequence[Pixels]) -> None:
        for image, own, target in zip(images, operations.tolist(), out, strict=True):
            with self.budget.claim(max(image.size, target.size) // 3 * _BYTES_PER_PIXEL):
                for kind, *arguments in own:
                    if kind == Kind.WARP:
                        image = warp(image, arguments, np.array(arguments[8:11], np.uint8), int(arguments[11]))
                    elif kind in (Kind.ERASE, Kind.NOISE):
                        erase(image := image.copy(), kind, *arguments)
                    elif kind != Kind.NOTHING:
                        image = _CHANGES[kind](image.astype(np.int32), *arguments).clip(0, 255).astype(np.uint8)
                np.copyto(target, image)

    def move(
        self, masks: Sequence[NDArray[Any]], operations: Operations, out: Sequence[NDArray[Any]], fill: np.generic
    ) -> None:
        for mask, own, target in zip(masks, operations.tolist(), out, strict=True):
            with self.budget.claim(max(mask.size, target.size) * _BYTES_PER_PIXEL):
                for kind, *arguments in own:
                    if kind == Kind.WARP:
                        mask = warp(mask, arguments, fill, 1)
                np.copyto(target, mask)

    def look_up(self, images: Sequence[Pixels], table: NDArray[Any], out: Sequence[NDArray[Any]]) -> None:
        for image, target in zip(images, out, strict=True):
            for channel, items in enumerate(table.T):
                target[..., channel] = items[image[..., channel]]


def erase(image: NDArray[Any], kind: float, *arguments: float) -> None:
    """Applies `ERASE` or `NOISE` in place, to an image or a clip of any type. Noise in floats is standard normal."""
    top, left, height, width = map(int, arguments[:4])
    window = image[..., top : top + height, left : left + width, :]
    if kind == Kind.ERASE:
        window[...] = np.tile(np.array(arguments[4 : 4 + image.shape[-1]], image.dtype), (width, 1))
        return
    words = np.arange(math.prod(window.shape[-3:]), dtype=np.uint32).reshape(window.shape[-3:])
    words = words * np.uint32(0x9E3779B9) + np.uint32(arguments[4])
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
    window[...] = _normal_values().take(words >> (32 - _NOISE_BITS)) if image.dtype.kind == "f" else words >> 24


@cache
def _normal_values() -> NDArray[np.float32]:
    count = 1 << _NOISE_BITS
    return np.array([NormalDist().inv_cdf((place + 0.5) / count) for place in range(count)], np.float32)


def _blend(base: _Levels | int, image: _Levels, factor: float) -> _Levels:
    return np.asarray(base + (np.subtract(image, base) * fixed(factor, _FACTOR_BITS) >> _FACTOR_BITS))


def _luma(image: _Levels) -> _Levels:
    return _rounded(19595 * image[..., :1] + 38470 * image[..., 1:2] + 7471 * image[..., 2:], 16)


def _contrast(image: _Levels, factor: float, *_: float) -> _Levels:
    grey = _luma(image)
    return _blend(int(grey.sum(dtype=np.int64)) // grey.size, image, factor)


def _hue(image: _Levels, sixths: float, *_: float) -> _Levels:
    r, g, b = np.split(image, 3, axis=2)
    most = np.maximum(r, np.maximum(g, b))
    chroma = most - np.minimum(r, np.minimum(g, b))
    hue = np.where(most == r, g - b, np.where(most == g, 2 * chroma + b - r, 4 * chroma + r - g))
    sixth, turned = chroma << _FACTOR_BITS, (hue << _FACTOR_BITS) + fixed(sixths, _FACTOR_BITS) * chroma
    place = (turned + np.array([5, 3, 1], np.int32) * sixth) % np.maximum(6 * sixth, 1)
    drop = np.minimum(place, 4 * sixth - place).clip(0, sixth)
    return np.asarray(most - _rounded(drop, _FACTOR_BITS))


def _sharpness(image: _Levels, factor: float, *_: float) -> _Levels:
    inner, columns = image[1:-1, 1:-1], image[:-2] + image[1:-1] + image[2:]
    inner[...] = _blend((columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:] + 4 * inner + 6) // 13, inner, factor)
    return image


def _autocontrast(image: _Levels, *_: float) -> _Levels:
    least, span = image.min(axis=(0, 1)), np.ptp(image, axis=(0, 1))
    return np.where(span > 0, (image - least) * 255 // np.maximum(span, 1), image)


def _equalize(image: _Levels, *_: float) -> _Levels:
    for channel in np.moveaxis(image, 2, 0):
        counts = np.bincount(channel.ravel())
        if step := counts[:-1].sum() // 255:
            channel[...] = ((counts.cumsum() - counts + step // 2) // step)[channel]
    return image


def _blur(image: _Levels, sigma: float, across: float, down: float, *_: float) -> _Levels:
    rows = _rounded(_weighed(image.astype(np.uint32), sigma, int(down)), _BLUR_BITS - _SPARE_BITS)
    return _rounded(_weighed(rows.swapaxes(0, 1), sigma, int(across)), _BLUR_BITS + _SPARE_BITS).swapaxes(0, 1)


def _weighed(lines: _Levels, sigma: float, radius: int) -> _Levels:
    """Returns the Gaussian sums along the first axis, mirroring the picture at its edges."""
    bell = [math.exp(-0.5 * (distance / sigma) * (distance / sigma)) for distance in range(1, radius + 1)]
    sides = [weight for height in bell if (weight := fixed(height / (1 + 2 * sum(bell)), _BLUR_BITS))]
    weights = [*sides[::-1], (1 << _BLUR_BITS) - 2 * sum(sides), *sides]
    period = max(2 * len(lines) - 2, 1)
    places = np.arange(-len(sides), len(lines) + len(sides)) % period
    padded = lines[np.minimum(places, period - places)]
    return np.asarray(sum(weight * padded[start : start + len(lines)] for start, weight in enumerate(weights)))


def _rounded(sums: _Levels, bits: int) -> _Levels:
    return np.asarray((sums + (1 << (bits - 1))) >> bits)


_CHANGES: dict[int, Callable[..., _Levels]] = {
    Kind.BRIGHTNESS: lambda image, factor, *_: _blend(0, image, factor),
    Kind.CONTRAST: _contrast,
    Kind.SATURATION: lambda image, factor, *_: _blend(_luma(image), image, factor),
    Kind.HUE: _hue,
    Kind.SHARPNESS: _sharpness,
    Kind.POSTERIZE: lambda image, bits, *_: image & (0xFF00 >> int(bits)),
    Kind.SOLARIZE: lambda image, threshold, *_: np.where(image >= int(threshold), 255 - image, image),
    Kind.AUTOCONTRAST: _autocontrast,
    Kind.EQUALIZE: _equalize,
    Kind.BLUR: _blur,
}


def fixed(number: float, bits: int) -> int:
    return math.floor(math.ldexp(number, bits) + 0.5)


def warp(picture: NDArray[Any], arguments: Sequence[float], fill: Any, taps: int) -> NDArray[Any]:
    """Applies an affine map to an image or a mask. `arguments` begin with the matrix and the size of `Kind.WARP`."""
    down, across = (2 * np.arange(int(size), dtype=np.int64) + 1 for size in arguments[6:8])
    matrix = np.array([fixed(entry, _MATRIX_BITS) for entry in arguments[:6]], np.int64).reshape(2, 3, 1, 1)
    places = matrix[:, 0] * across + matrix[:, 1] * down[:, None] + 2 * matrix[:, 2]

    height, width, *channels = picture.shape
    framed = np.full((height + 2, width + 2, *channels), fill, picture.dtype)
    framed[1:-1, 1:-1] = picture

    def pixels_at(columns: NDArray[np.int64], rows: NDArray[np.int64]) -> NDArray[Any]:
        flat = (rows.clip(-1, height) + 1) * (width + 2) + columns.clip(-1, width) + 1
        return np.asarray(framed.reshape(-1, *channels).take(flat, axis=0))

    if taps == 1:
        return pixels_at(*(places >> _PLACE_BITS))
    # This moves back to the first tap, and adds half a step of the weights to round them.
    places += (1 << (_PLACE_BITS - _WEIGHT_BITS - 1)) - ((taps - 1) << (_PLACE_BITS - 1))
    (left, top), (x_weights, y_weights) = places >> _PLACE_BITS, (_weights(each, taps) for each in places)
    sums = np.full((*left.shape, *channels), _WHOLE * _WHOLE // 2, np.int32)
    for j, i in np.ndindex(taps, taps):
        sums += (x_weights[i] * y_weights[j])[..., None] * pixels_at(left + i, top + j)
    return (sums >> (2 * _WEIGHT_BITS)).clip(0, 255).astype(np.uint8)


def _weights(places: NDArray[np.int64], taps: int) -> list[NDArray[Any]]:
    past = ((places >> (_PLACE_BITS - _WEIGHT_BITS)) % _WHOLE).astype(np.int32)
    ahead = _WHOLE - past
    if taps == 2:
        return [ahead, past]
    before, after = ((past * ahead * part + _WHOLE * _WHOLE // 2) >> (2 * _WEIGHT_BITS) for part in (ahead, past))
    return [-before, ahead + before, past + after, -after]
