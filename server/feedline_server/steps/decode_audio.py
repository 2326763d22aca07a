from collections.abc import Iterator
from dataclasses import KW_ONLY, replace

import numpy as np

from feedline_server.core.definition import definition
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.samples import Field
from feedline_server.sources.combined.mix import root_of
from feedline_server.sources.manifest import Manifest
from feedline_server.sources.media.audio import Channels, SampleRate
from feedline_server.sources.media.sounds import Sound, probes_for, survey
from feedline_server.sources.media.waveforms import MAX_VALUES, Form
from feedline_server.sources.media.workers import Decoders
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.stages.sounds import sound_in
from feedline_server.storage import Location
from feedline_server.user_code.faults import key_at


@definition
class DecodeAudio(Step, name="decode_audio"):
    """Decode a field of sounds into waveforms (float32, from -1 to 1). Those of `audio_folder` need no such step.

    Attributes:
        field: The field, which holds the bytes or the names of sound files.
        sample_rate: The rate in Hz to resample to. Without it, a Hugging Face column has its own `sampling_rate`, and
            other sounds must all have the same rate.
        channels: The size of a second axis. Without it, waveforms are mixed to mono.
        root: The folder that file names start from. By default it is the folder of the source's files.
    """

    field: str = "audio"
    _: KW_ONLY
    sample_rate: SampleRate | None = None
    channels: Channels | None = None
    root: Location | None = None

    def add_to(self, builder: PipelineBuilder) -> None:
        for name in builder.match(self.field, self.name):
            self._require_encoded(builder, name)
            if builder.schema[name].dtype.kind == "U" or self.root:
                self._read_named_files(builder, name)
            stated = builder.source_schema[name].sample_rate if name in builder.source_schema else None
            form, longest = replace(self, sample_rate=self.sample_rate or stated)._survey(builder, name)
            builder.decode_sound(name, Field(np.dtype(np.float32), form.shape, longest=longest), form)
            builder.computed.add(name)
            if self.sample_rate is None:
                builder.notes.append(f'"{name}" has {form.rate:,} Hz')

    def _require_encoded(self, builder: PipelineBuilder, name: str) -> None:
        if name in builder.sounds:
            raise PipelineError(
                f'{self.name}: "{name}" is decoded already. An audio_folder takes `sample_rate` and `channels` itself'
            )
        if not ((field := builder.schema[name]).is_text and field.is_scalar):
            raise PipelineError(
                f'{self.name}: "{name}" is {field.spec(name)}, and should hold the bytes or the name of one sound file'
            )

    def _read_named_files(self, builder: PipelineBuilder, name: str) -> None:
        context = builder.context
        if builder.from_trainer:
            raise PipelineError(f'{self.name}: a trainer must send the bytes of its sounds under "{name}", not names')
        if name in builder.computed or builder.plan([name]).runs_code:
            raise PipelineError(
                f'{self.name}: "{name}" holds file names that have been through a function. Put {self.name} before '
                "that step, or have the function read the files"
            )
        root = context.resolve(self.root) if self.root else root_of(name, builder.owners(name), self.name)
        files = Field(np.dtype(bytes), kind="sound")
        builder.reader = Manifest(builder.reader, name, root or context.shared.folder, context, self.name, files)

    def _survey(self, builder: PipelineBuilder, name: str) -> tuple[Form, int]:
        """Finds the form to decode to, and estimates the greatest length."""
        form = Form(self.sample_rate or 0, self.sample_rate is not None, self.channels)
        if builder.from_trainer:
            if self.sample_rate is None:
                raise PipelineError(f"{self.name} needs a `sample_rate` for sounds that trainers send")
            return form, 0

        def sounds() -> Iterator[tuple[str, Sound | BadSampleError]]:
            for samples in builder.probes([name], probes_for(self.sample_rate)):
                yield key_at(samples, 0), samples.bad.get(0) or sound_in(name, samples.fields[name][0], form)

        example = f"{self.name}: {{field: {name}, sample_rate: RATE}}"
        rate, longest, rounding = survey(sounds(), self.sample_rate, Decoders(builder.context), self.name, example)
        builder.rounding = builder.rounding or rounding
        return form._replace(rate=rate), min(longest, MAX_VALUES)
