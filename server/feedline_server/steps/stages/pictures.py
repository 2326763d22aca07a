"""Decodes one field of pictures. A picture is an image, a clip of frames, or a mask."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.allowance import reserve
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.samples import Column, Field
from feedline_server.kernels.header import read_header, read_headers
from feedline_server.kernels.interface import RAW, EncodedImage, EncodedImages, Failures, Kernel, Outputs, take
from feedline_server.kernels.lazy import LazyPixels
from feedline_server.kernels.masks import decode_mask, mask_memory, render_mask
from feedline_server.kernels.pillow_guard import opened
from feedline_server.steps.field_options import FieldOptions

Opened: TypeAlias = tuple[EncodedImages, Failures]

_MASK_WORD = re.compile(r"masks?$|^seg(s|m|maps?|mentations?)?$|^trimaps?$")
_MOST_COLOURS = 32
_LABEL_WORD = re.compile(r"^(label(s|maps?)?|class(es)?|annot\w*|semantics?|instances?|panoptic|segments?)$")


def is_named_as_mask(name: str, *, is_label: bool) -> bool:
    """Whether a field's name says that it is a mask. `target` and `masked_image` do not, as they may be photos."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return any(_MASK_WORD.search(word) or (is_label and _LABEL_WORD.search(word)) for word in words)


def look_like_masks(files: Iterable[object]) -> bool:
    """Whether some encoded images all have just a few colours, as no photos do."""
    most = 0
    for data in (file for file in files if isinstance(file, bytes)):
        with contextlib.suppress(BadSampleError), opened(data, read_header(data).format) as image:
            colours = image.convert("I" if image.mode.startswith("I") else image.mode).getcolors(_MOST_COLOURS)
            if colours is None:
                return False
            most = max(most, len(colours))
    return most > 1


class PictureDecoder(ABC):
    """Decodes, crops and resizes the values of one field for a `DecodeStage`."""

    kind: Literal["image", "mask"] = "image"
    dtype: np.dtype[Any] = np.dtype(np.uint8)

    def __init__(self, name: str, stored_size: Sequence[int | None]) -> None:
        self.name = name
        self.stored_size = stored_size if stored_size and None not in stored_size else None
        """The height and width of all values, if they are stored as pixels of one size."""
        self.size: tuple[int, int] | None = None
        """The height and width of all results, if they have one."""
        self.witness = ""
        """The sample that `size` was taken from, if the steps left it open."""

    @abstractmethod
    def open(self, values: list[Any], seek_indexes: Sequence[bytes | None] | None) -> Opened:
        """Read the size of each value, without decoding it. Give the good ones, and the others' errors by index."""

    @abstractmethod
    def render(self, inputs: EncodedImages, passes: NDArray[np.int64], out: Outputs) -> Failures:
        """Put each input through its passes into its array of `out`, and give the failures by index."""

    def shape(self, size: tuple[int | None, int | None]) -> tuple[Any, ...]:
        """Give the shape of a result of this height and width."""
        return (*size, 3) if self.kind == "image" else size

    def empty(self, shape: tuple[int, ...]) -> Column:
        return np.empty(shape, self.dtype)

    def field(self) -> Field:
        return Field(self.dtype, self.shape(self.size or (None, None)), self.kind)


def decoder_for(name: str, field: Field, options: FieldOptions, kernel: Kernel, scaled: bool) -> PictureDecoder:
    if field.kind == "mask":
        return MaskDecoder(name, field, kernel, int(options.fill or 0), options.dtype)
    return ClipDecoder(name, field, kernel) if len(field.shape) == 4 else ImageDecoder(name, field, kernel, scaled)


class ImageDecoder(PictureDecoder):
    def __init__(self, name: str, source: Field, kernel: Kernel, scaled: bool = False) -> None:
        super().__init__(name, source.shape[:2])
        self.kernel, self._encoded, self._grey, self.scaled = kernel, source.is_text, source.shape[2:] != (3,), scaled
        fits = source.dtype == np.uint8 and len(source.shape) > 1 and source.shape[2:] in ((), (1,), (3,))
        if not source.is_text and not fits:
            raise PipelineError(
                f'"{name}" is {source.spec(name)}. An image is encoded bytes, a file name, or uint8 pixels of '
                "height × width, with 1 or 3 channels last"
            )

    def open(self, values: list[Any], seek_indexes: Sequence[bytes | None] | None) -> Opened:
        if self._encoded:
            return self.kernel.read_headers(values, seek_indexes)
        if self._grey:
            reserve(3 * sum(value.size for value in values))
            values = [np.atleast_3d(value).repeat(3, axis=2) for value in values]
        return _raw(values, 0)

    def render(self, inputs: EncodedImages, passes: NDArray[np.int64], out: Outputs) -> Failures:
        if self._encoded:
            return self._by_kernel(inputs, passes, out)
        return _with_lazy(inputs, passes, out, self.kernel, self._by_kernel)

    def _by_kernel(self, inputs: EncodedImages, passes: NDArray[np.int64], out: Outputs) -> Failures:
        return self.kernel.render(inputs, passes.astype(np.int32), out, scaled=self.scaled)

    def empty(self, shape: tuple[int, ...]) -> Column:
        return self.kernel.empty(shape)


