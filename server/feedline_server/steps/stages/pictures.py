"""Decodes one field of pictures. A picture is an image, a clip of frames, or a mask."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.samples import Column, Field
from feedline_server.kernels.header import header_or_error, read_header
from feedline_server.kernels.interface import RAW, EncodedImage, Kernel
from feedline_server.kernels.masks import decode_mask, mask_memory, render_mask
from feedline_server.kernels.pillow_guard import opened
from feedline_server.steps.field_options import FieldOptions

Opened: TypeAlias = EncodedImage | BadSampleError
_Failures: TypeAlias = dict[int, BadSampleError]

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
    def open(self, values: Sequence[Any], seek_indexes: Sequence[bytes | None] | None) -> Sequence[Opened]:
        """Read the size of each value, without decoding it."""

    @abstractmethod
    def render(self, inputs: Sequence[EncodedImage], passes: NDArray[np.int64], out: Sequence[Column]) -> _Failures:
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
        return MaskDecoder(name, field, kernel, options.fill, options.dtype)
    return ClipDecoder(name, field, kernel) if len(field.shape) == 4 else ImageDecoder(name, field, kernel, scaled)


class ImageDecoder(PictureDecoder):
    def __init__(self, name: str, source: Field, kernel: Kernel, scaled: bool = False) -> None:
        super().__init__(name, source.shape[:2])
        self._kernel, self._encoded, self.scaled = kernel, source.is_text, scaled
        fits = source.dtype == np.uint8 and len(source.shape) > 1 and source.shape[2:] in ((), (1,), (3,))
        if not source.is_text and not fits:
            raise PipelineError(
                f'"{name}" is {source.spec(name)}. An image is encoded bytes, a file name, or uint8 pixels of '
                "height × width, with 1 or 3 channels last"
            )

    def open(self, values: Sequence[Any], seek_indexes: Sequence[bytes | None] | None) -> Sequence[Opened]:
        if self._encoded:
            return self._kernel.read_headers(values, seek_indexes)
        return [_raw(v if v.shape[2:] == (3,) else np.atleast_3d(v).repeat(3, axis=2), v.shape) for v in values]

    def render(self, inputs: Sequence[EncodedImage], passes: NDArray[np.int64], out: Sequence[Column]) -> _Failures:
        return self._kernel.render(inputs, passes.astype(np.int32), out, scaled=self.scaled)

    def empty(self, shape: tuple[int, ...]) -> Column:
        return self._kernel.empty(shape)


class ClipDecoder(PictureDecoder):
    """Gives all frames of a clip the same passes."""

    def __init__(self, name: str, source: Field, kernel: Kernel) -> None:
        super().__init__(name, source.shape[1:3])
        if (frames := source.shape[0]) is None:
            raise PipelineError(f'"{name}" is {source.spec(name)}. Clips must all have the same number of frames')
        self._frames, self._frame = frames, ImageDecoder(name, Field(source.dtype, source.shape[1:]), kernel)

    def open(self, values: Sequence[Any], seek_indexes: Sequence[bytes | None] | None) -> Sequence[Opened]:
        return [_raw(value, value.shape[1:]) for value in values]

    def render(self, inputs: Sequence[EncodedImage], passes: NDArray[np.int64], out: Sequence[Column]) -> _Failures:
        failures = {}
        for index, clip in enumerate(inputs):
            frames = [frame for frame in self._frame.open(list(clip.data), None) if isinstance(frame, EncodedImage)]
            for error in self._frame.render(frames, passes[[index] * self._frames], list(out[index])).values():
                failures[index] = error
        return failures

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
        self.dtype = np.dtype(dtype or ("uint8" if source.is_text or source.dtype.kind == "b" else source.dtype))
        if not self._holds(fill, fill):
            if self._is_dtype_given:
                raise PipelineError(f'fields: the fill {fill} of "{name}" does not fit its dtype {self.dtype}')
            self.dtype = np.promote_types(self.dtype, np.int32)

    def learn_dtype(self, image: EncodedImage) -> None:
        """Widen the dtype if this mask needs it, unless the pipeline has set one."""
        if not self._is_dtype_given and self._values(image).dtype.itemsize > self.dtype.itemsize:
            self.dtype = np.dtype(np.int32)

    def open(self, values: Sequence[Any], seek_indexes: Sequence[bytes | None] | None) -> Sequence[Opened]:
        return [header_or_error(v, None) if isinstance(v, bytes) else _raw(v, v.shape) for v in values]

    def render(self, inputs: Sequence[EncodedImage], passes: NDArray[np.int64], out: Sequence[Column]) -> _Failures:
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


def _raw(pixels: NDArray[Any], size: Sequence[int]) -> Opened:
    return EncodedImage(pixels, size[0], size[1], RAW) if pixels.size else BadSampleError("empty", "it has no pixels")
