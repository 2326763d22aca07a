"""The fused stage: decoding and the geometric steps after it, as one call of the image kernel for each slice."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from feedline import BadDataError
from feedline_server.errors import BadSampleError
from feedline_server.kernels import KEPT, MAX_PIXELS, RESIZED, EncodedImage, Kernel, read_header
from feedline_server.keyed import Keys
from feedline_server.samples import Field, Ids, Schema, Slice
from feedline_server.steps.base import Stage
from feedline_server.steps.geometry import GeometricStep, Geometry

_MAX_RESIZED_SIDE = 1 << 24


class Render(Stage):
    """All images come out at one size. Where the steps do not see to that, `settle_size` finds it in the data."""

    def __init__(
        self,
        schema: Schema,
        name: str,
        steps: Sequence[tuple[GeometricStep, str]],
        kernel: Kernel,
        keys_of: Callable[[Ids], list[str]],
    ) -> None:
        """Each of `steps` comes with the purpose that keys its draws."""
        self._name = name
        self._steps = steps
        self._kernel = kernel
        self._keys_of = keys_of
        self._input = schema
        self._size: tuple[int, int] | None = None
        self._witness = ""  # The sample that the size was taken from.
        if any(step.evens_sizes() for step, _ in steps):
            any_size, any_key = np.ones((1, 2), np.int64), Keys(0, 0, np.zeros(1, np.int64))
            self._size = _final_sizes(self._plan(any_size, any_key))[0]
        self._declare()

    def settle_size(self, slices: Iterable[Slice]) -> None:
        """Take the size from some samples' headers, so that it can be declared and most misfits show at start-up."""
        if self._size is None:
            for samples in slices:
                rows, _, passes = self._prepare(samples)
                if rows and self._size is None:
                    self._size, self._witness = _final_sizes(passes)[0], self._keys_of(samples.ids[rows])[0]
                self._check_sizes(samples, rows, passes)
            self._declare()

    def __call__(self, samples: Slice) -> None:
        rows, images, passes = self._prepare(samples)
        out = samples.allocate(self._name, (*self._check_sizes(samples, rows, passes), 3), np.uint8)
        if rows:
            failures = self._kernel.render(images, passes.astype(np.int32), [out[row] for row in rows])
            samples.bad.update({rows[index]: error for index, error in failures.items()})

    def _declare(self) -> None:
        self.schema = self._input | {self._name: Field(np.dtype(np.uint8), (*(self._size or (None, None)), 3), "image")}

    def _prepare(self, samples: Slice) -> tuple[list[int], list[EncodedImage], NDArray[np.int64]]:
        """The rows that are good so far, their images and their passes."""
        images = {}
        for row, data in enumerate(samples.fields[self._name]):
            if row not in samples.bad:
                try:
                    images[row] = read_header(data)
                except BadSampleError as error:
                    samples.bad[row] = error
        rows = np.array(list(images), np.int64)
        sizes = np.array([(image.height, image.width) for image in images.values()], np.int64).reshape(-1, 2)
        passes = self._plan(sizes, samples.keys[rows])

        too_large = (passes[:, :, RESIZED] > _MAX_RESIZED_SIDE).any(axis=(1, 2))
        too_large |= (passes[:, :, KEPT][:, :, 2:].prod(axis=2) > MAX_PIXELS).any(axis=1)
        for row in rows[too_large].tolist():
            image = images.pop(row)
            cause = f"the steps would enlarge its {image.height} × {image.width} pixels beyond the limit"
            samples.bad[row] = BadSampleError("too_large", cause)
        return list(images), list(images.values()), passes[~too_large]

    def _plan(self, sizes: NDArray[np.int64], keys: Keys) -> NDArray[np.int64]:
        geometry = Geometry(sizes)
        for step, purpose in self._steps:
            step.apply(geometry, partial(keys.uniform, purpose))
        return geometry.passes()

    def _check_sizes(self, samples: Slice, rows: list[int], passes: NDArray[np.int64]) -> tuple[int, int]:
        sizes = _final_sizes(passes)
        size = self._size or (sizes[0] if sizes else (0, 0))
        for row, other in zip(rows, sizes, strict=True):
            if other != size:
                first, second = self._keys_of(samples.ids[[rows[0], row]])
                raise BadDataError(
                    f"the images differ in size, so they cannot form a batch: {self._witness or first!r} comes to "
                    f"{size[0]} × {size[1]} and {second!r} to {other[0]} × {other[1]}. Add a step that evens them, "
                    "such as `resize: {size: 224}`, `center_crop: {size: 224}` or `random_resized_crop: {size: 224}`"
                )
        return size


def _final_sizes(passes: NDArray[np.int64]) -> list[tuple[int, int]]:
    return [(height, width) for _, _, height, width in passes[:, -1, KEPT].tolist()]
