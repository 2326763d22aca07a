"""How an epoch's positions are dealt to steps and ranks. Pure arithmetic, shared by client and server."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from feedline._protocol.errors import InvalidRequestError

Remainder = Literal["keep", "pad", "drop"]
REMAINDERS: tuple[Remainder, ...] = get_args(Remainder)  # In the order of the protocol's enum.


class Cursor(NamedTuple):
    """Where a step starts: `position` samples of `epoch` have been dealt to all ranks together."""

    epoch: int
    position: int


@dataclass(frozen=True)
class Layout:
    num_samples: int
    batch_size: int
    rank: int = 0
    world_size: int = 1
    remainder: Remainder = "keep"

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise InvalidRequestError(f"batch_size must be at least 1, not {self.batch_size}")
        if not 0 <= self.rank < self.world_size:
            raise InvalidRequestError(f"there is no rank {self.rank} in a world_size of {self.world_size}")
        if self.remainder not in REMAINDERS:
            raise InvalidRequestError(f'remainder must be "keep", "pad" or "drop", not {self.remainder!r}')
        if self.steps_from(0) == 0:
            raise InvalidRequestError(
                f'with remainder="drop" an epoch has no steps: one step takes {self.step_size} samples, and there are '
                f'{self.num_samples}; lower batch_size, or use remainder="keep" or "pad"'
            )

    @property
    def step_size(self) -> int:
        return self.batch_size * self.world_size

    def steps_from(self, position: int) -> int:
        """How many steps the epoch has left."""
        whole, rest = divmod(max(self.num_samples - position, 0), self.step_size)
        return whole + (rest > 0 and self.remainder != "drop")

    def share(self, position: int) -> range:
        """This rank's positions in the step that starts at `position`."""
        each, extra = divmod(min(self.num_samples - position, self.step_size), self.world_size)
        start = position + self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def rows(self, position: int) -> int:
        """The length of this rank's batch in that step: its share, then fillers."""
        return self.batch_size if self.remainder == "pad" else max(len(self.share(position)), 1)

    def epoch_share(self) -> int:
        """How many samples this rank gets in a whole epoch."""
        before_last = self.steps_from(0) - 1
        return before_last * self.batch_size + len(self.share(before_last * self.step_size))

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        """Move on within the epoch, or to the start of the next one if that leaves no step."""
        position = cursor.position + steps * self.step_size
        return Cursor(cursor.epoch, position) if self.steps_from(position) else Cursor(cursor.epoch + 1, 0)
