from collections.abc import Sequence
from dataclasses import KW_ONLY
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, ClassVar, Literal

import numpy as np
import pydantic
from numpy.typing import NDArray

from feedline_server.core.definition import GroupSize, definition
from feedline_server.core.errors import PipelineError
from feedline_server.kernels.interface import Interpolation
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.image_steps import GeometricStep
from feedline_server.steps.options import MAX_SIDE, Size, side
from feedline_server.steps.stages.geometry import Draw, Geometry, Pairs, random_corners

_Side = Annotated[int, pydantic.PlainValidator(side)]
_MOST_RATIO = 4
_FEWEST_GROUPS, _SMALLEST_GROUP, _LARGEST_GROUP = 32, 8, 256


@definition
class AspectBuckets(GeometricStep, name="aspect_buckets"):
    """Serve images of like aspect ratio together, each batch resized and cropped to the shape of its bucket.

    Give either `size` or `sizes`. All ranks get the same shape in a step.

    Attributes:
        size: The side of the square bucket. The others have up to its area, and ratios from 1:4 to 4:1.
        multiple: The number that the sides of those buckets are multiples of.
        sizes: The [height, width] of each bucket.
        crop: Which part to keep of an image that has been resized to cover its bucket.
        group_size: How many consecutive samples share a bucket. No step is larger, and steps are full if their size
            divides it. By default it is 256, or for under 8,192 samples a smaller power of two, down to 8.
    """

    random = True  # A sample's bucket depends on the others in its group, which differ between epochs.
    goes_by_bucket: ClassVar[bool] = True

    size: _Side | None = None
    _: KW_ONLY
    multiple: _Side = 64
    sizes: Annotated[Sequence[Size], pydantic.Field(min_length=1, max_length=1024)] | None = None
    crop: Literal["center", "random"] = "center"
    group_size: GroupSize | None = None
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        if (self.size is None) == (self.sizes is None):
            raise ValueError("aspect_buckets needs either size or sizes")
        if self.size is not None and self.size % self.multiple:
            raise ValueError(f"the size {self.size} is no multiple of {self.multiple}, so give another `multiple`")
        for one, other in pairwise(self.buckets):
            if _ratio(one) == _ratio(other):
                raise ValueError(f"the sizes {list(one)} and {list(other)} have the same aspect ratio")

    @property
    def buckets(self) -> Sequence[tuple[int, int]]:
        """The height and width of each bucket, from the tallest to the widest."""
        if self.size is not None:
            return _buckets_of_area(self.size, self.multiple)
        return sorted(((height, width) for height, width in np.array(self.sizes).tolist()), key=_ratio)

    def nearest(self, sizes: Pairs) -> NDArray[np.intp]:
        """Give the number of the bucket for which each image loses the least to the crop."""
        heights, widths = np.array(self.buckets).T
        ratios, own = widths / heights, sizes[:, 1] / sizes[:, 0]
        numbers: NDArray[np.intp] = (ratios[:-1] * ratios[1:]).searchsorted(own * own)
        return numbers

    def group_size_for(self, samples: int) -> int:
        """Each bucket leaves part of a group over, so few samples need small groups."""
        fitting = min(max(samples // _FEWEST_GROUPS, _SMALLEST_GROUP), _LARGEST_GROUP)
        return self.group_size or 1 << fitting.bit_length() - 1

    def add_to(self, builder: PipelineBuilder) -> None:
        if builder.images.bucketed:
            raise PipelineError("aspect_buckets: a pipeline can have this step only once")
        super().add_to(builder)
        builder.images.bucketed = True

    def apply(self, geometry: Geometry, draw: Draw) -> None:
        # Outside a stream there are no groups, and each image goes to its nearest bucket.
        size = np.array(self.buckets)[self.nearest(geometry.sizes)] if geometry.bucket is None else geometry.bucket
        scale = (np.asarray(size) / geometry.sizes).max(axis=1, keepdims=True)
        geometry.resize(np.rint(geometry.sizes * scale).astype(np.int64), self.interpolation)
        room = geometry.sizes - size
        geometry.crop(random_corners(room, draw(2)) if self.crop == "random" else room // 2, size)

    def evens_sizes(self) -> bool:
        return False


def _ratio(size: tuple[int, int]) -> Fraction:
    return Fraction(size[1], size[0])


@lru_cache(16)
def _buckets_of_area(size: int, multiple: int) -> tuple[tuple[int, int], ...]:
    """Pair each short side with the longest other one that keeps within the square's area."""
    pairs = [(short, size * size // short // multiple * multiple) for short in range(multiple, size + 1, multiple)]
    wide = {long: short for short, long in pairs if long <= min(_MOST_RATIO * short, MAX_SIDE)}
    return tuple(sorted({size for long, short in wide.items() for size in ((short, long), (long, short))}, key=_ratio))