class ClipDecoder(PictureDecoder):
    """Gives all frames of a clip the same passes."""

    def __init__(self, name: str, source: Field, kernel: Kernel) -> None:
        super().__init__(name, source.shape[1:3])
        if (frames := source.shape[0]) is None:
            raise PipelineError(f'"{name}" is {source.spec(name)}. Clips must all have the same number of frames')
        self._frames, self._frame = frames, ImageDecoder(name, Field(source.dtype, source.shape[1:]), kernel)

    def open(self, values: list[Any], seek_indexes: Sequence[bytes | None] | None) -> Opened:
        return _raw(values, 1)

    def render(self, inputs: EncodedImages, passes: NDArray[np.int64], out: Outputs) -> Failures:
        return _with_lazy(inputs, passes, out, self._frame.kernel, self._by_frame)

    def _by_frame(self, inputs: EncodedImages, passes: NDArray[np.int64], out: Outputs) -> Failures:
        frames, _ = self._frame.open([*chain.from_iterable(inputs.data)], None)
        failures = self._frame.render(frames, passes.repeat(self._frames, axis=0), [*chain.from_iterable(out)])
        return {index // self._frames: error for index, error in failures.items()}

    def shape(self, size: tuple[int | None, int | None]) -> tuple[Any, ...]:
        return (self._frames, *size, 3)


class MaskDecoder(PictureDecoder):
    kind = "mask"

    def __init__(self, name: str, source: Field, kernel: Kernel, fill: int, dtype: str | None) -> None:
        super().__init__(name, source.shape)
        if not source.is_text and not source.is_mask:
            raise PipelineError(
                f'"{name}" is {source.spec(name)}. A mask is encoded bytes, a file name, or whole numbers of '
                "height × width"
            )
        self._budget, self._fill, self._is_dtype_given = kernel.budget, fill, dtype is not None
        self._encoded = source.is_text
        self.dtype = np.dtype(dtype or ("uint8" if source.is_text or source.dtype.kind == "b" else source.dtype))
        if not self._holds(fill, fill):
            if self._is_dtype_given:
                raise PipelineError(f'fields: the fill {fill} of "{name}" does not fit its dtype {self.dtype}')
            self.dtype = np.promote_types(self.dtype, np.int32)

    def learn_dtype(self, image: EncodedImage) -> None:
        """Widen the dtype if this mask needs it, unless the pipeline has set one."""
        if not self._is_dtype_given and self._values(image).dtype.itemsize > self.dtype.itemsize:
            self.dtype = np.dtype(np.int32)

    def open(self, values: list[Any], seek_indexes: Sequence[bytes | None] | None) -> Opened:
        return read_headers(values) if self._encoded else _raw(values, 0)

    def render(self, inputs: EncodedImages, passes: NDArray[np.int64], out: Outputs) -> Failures:
        failures = {}
        for index, image in enumerate(inputs):
            try:
                values = self._values(image)
                if values.dtype != self.dtype and not self._holds(int(values.min()), int(values.max())):
                    raise BadSampleError("unsupported", f"its values do not fit {self.dtype}; set the field's `dtype`")
                render_mask(values, passes[index], self._fill, out[index])
            except BadSampleError as error:
                failures[index] = BadSampleError(error.reason, error.cause)  # A traceback would keep the pixels.
        return failures

    def _values(self, image: EncodedImage) -> NDArray[Any]:
        if image.format == RAW:
            return np.asarray(image.data)
        with self._budget.claim(mask_memory(image)):
            return decode_mask(image)

    def _holds(self, least: int, greatest: int) -> bool:
        return np.iinfo(self.dtype).min <= least and greatest <= np.iinfo(self.dtype).max


def _with_lazy(
    inputs: EncodedImages,
    passes: NDArray[np.int64],
    out: Outputs,
    kernel: Kernel,
    render: Callable[[EncodedImages, NDArray[np.int64], Outputs], Failures],
) -> Failures:
    """Have lazy pixels render themselves, and give the arrays that a mix may have among them to `render`."""
    if not (kinds := [kind for kind in set(map(type, inputs.data)) if issubclass(kind, LazyPixels)]):
        return render(inputs, passes, out)
    failures: Failures = {}
    rest = set(range(len(inputs)))
    for kind in kinds:
        rest -= {*(rows := [row for row, value in enumerate(inputs.data) if type(value) is kind])}
        found = kind.render(take(inputs.data, rows), passes[rows], take(out, rows), kernel)
        failures |= {rows[index]: error for index, error in found.items()}
    if rows := sorted(rest):
        found = render(inputs.take(rows), passes[rows], take(out, rows))
        failures |= {rows[index]: error for index, error in found.items()}
    return failures


def _raw(arrays: list[NDArray[Any]], axis: int) -> Opened:
    """Open arrays of pixels, whose height is their size on `axis`."""
    sizes = np.array([*map(itemgetter(axis, axis + 1), map(attrgetter("shape"), arrays))], np.int64).reshape(-1, 2)
    empty = np.flatnonzero(np.fromiter(map(attrgetter("size"), arrays), np.int64, len(arrays)) == 0).tolist()
    failures = {index: BadSampleError("empty", "it has no pixels") for index in empty}
    return EncodedImages.of_pixels(arrays, sizes).without(failures), failures
