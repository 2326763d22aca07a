"""The reference kernel, made of plain TensorFlow ops. Tests measure the other kernels against it, and it serves where
the native kernel cannot be built.

Python turns each image's passes into a short list of steps, from its size alone. One tf.data pipeline then decodes the
images of a slice and runs their steps.

A JPEG is decoded whole, and twice more to check it. That check misses the loss of only the last few bits of a scan,
finds invalid codes only if they make the data run out, and lets libjpeg print warnings.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from feedline_server.core.errors import BadSampleError
from feedline_server.host.tf_data import map_rows
from feedline_server.kernels import pillow_decode
from feedline_server.kernels.exif import MIRRORED_AXES
from feedline_server.kernels.header import read_headers
from feedline_server.kernels.interface import (
    FLIP,
    INTERPOLATION,
    INTERPOLATIONS,
    KEPT,
    MAX_PIXELS,
    RESIZED,
    WINDOW,
    EncodedImage,
    EncodedImages,
    Failures,
    Images,
    Interpolation,
    Kernel,
    Outputs,
    Passes,
    Pixels,
    reductions,
)
from feedline_server.kernels.jpeg import check_whole

# TensorFlow resizes in float32, beside the decoded picture and its window.
_BYTES_PER_PIXEL = max(24, pillow_decode.BYTES_PER_PIXEL)
_PIXELS_HELD = 2 << 20  # The pictures that Pillow has decoded wait for their pipeline only if a slice has so few.
_STEP_WIDTH = 11  # A step is its kind, the size of its result, and its arguments.


class ReferenceKernel(Kernel):
    name = "reference"
    pixel_version = ("reference", 1)

    def read_headers(
        self, files: Sequence[bytes], seek_indexes: Sequence[bytes | None] | None = None
    ) -> tuple[EncodedImages, Failures]:
        return read_headers(files, seek_indexes)

    def render(self, images: Images, passes: Passes, out: Outputs, *, scaled: bool = False) -> Failures:
        if not len(images) == len(passes) == len(out):
            raise ValueError("images, passes and outputs must be equally many")
        failures: dict[int, BadSampleError] = {}
        plans: dict[int, _Plan] = {}
        for i, image in enumerate(images):
            if out[i].shape != (*passes[i, -1, KEPT][2:], 3):
                raise ValueError("an output must have the size that its last pass keeps")
            with _noting_failure(failures, i), self._claim([image]):
                if image.format == "JPEG":
                    check_whole(image.file)
                if image.plain_jpeg:
                    plans[i] = _plan_jpeg(image, passes[i], int(reductions(passes[i : i + 1])[0]) if scaled else 1)
                elif image.height * image.width * len(images) <= _PIXELS_HELD:
                    plans[i] = _plan_pixels(image, passes[i])
                else:
                    _run([_plan_pixels(image, passes[i])], [out[i]])
        with self._claim([images[i] for i in plans]):
            if plans and not _try_to_run([*plans.values()], [out[i] for i in plans]):
                for i, plan in plans.items():
                    with _noting_failure(failures, i):
                        if not _try_to_run([plan], [out[i]]):
                            _run([_plan_pixels(images[i], passes[i])], [out[i]])
        return dict(sorted(failures.items()))

    def _claim(self, images: Sequence[EncodedImage]) -> AbstractContextManager[None]:
        """Claims memory for the largest of the images, since they are decoded one after another."""
        return self.budget.claim(max((image.height * image.width for image in images), default=0) * _BYTES_PER_PIXEL)


@contextmanager
def _noting_failure(failures: dict[int, BadSampleError], index: int) -> Iterator[None]:
    try:
        yield
    except BadSampleError as error:
        failures[index] = BadSampleError(error.reason, error.cause)  # The original's traceback holds the picture.


class _Action(IntEnum):
    NOTHING, TRANSPOSE, FLIP, CROP, PAD, NEAREST, BILINEAR, BICUBIC = range(8)


class _Plan:
    """One image's data, and the steps that turn it into its output. `size` is the picture's after the steps so far."""

    def __init__(self, data: bytes, reduction: int, size: Sequence[int]) -> None:
        """`data` is a JPEG that is to be decoded `reduction` times smaller, or RGB pixels if `reduction` is 0."""
        self.data, self.header, self.size = data, [reduction, *size], list(size)
        self.steps: list[list[float]] = []

    def add(self, step: _Action, size: Sequence[int], *arguments: float) -> None:
        if size[0] * size[1] > MAX_PIXELS:
            raise BadSampleError("too_large", "the steps need a picture of more than 200 megapixels")
        self.size = list(size)
        self.steps.append([step, *size, *arguments, *[0] * (_STEP_WIDTH - 3 - len(arguments))])

    def flip(self, vertical: int, horizontal: int) -> None:
        if vertical or horizontal:
            self.add(_Action.FLIP, self.size, vertical, horizontal)

    def cut(self, top: int, left: int, height: int, width: int) -> None:
        """Cuts a window, which is black where it reaches beyond the picture."""
        rows, columns = (
            range(size)[max(start, 0) : max(start + length, 0)]
            for start, length, size in zip((top, left), (height, width), self.size, strict=True)
        )
        if (inside := [len(rows), len(columns)]) != self.size:
            self.add(_Action.CROP, inside, rows.start, columns.start)
        if inside != [height, width]:
            above, before = min(max(-top, 0), height), min(max(-left, 0), width)
            self.add(
                _Action.PAD, [height, width], above, height - above - len(rows), before, width - before - len(columns)
            )

    def take_nearest(self, window: list[int], resized: list[int], kept: list[int]) -> None:
        """Takes the part of `kept` that shows the picture, and then pads it."""
        firsts, counts = [], []
        for axis in (0, 1):
            # These are the first resized pixels whose centres lie beyond the picture's start, and beyond its end.
            edges = (edge - window[axis] for edge in (0, self.size[axis]))
            start, end = (-((window[2 + axis] - 2 * resized[axis] * edge) // (2 * window[2 + axis])) for edge in edges)
            firsts.append(first := max(start, 0, kept[axis]))
            counts.append(max(min(end, resized[axis], kept[axis] + kept[2 + axis]) - first, 0))
        self.add(_Action.NEAREST, counts, *firsts, *window, *resized)
        self.cut(kept[0] - firsts[0], kept[1] - firsts[1], *kept[2:])

    def resample(self, size: list[int], scale: list[float], shift: list[float], interpolation: Interpolation) -> None:
        if interpolation == "bilinear":
            self.add(_Action.BILINEAR, size, *scale, *shift)
        else:  # Pillow resizes across and then down, and cuts off the overshoot in between.
            self.add(_Action.BICUBIC, [self.size[0], size[1]], 1.0, scale[1], 0.0, shift[1])
            self.add(_Action.BICUBIC, size, scale[0], 1.0, shift[0], 0.0)


def _plan_jpeg(image: EncodedImage, passes: Passes, reduction: int) -> _Plan:
    upright = [-(-size // reduction) for size in (image.height, image.width)]
    plan = _Plan(image.file, reduction, upright)
    if image.orientation >= 5:
        plan.add(_Action.TRANSPOSE, upright)
    plan.flip(*MIRRORED_AXES[image.orientation].tolist())
    return _add_passes(plan, image, passes, reduction)


def _plan_pixels(image: EncodedImage, passes: Passes) -> _Plan:
    return _add_passes(_Plan(pillow_decode.decode(image).tobytes(), 0, [image.height, image.width]), image, passes, 1)


def _add_passes(plan: _Plan, image: EncodedImage, passes: Passes, reduction: int) -> _Plan:
    for index, numbers in enumerate(passes.tolist()):
        window, resized, kept = numbers[WINDOW], numbers[RESIZED], numbers[KEPT]
        interpolation = INTERPOLATIONS[numbers[INTERPOLATION]]
        if interpolation == "nearest":
            plan.take_nearest(window, resized, kept)
        elif index == 0 and reduction > 1:
            _add_reduced_resize(plan, image, reduction, numbers, interpolation)
            plan.cut(*kept)
        elif window[2:] == resized:
            plan.cut(*window)
            plan.cut(*kept)
        else:
            plan.cut(*window)
            scale = [resized[0] / window[2], resized[1] / window[3]]
            plan.resample(kept[2:], scale, [-float(kept[0]), -float(kept[1])], interpolation)
        plan.flip(*numbers[FLIP])
    return plan


def _add_reduced_resize(
    plan: _Plan, image: EncodedImage, reduction: int, numbers: list[int], interpolation: Interpolation
) -> None:
    """Resizes a window of a picture that was decoded smaller, so that the window's edges fall within its pixels."""
    corner, size = np.reshape(numbers[WINDOW], (2, 2))
    # The last stored row and column may reach beyond the picture, and turning it upright may make them the first.
    lead = -np.array([image.height, image.width]) % reduction * MIRRORED_AXES[image.orientation]
    first, phase = np.divmod(corner + lead, reduction)
    plan.cut(*first.tolist(), *(-(-(phase + size) // reduction)).tolist())
    scale = np.array(numbers[RESIZED]) / size
    plan.resample(numbers[RESIZED], (scale * reduction).tolist(), (-phase * scale).tolist(), interpolation)


def _try_to_run(plans: Sequence[_Plan], out: Sequence[Pixels]) -> bool:
    """Returns False if TensorFlow refuses a file. Pillow then reads it, if it is above TensorFlow's limit of 179
    megapixels, or says in better words what is wrong with it."""
    try:
        _run(plans, out)
    except tf.errors.InvalidArgumentError:
        return False
    return True


def _run(plans: Sequence[_Plan], out: Sequence[Pixels]) -> None:
    steps = np.zeros((len(plans), max(len(plan.steps) for plan in plans), _STEP_WIDTH))
    for rows, plan in zip(steps, plans, strict=True):
        rows[: len(plan.steps)] = np.reshape(plan.steps, (-1, _STEP_WIDTH))
    with tf.device("/CPU:0"):
        data, headers = tf.constant([plan.data for plan in plans]), tf.constant([plan.header for plan in plans])
        joined = np.asarray(memoryview(_pipeline(data, headers, tf.constant(steps))))
    for target, pixels in zip(out, np.split(joined, np.cumsum([each.size for each in out])[:-1]), strict=True):
        target[...] = pixels.reshape(target.shape)


@tf.function(  # type: ignore[untyped-decorator]
    input_signature=[
        tf.TensorSpec([None], tf.string),
        tf.TensorSpec([None, 3], tf.int32),
        tf.TensorSpec([None, None, _STEP_WIDTH], tf.float64),
    ],
    autograph=False,
)
def _pipeline(data: Any, headers: Any, steps: Any) -> Any:
    return map_rows(_render, [data, headers, steps], "apart")[0]


def _render(data: Any, header: Any, steps: Any) -> list[Any]:
    decoders = {0: lambda: tf.reshape(tf.io.decode_raw(data, tf.uint8), [header[1], header[2], 3])}
    for number, ratio in enumerate((1, 2, 4, 8), 1):
        decoders[number] = partial(tf.io.decode_jpeg, data, channels=3, ratio=ratio, dct_method="INTEGER_ACCURATE")
    _, pixels = tf.while_loop(
        lambda number, _: number < tf.shape(steps)[0],
        lambda number, pixels: (number + 1, _apply(steps[number], pixels)),
        (0, tf.switch_case(tf.gather([0, 1, 2, 2, 3, 3, 3, 3, 4], header[0]), decoders)),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, None, 3])),
    )
    return [tf.reshape(pixels, [-1])]


