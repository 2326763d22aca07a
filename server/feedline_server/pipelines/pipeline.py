"""A pipeline as its author defines it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import PlainValidator

from feedline_server.core.definition import Fraction, Function, GroupSize, build, definition
from feedline_server.core.selection import Selection
from feedline_server.sources.base import AnySource
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.sources.subsets import AnyLimit, AnySplit
from feedline_server.steps.base import AnyStep
from feedline_server.steps.batch.base import AnyBatchStep
from feedline_server.steps.field_options import FieldOptions

# A column of flags has the classes "True" and "False", which YAML does not take for text.
_ClassName = Annotated[str, pydantic.BeforeValidator(lambda name: str(name) if isinstance(name, bool) else name)]


@definition
class Sampling:
    """Have some samples come more often than others in shuffled epochs, which keep their length.

    `sampling: balanced` is short for `{balance: true}`.

    Attributes:
        balance: `true` gives each class of the label an equal share. A field's name does so for that field's values.
        strength: A class of `n` samples has the share `n ** (1 - strength)`, so 0.5 is square-root sampling.
        class_weights: Factors for the shares of some classes, by name.
        weights: The field that has each sample's weight, on any scale. With `balance`, the weights divide up their
            class's share. A sample of weight 0 never comes.
    """

    _: KW_ONLY
    balance: bool | str = False
    strength: Fraction = 1.0
    class_weights: Mapping[_ClassName, Annotated[float, pydantic.Field(ge=0)]] | None = None
    weights: str | None = None

    def __post_init__(self) -> None:
        if not self.balance and (self.strength != 1 or self.class_weights is not None):
            raise ValueError("strength and class_weights need `balance: true`, or `balance:` with a field's name")
        if not self.balance and self.weights is None:
            raise ValueError("give `balance: true`, or the name of a field under `weights`")


def _sampling(value: object) -> Sampling:
    if isinstance(value, Sampling | Mapping):
        return build(Sampling, value)
    if not isinstance(value, str) or value != "balanced":
        raise ValueError(f"expected balanced, or options such as {{weights: FIELD}}, not {value!r}")
    return Sampling(balance=True)


@definition
class GroupedShuffle:
    """Shuffles so that samples of like length come together, which spares their batches most of the padding.

    Attributes:
        group_by: `length`.
        field: The field whose length counts. By default it is the longest of the features whose length varies.
        group_size: How many consecutive samples have like lengths. No step is larger, and steps are full if their
            size divides it.
    """

    group_by: Literal["length"]
    _: KW_ONLY
    field: str | None = None
    group_size: GroupSize = 256


def _shuffle(value: object) -> bool | BlockShuffle | GroupedShuffle:
    if isinstance(value, BlockShuffle | GroupedShuffle):
        return value
    if isinstance(value, Mapping):
        if str(value.get("group_by")).startswith(("aspect", "shape", "size")):
            raise ValueError("images are grouped by a step, such as `aspect_buckets: 512`, and not by `group_by`")
        is_grouped = any(str(name).startswith(("group", "field")) for name in value)
        return build(GroupedShuffle, value) if is_grouped else build(BlockShuffle, value)
    try:
        return pydantic.TypeAdapter(bool).validate_python(value)
    except pydantic.ValidationError:
        raise ValueError(
            f"expected true, false, {{group_by: length}}, or blocks such as {{block: 64, window: 32}}, not {value!r}"
        ) from None


AnyShuffle = Annotated[bool | BlockShuffle | GroupedShuffle | Mapping[str, Any], PlainValidator(_shuffle)]
AnySampling = Annotated[Sampling | Literal["balanced"] | Mapping[str, Any], PlainValidator(_sampling)]
_AnyFieldOptions = Annotated[FieldOptions | Mapping[str, Any], PlainValidator(partial(build, FieldOptions))]


@definition
class Pipeline:
    """A source of samples, the steps that change them, and the fields that trainers get.

    Attributes:
        steps: The changes to each sample, in order.
        batch_steps: The changes to each whole batch, after its features and labels have been picked.
        features: A field's name gives that array, a list of names or patterns gives a dict, and a `Stack` gives one
            matrix. A mapping such as `{pixel_values: image}` gives a dict with new names. By default the features
            are the source's main field, or else all fields but the labels.
        labels: The labels, in the forms of `features`. By default they are the field `label`, or a dict with the
            boxes and what goes with them. An empty list gives none.
        fields: `FieldOptions` by a field's name or pattern, to declare images, masks, boxes and padding.
        split: The part of the source to serve.
        limit: How many samples to serve, after any split.
        shuffle: Whether streams are shuffled unless they say otherwise, or the options of a `BlockShuffle` or a
            `GroupedShuffle`. By default they are, unless the pipeline is named as a held-out split, such as
            `validation`.
        sampling: How often samples come in shuffled streams, by class or by weight.
        on_error: With `fill`, a bad sample is reported and left out of its batch, or replaced with a filler where
            the stream asks for one shape. With `fail`, it fails the stream.
        max_bad_fraction: A stream fails once more than this share of its epoch, and more than 10 samples, are bad.
        deterministic: False allows code whose draws are not keyed. Equal requests then no longer give equal bytes.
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

    foreign_options: ClassVar[Mapping[str, str]] = {
        **{
            name: f"each trainer chooses that, as in `client.stream({name}=...)`"
            for name in ("batch_size", "seed", "epochs")
        },
        **dict.fromkeys(("group_by", "group_by_length"), "write `shuffle: {group_by: length}`"),
    }


@definition
class FolderPipeline(Pipeline):
    """The pipeline of a folder that is served without a pipeline file. Its side fields are features too."""


@definition
class DatasetPipeline(Pipeline):
    """The pipeline that a `tf.data.Dataset` has been taken apart into.

    Attributes:
        batch_size, drop_remainder: What streams have unless they say otherwise.
        take: Gives the length of an epoch for a number of samples, if the two may differ.
    """

    _: KW_ONLY
    batch_size: int | None = None
    drop_remainder: bool = False
    take: Function | None = None
