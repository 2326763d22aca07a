"""RandAugment and TrivialAugment, which pick among the same fourteen operations at strengths of their own."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pydantic
from numpy.typing import ArrayLike, NDArray

from feedline_server.core.definition import Count, definition
from feedline_server.kernels.operations import OPERATION_WIDTH, Kind, Operations, only_where, operation
from feedline_server.steps.stages.geometry import Draw, Pairs
from feedline_server.steps.warping import WarpStep, centres_of

# A draw picks a place in this list, so its order must never change.
_CHOICES = np.array(
    [
        Kind.NOTHING,
        *[Kind.WARP] * 5,
        *(Kind.BRIGHTNESS, Kind.SATURATION, Kind.CONTRAST, Kind.SHARPNESS),
        *(Kind.POSTERIZE, Kind.SOLARIZE, Kind.AUTOCONTRAST, Kind.EQUALIZE),
    ]
)
_WARPS = np.arange(1, 6)  # These choices shear along x and y, shift along x and y, and rotate.
_HAIR = 1e-6  # This keeps a product that is a whole number from being rounded to the next.

_Bins = Annotated[Count, pydantic.Field(ge=2, le=1_000_000)]


@dataclass(frozen=True)
class _Policy:
    """The limits that the operations reach at full strength."""

    slant: float
    pixels: NDArray[np.floating] | float
    """The longest shift: (x, y) for each image, or one number."""
    degrees: float
    factor: float
    """How far brightness, saturation, contrast and sharpness go to either side of 1."""
    lost_bits: int

    def pick(self, step: WarpStep, sizes: Pairs, strengths: ArrayLike, draws: NDArray[np.float64]) -> Operations:
        """Pick one operation for each image, from a strength between 0 and 1 and from two draws."""
        choices, strength = (draws[:, 0] * len(_CHOICES)).astype(np.int64), np.asarray(strengths)
        kinds, signed = _CHOICES[choices], np.where(draws[:, 1] < 0.5, -strength, strength)
        amounts = np.select(
            [kinds == Kind.POSTERIZE, kinds == Kind.SOLARIZE],
            [np.rint(8 - self.lost_bits * strength), np.ceil(255 * (1 - strength) - _HAIR)],
            1 + self.factor * signed,
        )
        warps = self._warps(step, sizes, signed[:, None] * (choices[:, None] == _WARPS))
        return np.where((kinds == Kind.WARP)[:, None, None], warps, operation(len(sizes), kinds, amounts))

    def _warps(self, step: WarpStep, sizes: Pairs, strengths: NDArray[np.float64]) -> Operations:
        """Make each image's warp from five strengths, of which at most one is not 0. Shears fix the top left corner."""
        slants, shifts, turns = strengths[:, :2] * self.slant, strengths[:, 2:4] * self.pixels, strengths[:, 4]
        centre = centres_of(sizes) * (turns != 0)[:, None]
        target = centre + np.trunc(shifts + np.sign(shifts) * _HAIR)
        clockwise = -self.degrees * turns
        return step.warp(sizes, centre, target, clockwise=clockwise, slant_x=slants[:, 0], slant_y=slants[:, 1])


@definition
class RandAugment(WarpStep, name="rand_augment"):
    """Apply several random operations of one strength, as torchvision's `RandAugment` does.

    Masks and boxes follow the shears, shifts and rotations.

    Attributes:
        num_ops: How many operations each image gets.
        magnitude: The strength, from 0 to one less than `num_magnitude_bins`.
        num_magnitude_bins: How many strengths there are.
    """

    num_ops: Annotated[Count, pydantic.Field(le=100)] = 2
    magnitude: Count = 9
    num_magnitude_bins: _Bins = 31

    def __post_init__(self) -> None:
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(f"magnitude must be below num_magnitude_bins, which is {self.num_magnitude_bins}")

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        draws, each = draw(1 + 2 * self.num_ops), sizes.repeat(self.num_ops, axis=0)
        policy = _Policy(slant=0.3, pixels=each[:, ::-1] * (150 / 331), degrees=30, factor=0.9, lost_bits=4)
        picked = policy.pick(self, each, self.magnitude / (self.num_magnitude_bins - 1), draws[:, 1:].reshape(-1, 2))
        return only_where(draws[:, 0] < self.p, picked.reshape(len(sizes), self.num_ops, OPERATION_WIDTH))


@definition
class TrivialAugmentWide(WarpStep, name="trivial_augment_wide", aliases=["trivial_augment"]):
    """Apply one random operation at a random strength, as torchvision's `TrivialAugmentWide` does.

    Masks and boxes follow the shears, shifts and rotations.

    Attributes:
        num_magnitude_bins: How many strengths there are.
    """

    num_magnitude_bins: _Bins = 31

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        draws = draw(4)
        policy = _Policy(slant=0.99, pixels=32, degrees=135, factor=0.99, lost_bits=6)
        strengths = np.floor(draws[:, 3] * self.num_magnitude_bins) / (self.num_magnitude_bins - 1)
        return only_where(draws[:, 0] < self.p, policy.pick(self, sizes, strengths, draws[:, 1:3]))
