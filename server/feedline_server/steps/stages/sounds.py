"""The stages that decode and crop sounds. A crop that follows the decoding is a part of it, so that it can seek."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from feedline_server.core.allowance import reserve
from feedline_server.core.columns import set_column, value_at
from feedline_server.core.errors import BadSampleError
from feedline_server.core.samples import Field, Slice
from feedline_server.sources.media.sounds import DecodeSome, Sound, Window, header_of
from feedline_server.sources.media.waveforms import Form, Waveform
from feedline_server.sources.media.workers import Decoders
from feedline_server.user_code.faults import key_at


@dataclass(frozen=True)
class CropSoundStage:
    """Keeps a random window of one field. Stages with one `purpose` keep the same window of sounds of one length."""

    name: str
    field: Field
    length: int
    purpose: str
    clock: tuple[str, str] | None
    """The fields that have the second at which the sound begins, and its rate."""

    def __call__(self, samples: Slice) -> None:
        if self.name in samples.fields:
            rows, windows = np.flatnonzero(samples.good()).tolist(), self.windows(samples)
            self.store(samples, {row: windows[row].cut(value_at(samples, self.name, row)) for row in rows})

    def needs(self, wanted: set[str]) -> set[str]:
        return wanted | {self.name, *self.clock} if self.clock and self.clock[0] in wanted else wanted

    def measure(self, samples: Slice) -> None:
        if self.name in samples.lengths:
            samples.lengths[self.name] = np.minimum(samples.lengths[self.name], self.length)

    def windows(self, samples: Slice) -> Sequence[Window]:
        return [Window(self.length, draw) for draw in samples.keys.uniform(self.purpose, 1)[:, 0].tolist()]

    def store(self, samples: Slice, crops: Mapping[int, tuple[Waveform, int]]) -> None:
        """Takes each good row's values, and where they have begun."""
        _store(samples, self.name, self.field, crops)
        if self.clock and self.clock[0] in samples.fields:
            (time, rate), rows = self.clock, list(crops)
            times = samples.fields[time] = samples.fields[time].copy()
            times[rows] += np.array([start for _, start in crops.values()]) / samples.fields[rate][rows]


@dataclass(frozen=True)
class DecodeSoundStage:
    """Decodes one field in worker processes. Its values are sounds, bytes of that `form`, or waveforms already."""

    name: str
    field: Field
    form: Form | None
    decoders: Decoders
    crop: CropSoundStage | None = None

    def __call__(self, samples: Slice) -> None:
        if self.name not in samples.fields:
            return
        windows: Sequence[Window | None] = self.crop.windows(samples) if self.crop else [None] * len(samples)
        sounds, ready = self._contents(samples)
        made = {row: window.cut(values) if (window := windows[row]) else (values, 0) for row, values in ready.items()}
        while rows := [row for row in sounds if row not in made and row not in samples.bad]:
            items = [(sounds[row], windows[row]) for row in rows]
            with self.decoders.map(DecodeSome(), items, lambda number: key_at(samples, rows[number])) as results:
                reserve(sum(result[0].nbytes for result in results if isinstance(result, tuple)))
                for row, result in zip(rows, results, strict=True):
                    if isinstance(result, BadSampleError):
                        samples.mark_bad(row, result.reason, result.cause)
                    elif result is not None:
                        made[row] = result[0].copy(), result[1]
        if self.crop:
            self.crop.store(samples, made)
        else:
            _store(samples, self.name, self.field, made)

    def needs(self, wanted: set[str]) -> set[str]:
        return self.crop.needs(wanted) if self.crop else wanted

    def measure(self, samples: Slice) -> None:
        if self.name in samples.fields:
            sounds, ready = self._contents(samples)
            lengths = samples.lengths[self.name] = np.zeros(len(samples), np.int64)
            lengths[list(ready)] = [*map(len, ready.values())]
            rows = list(sounds)
            with self.decoders.map(_length_of, [*sounds.values()], lambda n: key_at(samples, rows[n])) as found:
                lengths[rows] = [0 if isinstance(length, BadSampleError) else length for length in found]
        if self.crop:
            self.crop.measure(samples)

    def _contents(self, samples: Slice) -> tuple[dict[int, Sound], dict[int, Waveform]]:
        """Sorts the good rows' values into those that need decoding and those that do not."""
        sounds, ready = {}, {}
        for row in np.flatnonzero(samples.good()).tolist():
            value = samples.fields[self.name][row]
            if self.form is not None:
                sounds[row] = sound_in(self.name, value, self.form)
            elif isinstance(value, Sound):
                sounds[row] = value
            else:
                ready[row] = value
        return sounds, ready


def sound_in(field: str, cell: bytes | None, form: Form) -> Sound:
    return Sound(cell or b"", f"sound.{field}", form)  # The fields of a tar are named after their files' extensions.


def _length_of(sound: Sound) -> int:
    return sound.piece.length if sound.piece else header_of(sound).length_at(sound.form.rate)


def _store(samples: Slice, name: str, field: Field, made: Mapping[int, tuple[Waveform, int]]) -> None:
    set_column(samples, name, field, [made[row][0] if row in made else None for row in range(len(samples))])
