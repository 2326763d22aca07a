"""Keeps count of a stream's bad samples, warns about each once, and stops the stream when there are too many."""

import warnings

from feedline._protocol.batch import BadSample
from feedline._protocol.errors import BAD_SAMPLES_ALWAYS_ALLOWED, BadDataError, BadSampleWarning
from feedline._protocol.schema import PipelineInfo
from feedline._protocol.wire import Payload

ALWAYS_ALLOWED = BAD_SAMPLES_ALWAYS_ALLOWED  # SHIM
MAX_IN_A_ROW = 1000


class BadSampleWatch:
    """`warned` belongs to the client, so that a new stream for each epoch does not repeat the warnings."""

    def __init__(self, info: PipelineInfo, epoch_share: int, warned: set[tuple[str, str]]) -> None:
        self._info = info
        self.epoch_share = epoch_share
        self._warned = warned
        self._epoch = self._in_epoch = self._in_a_row = 0

    def admit(self, epoch: int, samples: int, payload: Payload) -> None:
        """Take note of a batch whose first `samples` rows were dealt from the order. If this raises, nothing counts."""
        errors = payload.errors
        in_epoch = len(errors) + (self._in_epoch if epoch == self._epoch else 0)
        in_a_row, next_row = self._in_a_row, 0
        for error in errors:
            in_a_row, next_row = (in_a_row if error.row == next_row else 0) + 1, error.row + 1
            if in_a_row >= MAX_IN_A_ROW:
                raise self._too_many(f"{MAX_IN_A_ROW:,} samples in a row are bad", error)
        fraction = self._info.max_bad_fraction
        if errors and in_epoch > ALWAYS_ALLOWED and in_epoch / self.epoch_share > fraction:
            raise self._too_many(
                f"{in_epoch} of this stream's {self.epoch_share} samples in epoch {epoch} are bad, "
                f"more than max_bad_fraction ({fraction:g}) allows",
                errors[-1],
            )
        for error in errors:
            if (self._info.name, error.key) not in self._warned:
                self._warned.add((self._info.name, error.key))
                outcome = "leaving out" if payload.valid.all() else "a filler stands in for"
                message = f"{self._info.name}: {outcome} the bad sample {error.key!r}: {error.cause}"
                warnings.warn(message, BadSampleWarning, stacklevel=5)
        self._epoch, self._in_epoch = epoch, in_epoch
        self._in_a_row = in_a_row if next_row == samples else 0

    def _too_many(self, what: str, last: BadSample) -> BadDataError:
        return BadDataError(
            f"{self._info.name}: {what}. The last is {last.key!r}: {last.cause}. `feedline check` lists them all"
        )
