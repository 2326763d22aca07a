"""Pictures that a reader leaves undecoded, and that decode themselves once it is known which pixels are kept."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from feedline_server.kernels.interface import Failures, Kernel, Pixels


class LazyPixels(ABC):
    """Stands in a column for the RGB array of an image or a clip, until the stage that decodes pictures."""

    dtype = np.dtype(np.uint8)
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that it holds now."""

    @classmethod
    @abstractmethod
    def render(
        cls, values: Sequence[Self], passes: NDArray[np.int64], out: Sequence[Pixels], kernel: Kernel
    ) -> Failures:
        """Gives what `Kernel.render` would give for the arrays. All frames of a clip get its passes."""
