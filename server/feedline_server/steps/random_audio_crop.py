from dataclasses import KW_ONLY, replace
from typing import Annotated

import numpy as np
import pydantic

from feedline_server.core.definition import Count, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.selection import Names
from feedline_server.sources.media.audio import AudioFolder
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.stages.sounds import CropSoundStage, DecodeSoundStage

_MOST_SECONDS = 30  # A crop of a sound to so few values was meant in seconds.


@definition
class RandomAudioCrop(Step, name="random_audio_crop"):
    """Keep a window of each sound, at a random place. A sound that is shorter stays whole.

    A sample's sounds share one draw, so those of equal length stay aligned. The `time` of an `audio_folder` becomes the
    second at which the window begins.

    Attributes:
        length: The window's length in values, such as 32000 for two seconds at 16 kHz.
        fields: The fields to crop along their first axis. By default they are those that were decoded as sounds.
    """

    length: Annotated[Count, pydantic.Field(ge=1)]
    _: KW_ONLY
    fields: Names | None = None

    def __post_init__(self) -> None:
        if self.fields is None and self.length <= _MOST_SECONDS:
            raise ValueError(
                f"the length counts values, not seconds: {self.length} s at 16 kHz are {self.length * 16000}"
            )

    def add_to(self, builder: PipelineBuilder) -> None:
        names = sorted(builder.sounds)
        if self.fields is not None:
            names = builder.match(self.fields, self.name, with_labels=True)
        if not names:
            raise PipelineError(
                f"{self.name}: no field is a sound. Begin with `decode_audio`, or name the waveforms under `fields`"
            )
        purpose = builder.draws.purpose(self.name)
        builder.draws.add_step(self.name)
        for name in names:
            field = builder.schema[name]
            if field.kind != "data" or field.is_text or not field.shape or field.ragged:
                raise PipelineError(f'{self.name}: "{name}" is {field.spec(name)}, which is no waveform')
            shape = (field.shape[0] and min(field.shape[0], self.length), *field.shape[1:])
            field = builder.schema[name] = replace(field, shape=shape, longest=min(field.longest, self.length))
            clock = _clock_of(builder, name)
            _add_stage(builder, CropSoundStage(name, field, self.length, purpose, clock))
            changed = {name, clock[0]} if clock else {name}
            builder.draws.fields |= changed
            builder.computed |= changed


def _clock_of(builder: PipelineBuilder, name: str) -> tuple[str, str] | None:
    """Finds the fields `time` and `sample_rate` that an `audio_folder` has given a sound, under any prefix."""
    prefix = name.removesuffix("audio")
    time, rate = (builder.schema.get(prefix + each) for each in ("time", "sample_rate"))
    is_from_folder = any(isinstance(source, AudioFolder) for source in builder.source.parts()) and prefix != name
    if is_from_folder and time and rate and time.is_scalar and rate.is_scalar and time.dtype == np.float64:
        return prefix + "time", prefix + "sample_rate"
    return None


def _add_stage(builder: PipelineBuilder, crop: CropSoundStage) -> None:
    """Makes the crop a part of the field's decoding, if nothing but other decoding has come since."""
    for number in reversed(range(builder.shared_stages, len(builder.stages))):
        if not isinstance(stage := builder.stages[number], DecodeSoundStage):
            break
        if stage.name == crop.name and stage.crop is None:
            builder.stages[number] = replace(stage, crop=crop)
            return
    builder.stages.append(crop)
