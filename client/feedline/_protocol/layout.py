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
    group_size: int = 0
    """If the order has groups of like samples, their size. The epoch's last group also takes those that are left over.

    No step reaches beyond its group, so each group ends as an epoch does.
    """

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise InvalidRequestError(f"batch_size must be at least 1, not {self.batch_size}")
        if not 0 <= self.rank < self.world_size:
            raise InvalidRequestError(f"there is no rank {self.rank} in a world_size of {self.world_size}")
        if self.remainder not in get_args(Remainder):
            raise InvalidRequestError(f'remainder must be "keep", "pad" or "drop", not {self.remainder!r}')
        if self.last_group and not self._suits_groups(self.batch_size):
            raise InvalidRequestError(self._sizes_for_groups())
        if self.steps_from(0) == 0:
            raise InvalidRequestError(
                f'with remainder="drop" an epoch has no steps: one step takes {self.step_size} samples, and there are '
                f'{self.num_samples}; lower batch_size, or use remainder="keep" or "pad"'
            )

    @classmethod
    def from_wire(
        cls, num_samples: int, batch_size: int, rank: int, world_size: int, remainder: int, group_size: int = 0
    ) -> "Layout":
        """The layout that a request asks for. `remainder` is a value of the protocol's enum."""
        if remainder == pb.ReadBatchesRequest.REMAINDER_EXACT:
            return cls(num_samples, batch_size, rank, world_size, group_size=group_size)
        for name, value in _ON_THE_WIRE.items():
            if value == remainder:
                return cls(num_samples, batch_size, rank, world_size, name, fills_gaps=True, group_size=group_size)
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

    @property
    def last_group(self) -> int:
        """The position at which the epoch's last group starts. Without groups, the whole epoch is one."""
        return self.group_size and max(self.num_samples // self.group_size - 1, 0) * self.group_size

    def steps_from(self, position: int) -> int:
        """The number of steps that the epoch has left."""
        steps = self._steps_in((stop := self._stop(position)) - position)
        if stop < self.num_samples:
            steps += (self.last_group - stop) // self.group_size * self._steps_in(self.group_size)
            steps += self._steps_in(self.num_samples - self.last_group)
        return steps

    def regular_steps_from(self, position: int) -> int:
        """The number of steps up to and including the first short one. They start `step_size` positions apart."""
        return self._steps_in(self._stop(position) - position) - self._spreads_from(position)

    def step_number(self, position: int) -> int:
        """The step's number within its epoch."""
        if self._can_spread or self.last_group:  # A step may start less than `step_size` after the one before it.
            return self.steps_from(0) - self.steps_from(position)
        return position // self.step_size

    def step_samples(self, position: int) -> int:
        """The number of samples that all ranks together take in the step.

        If the last step would leave a rank without a sample, the step before it takes only half a batch on each rank.
        It does the same before a group's last step that would be less than half full.
        """
        left = self._stop(position) - position
        if self._steps_in(left) == 2 and self._spreads_from(position):
            return -(-self.batch_size // 2) * self.world_size
        return min(left, self.step_size)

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
        groups = self.last_group and self.last_group // self.group_size
        in_each, in_last = (
            len(range(self.rank, size, self.world_size))
            for size in (self.group_size, self.num_samples - self.last_group)
        )
        return groups * in_each + in_last

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        """The cursor after some steps. It stands at the start of the next epoch if this one has no step left."""
        plain = cursor.position + steps * self.step_size
        if not self.group_size and plain + self.step_size <= self.num_samples:  # Every batch pays for this call.
            return Cursor(cursor.epoch, plain)
        if steps >= self.steps_from(cursor.position):
            return Cursor(cursor.epoch + 1, 0)
        position = cursor.position
        if steps >= (in_group := self._steps_in((stop := self._stop(position)) - position)):
            in_each = self._steps_in(self.group_size)
            groups = min((steps - in_group) // in_each, (self.last_group - stop) // self.group_size)
            position, steps = stop + groups * self.group_size, steps - in_group - groups * in_each
        if not steps:
            return Cursor(cursor.epoch, position)
        last = position + (steps - 1) * self.step_size
        return Cursor(cursor.epoch, last + self.step_samples(last))

    def needs_filler(self, position: int) -> bool:
        """Whether the rest of the epoch has a step that leaves some rank without a sample."""
        stop = self._stop(position)
        starts = (position, stop, self.last_group) if stop < self.num_samples else (position,)
        is_short = any(self._ends_short(start, self.world_size) and not self._spreads_from(start) for start in starts)
        return self.remainder != "drop" and is_short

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

    def _stop(self, position: int) -> int:
        """Where full steps from here must stop: at the epoch's end, or at a group's end that one would reach beyond."""
        if position >= self.last_group or self.group_size % self.step_size == position % self.step_size == 0:
            return self.num_samples
        return (position // self.group_size + 1) * self.group_size

    def _steps_in(self, samples: int) -> int:
        full, rest = divmod(max(samples, 0), self.step_size)
        return full + (rest > 0 and self.remainder != "drop")

    def _ends_short(self, position: int, samples: int) -> bool:
        """Whether full steps from here would stop with one that has fewer than so many samples."""
        return 0 < max(self._stop(position) - position, 0) % self.step_size < samples

    def _spreads_from(self, position: int) -> bool:
        stop = self._stop(position)
        if stop < self.num_samples:  # Tiny batches would otherwise come all through the epoch.
            can_spread, fewest = self.is_exact and self.batch_size > 1, max(self.world_size, self.step_size // 2)
        else:
            can_spread, fewest = self._can_spread, self.world_size
        return can_spread and self._ends_short(position, fewest) and self._steps_in(stop - position) > 1

    def _suits_groups(self, batch_size: int) -> bool:
        step = batch_size * self.world_size
        return self.group_size % step == 0 if self.remainder == "drop" else step <= self.group_size

    def _sizes_for_groups(self) -> str:
        """Say why the batch size does not suit the groups, and which sizes do."""
        group, step, most = self.group_size, self.step_size, self.group_size // self.world_size
        full = ", ".join(str(size) for size in range(1, most + 1) if group % (size * self.world_size) == 0)
        suited = max(round(group / step), 1) * step
        if step > group:
            cause = f"a step of {step:,} samples does not fit in one"
        else:
            cause = f'remainder="drop" would lose {group % step:,} samples of each'
        if self.remainder != "drop" and most:
            ways = f"Use a batch_size of up to {most}" + f" (these give full batches: {full})" * bool(full) + ", or set"
        elif full:
            ways = f"Use one of the batch sizes {full}, or set"
        else:
            ways = f'Use remainder="keep" with a batch_size of up to {most}, or set' if most else "Set"
        return (
            f"batch_size={self.batch_size} with world_size={self.world_size} does not suit the pipeline's groups of "
            f"{group:,} like samples: {cause}. {ways} `group_size: {suited}` in the pipeline"
        )
