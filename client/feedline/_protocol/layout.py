"""How the positions of an epoch are dealt to steps and ranks. The client and the server share this arithmetic."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from feedline._protocol.errors import InvalidRequestError
from feedline.v1 import feedline_pb2 as pb

Remainder = Literal["keep", "pad", "drop"]
_ON_THE_WIRE: dict[Remainder, pb.ReadBatchesRequest.Remainder] = {
    "keep": pb.ReadBatchesRequest.REMAINDER_KEEP,
    "pad": pb.ReadBatchesRequest.REMAINDER_PAD,
    "drop": pb.ReadBatchesRequest.REMAINDER_DROP,
}


class Cursor(NamedTuple):
    """The start of a step: all ranks together have been dealt `position` samples of `epoch`."""

    epoch: int
    position: int


@dataclass(frozen=True)
class Layout:
    """One rank's part in the steps of an epoch. Methods name a step by the position at which it starts."""

    num_samples: int
    batch_size: int
    rank: int = 0
    world_size: int = 1
    remainder: Remainder = "keep"
    fills_gaps: bool = False
    """Whether "keep" gives a filler for each bad sample and idle rank, as the protocol's REMAINDER_KEEP asks."""

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise InvalidRequestError(f"batch_size must be at least 1, not {self.batch_size}")
        if not 0 <= self.rank < self.world_size:
            raise InvalidRequestError(f"there is no rank {self.rank} in a world_size of {self.world_size}")
        if self.remainder not in get_args(Remainder):
            raise InvalidRequestError(f'remainder must be "keep", "pad" or "drop", not {self.remainder!r}')
        if self.steps_from(0) == 0:
            raise InvalidRequestError(
                f'with remainder="drop" an epoch has no steps: one step takes {self.step_size} samples, and there are '
                f'{self.num_samples}; lower batch_size, or use remainder="keep" or "pad"'
            )

    @classmethod
    def from_wire(cls, num_samples: int, batch_size: int, rank: int, world_size: int, remainder: int) -> "Layout":
        """The layout that a request asks for. `remainder` is a value of the protocol's enum."""
        if remainder == pb.ReadBatchesRequest.REMAINDER_EXACT:
            return cls(num_samples, batch_size, rank, world_size)
        for name, value in _ON_THE_WIRE.items():
            if value == remainder:
                return cls(num_samples, batch_size, rank, world_size, name, fills_gaps=True)
        raise InvalidRequestError(f"unknown remainder {remainder}")

    @property
    def wire_remainder(self) -> pb.ReadBatchesRequest.Remainder:
        return pb.ReadBatchesRequest.REMAINDER_EXACT if self.is_exact else _ON_THE_WIRE[self.remainder]

    @property
    def is_exact(self) -> bool:
        """Whether batches hold only real samples, wherever a rank has any."""
        return self.remainder == "keep" and not self.fills_gaps

    @property
    def step_size(self) -> int:
        """The number of samples that all ranks together take in a full step."""
        return self.batch_size * self.world_size

    def steps_from(self, position: int) -> int:
        """The number of steps that the epoch has left."""
        full, rest = divmod(max(self.num_samples - position, 0), self.step_size)
        return full + (rest > 0 and self.remainder != "drop")

    def regular_steps_from(self, position: int) -> int:
        """The number of steps up to and including the first short one. They start `step_size` positions apart."""
        return self.steps_from(position) - self._spreads_from(position)

    def step_number(self, position: int) -> int:
        """The step's number within its epoch."""
        if self._can_spread:  # The last step may start less than `step_size` after the one before it.
            return self.steps_from(0) - self.steps_from(position)
        return position // self.step_size

    def step_samples(self, position: int) -> int:
        """The number of samples that all ranks together take in the step.

        If the last step would leave a rank without a sample, the step before it takes only half a batch on each rank.
        """
        if self._spreads_from(position) and self.steps_from(position) == 2:
            return -(-self.batch_size // 2) * self.world_size
        return min(self.num_samples - position, self.step_size)

    def share(self, position: int) -> range:
        """This rank's positions in the step. If the ranks cannot take equally many, the first ones take one more."""
        each, extra = divmod(self.step_samples(position), self.world_size)
        start = position + self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def rows(self, position: int, steps: int = 1) -> int:
        """The rows of this rank's batches in some regular steps, fillers included, if no sample is bad."""
        last_share = self.share(position + (steps - 1) * self.step_size)
        last_rows = self.batch_size if self.remainder == "pad" else max(len(last_share), 1)
        return (steps - 1) * self.batch_size + last_rows

    def epoch_share(self) -> int:
        """The number of samples that this rank gets in a whole epoch."""
        if self.remainder == "drop":
            return self.steps_from(0) * self.batch_size
        return len(range(self.rank, self.num_samples, self.world_size))

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        """The cursor after some steps. It stands at the start of the next epoch if this one has no step left."""
        if steps >= self.steps_from(cursor.position):
            return Cursor(cursor.epoch + 1, 0)
        if not steps:
            return cursor
        last = cursor.position + (steps - 1) * self.step_size
        return Cursor(cursor.epoch, last + self.step_samples(last))

    def needs_filler(self, position: int) -> bool:
        """Whether the rest of the epoch has a step that leaves some rank without a sample."""
        return self.remainder != "drop" and self._ends_short_of_ranks(position) and not self._spreads_from(position)

    def refuse_filler(self, position: int) -> None:
        """Raise if the rest of the epoch would give a filler to a caller who has not asked for any."""
        if self.is_exact and self.needs_filler(position):
            left = self.num_samples - position
            samples = f"the {left} samples left in this epoch" if position else f"{left} samples"
            raise InvalidRequestError(
                f"{self.world_size} ranks with batch_size={self.batch_size} cannot share {samples} so that each has "
                "one in every step. A filler would take the empty place, and your metrics would count it. Pass "
                'remainder="pad", and count only the rows where batch.valid is true'
            )

    @property
    def _can_spread(self) -> bool:
        return self.is_exact and self.batch_size > 1 and self.world_size > 1

    def _ends_short_of_ranks(self, position: int) -> bool:
        """Whether full steps from here would leave a last one with fewer samples than there are ranks."""
        return 0 < max(self.num_samples - position, 0) % self.step_size < self.world_size

    def _spreads_from(self, position: int) -> bool:
        return self._can_spread and self._ends_short_of_ranks(position) and self.steps_from(position) > 1