def _apply(step: Any, pixels: Any) -> Any:
    whole = tf.cast(step, tf.int64)
    size, arguments = whole[1:3], whole[3:]
    branches = {
        _Action.NOTHING: lambda: pixels,
        _Action.TRANSPOSE: lambda: tf.transpose(pixels, [1, 0, 2]),
        _Action.FLIP: lambda: tf.reverse(pixels, tf.where(arguments[:2] > 0)[:, 0]),
        _Action.CROP: lambda: _crop(pixels, size, arguments[0], arguments[1]),
        _Action.PAD: lambda: tf.pad(pixels, tf.reshape(arguments[:6], [3, 2])),
        _Action.NEAREST: lambda: _nearest(pixels, size, *tf.unstack(tf.reshape(arguments, [4, 2]))),
        _Action.BILINEAR: lambda: _resample(pixels, size, step[3:5], step[5:7], "triangle"),
        _Action.BICUBIC: lambda: _resample(pixels, size, step[3:5], step[5:7], "keyscubic"),
    }
    result = tf.switch_case(tf.cast(whole[0], tf.int32), [branches[kind] for kind in _Action])
    return tf.ensure_shape(result, [None, None, 3])


def _crop(pixels: Any, size: Any, top: Any, left: Any) -> Any:
    """Slices whole lines of bytes, which TensorFlow copies much faster than pixels."""
    lines = tf.reshape(pixels, [tf.shape(pixels)[0], 3 * tf.shape(pixels)[1]])
    return tf.reshape(tf.slice(lines, [top, 3 * left], size * [1, 3]), [size[0], size[1], 3])


def _nearest(pixels: Any, size: Any, first: Any, corner: Any, window: Any, resized: Any) -> Any:
    """Gives each resized pixel the value of the pixel under its centre, exactly as `render_mask` does."""
    for axis in (0, 1):
        centres = 2 * (first[axis] + tf.range(size[axis])) + 1
        pixels = tf.gather(pixels, corner[axis] + centres * window[axis] // (2 * resized[axis]), axis=axis)
    return pixels


def _resample(pixels: Any, size: Any, scale: Any, shift: Any, kernel: str) -> Any:
    """Runs the op behind `tf.image.resize(antialias=True)`, which makes only `size` and is black beyond the edge."""
    result = tf.raw_ops.ScaleAndTranslate(
        images=pixels[tf.newaxis],
        size=tf.cast(size, tf.int32),
        scale=tf.cast(scale, tf.float32),
        translation=tf.cast(shift, tf.float32),
        kernel_type=kernel,
        antialias=True,
    )
    return tf.cast(tf.clip_by_value(result[0], 0, 255) + 0.5, tf.uint8)
