"""One image or mask field, as the fused stage handles it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.errors import BadSampleError, PipelineError
from feedline_server.kernels import RAW, EncodedImage, Kernel, read_header
from feedline_server.kernels.masks import decode_mask, render_mask
from feedline_server.samples import Column, Field
from feedline_server.steps.field_options import FieldOptions


class Picture(ABC):
    """All its values come out at one `size`. `witness` is the sample that gave it, if the steps did not."""

    dtype: np.dtype[Any]

    def __init__(self, name: str, stored_size: Sequence[int | None]) -> None:
        self.name = name
        self.stored_size = stored_size if stored_size and None not in stored_size else None
        """If it is pixels of one size."""
        self.size: tuple[int, int] | None = None
        self.witness = ""

    @abstractmethod
    def open(self, value: Any) -> EncodedImage:
        """One sample's value, with its size known."""

    @abstractmethod
    def render(
        self, inputs: Sequence[EncodedImage], passes: NDArray[np.int64], out: Sequence[Column]
    ) -> dict[int, BadSampleError]: ...

    @abstractmethod
    def shape(self, size: tuple[int | None, int | None]) -> tuple[Any, ...]: ...

    def field(self) -> Field:
        return Field(self.dtype, self.shape(self.size or (None, None)), "mask" if isinstance(self, Mask) else "image")


def picture_of(name: str, field: Field, options: FieldOptions, kernel: Kernel) -> Picture:
    if field.kind == "mask":
        return Mask(name, field, options.fill, options.dtype)
    return (Clip if len(field.shape) == 4 else Image)(name, field, kernel)


class Image(Picture):
    dtype = np.dtype(np.uint8)

    def __init__(self, name: str, source: Field, kernel: Kernel) -> None:
        super().__init__(name, source.shape[:2])
        self._kernel = kernel
        fits = source.dtype == np.uint8 and len(source.shape) > 1 and source.shape[2:] in ((), (1,), (3,))
        if not source.is_text and not fits:
            raise PipelineError(
                f'"{name}" is {source.spec(name)}. An image is encoded bytes, a file name, or uint8 pixels of '
                "height × width, with 1 or 3 channels last"
            )

    def open(self, value: Any) -> EncodedImage:
        if isinstance(value, bytes):
            return read_header(value)
        height, width = _size(value)
        return EncodedImage(np.broadcast_to(np.atleast_3d(value), (height, width, 3)).tobytes(), height, width, RAW)

    def render(
        self, inputs: Sequence[EncodedImage], passes: NDArray[np.int64], out: Sequence[Column]
    ) -> dict[int, BadSampleError]:
        return self._kernel.render(inputs, passes.astype(np.int32), out)

    def shape(self, size: tuple[int | None, int | None]) -> tuple[Any, ...]:
        return (*size, 3)


class Clip(Picture):
    """Frames that all get the same passes."""

    dtype = np.dtype(np.uint8)

    def __init__(self, name: str, source: Field, kernel: Kernel) -> None:
        super().__init__(name, source.shape[1:3])
        if (frames := source.shape[0]) is None:
            raise PipelineError(f'"{name}" is {source.spec(name)}. Clips must all have the same number of frames')
        self._frames, self._frame = frames, Image(name, Field(source.dtype, source.shape[1:]), kernel)

    def open(self, value: Any) -> EncodedImage:
        return EncodedImage(value, *_size(value[0]), RAW)

    def render(
        self, inputs: Sequence[EncodedImage], passes: NDArray[np.int64], out: Sequence[Column]
    ) -> dict[int, BadSampleError]:
        failures = {}
        for index, clip in enumerate(inputs):
            frames = [self._frame.open(frame) for frame in clip.data]
            for error in self._frame.render(frames, passes[[index] * self._frames], list(out[index])).values():
                failures[index] = error
        return failures

    def shape(self, size: tuple[int | None, int | None]) -> tuple[Any, ...]:
        return (self._frames, *size, 3)


class Mask(Picture):
    def __init__(self, name: str, source: Field, fill: int, dtype: str | None) -> None:
        super().__init__(name, source.shape)
        if not source.is_text and not source.is_mask:
            raise PipelineError(
                f'"{name}" is {source.spec(name)}. A mask is encoded bytes, a file name, or whole numbers of '
                "height × width"
            )
        self._fill, self._stored, self._given = fill, source.dtype, dtype is not None
        self.dtype = np.dtype(dtype or ("uint8" if source.is_text or source.dtype.kind == "b" else source.dtype))
        if not self._holds(fill, fill):
            if self._given:
                raise PipelineError(f'fields: the fill {fill} of "{name}" does not fit its dtype {self.dtype}')
            self.dtype = np.promote_types(self.dtype, np.int32)

    def learn_dtype(self, image: EncodedImage) -> None:
        if not self._given and self._values(image).dtype.itemsize > self.dtype.itemsize:
            self.dtype = np.dtype(np.int32)

    def open(self, value: Any) -> EncodedImage:
        if isinstance(value, bytes):
            return read_header(value)
        return EncodedImage(value.tobytes(), *_size(value), RAW)

    def render(
        self, inputs: Sequence[EncodedImage], passes: NDArray[np.int64], out: Sequence[Column]
    ) -> dict[int, BadSampleError]:
        failures = {}
        for index, image in enumerate(inputs):
            try:
                values = self._values(image)
                if values.dtype != self.dtype and not self._holds(int(values.min()), int(values.max())):
                    raise BadSampleError("unsupported", f"its values do not fit {self.dtype}; set the field's `dtype`")
                render_mask(values, passes[index], self._fill, out[index])
            except BadSampleError as error:
                failures[index] = BadSampleError(error.reason, error.cause)  # Its traceback holds the pixels.
        return failures

    def shape(self, size: tuple[int | None, int | None]) -> tuple[Any, ...]:
        return size

    def _values(self, image: EncodedImage) -> NDArray[Any]:
        if image.format == RAW:
            return np.frombuffer(image.data, self._stored).reshape(image.height, image.width)
        return decode_mask(image)

    def _holds(self, least: int, greatest: int) -> bool:
        return np.iinfo(self.dtype).min <= least and greatest <= np.iinfo(self.dtype).max


def _size(pixels: NDArray[Any]) -> tuple[int, int]:
    if not pixels.size:
        raise BadSampleError("empty", "it has no pixels")
    return pixels.shape[0], pixels.shape[1]
