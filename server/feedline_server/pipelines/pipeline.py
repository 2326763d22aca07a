"""A pipeline as its author defines it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from feedline_server.core.definition import Fraction, build, definition
from feedline_server.core.selection import Selection
from feedline_server.pipelines.sampling.options import AnySampling
from feedline_server.sources import AnySource
from feedline_server.sources.block_shuffle import AnyShuffle
from feedline_server.sources.subsets import AnyLimit, AnySplit
from feedline_server.steps import FieldOptions
from feedline_server.steps.step_lists import AnyBatchStep, AnyStep

_AnyFieldOptions = Annotated[FieldOptions | Mapping[str, Any], PlainValidator(partial(build, FieldOptions))]


@definition
class Pipeline:
    """A source of samples, the steps that change each one, and the fields that trainers get.

    Attributes:
        batch_steps: What changes each whole batch, once its features and labels have been picked.
        features: A field's name gives that array, a list of names or patterns a dict, and a `Stack` one matrix.
            A mapping such as `{pixel_values: image}` gives a dict with those new names.
        labels: Likewise. By default the field `label`, if there is one. An empty list gives none.
        fields: What some fields are, or how they are padded, by name.
        split: Serve only a part of the source.
        limit: Serve only so many samples, of that part.
        shuffle: Whether streams are shuffled unless they say otherwise. The options of a `BlockShuffle` also say how.
            By default they are, unless the pipeline is named as a held-out split, such as `validation`.
        sampling: Have some samples come more often than others in shuffled streams: by class, or by their weights.
        on_error: Whether a bad sample gives its row to a filler, or fails the stream.
        max_bad_fraction: A stream fails once more than this share of its epoch, and more than 10 samples, are bad.
        deterministic: False allows steps whose draws are not keyed. Equal requests then no longer give equal bytes.
    """

    source: AnySource
    steps: Sequence[AnyStep] = ()
    _: KW_ONLY
    batch_steps: Sequence[AnyBatchStep] = ()
    features: Selection | None = None
    labels: Selection | None = None
    fields: Mapping[str, _AnyFieldOptions] | None = None
    split: AnySplit | None = None
    limit: AnyLimit | None = None
    shuffle: AnyShuffle | None = None
    sampling: AnySampling | None = None
    on_error: Literal["fill", "fail"] = "fill"
    max_bad_fraction: Fraction = 0.05
    deterministic: bool = True
