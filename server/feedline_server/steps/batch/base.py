"""What a batch step is, the builder that it adds itself to, and the stages that it becomes."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator

from feedline import BadDataError
from feedline._protocol.schema import Structure, leaves
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.samples import Column, Field, Schema, Slice
from feedline_server.host.devices.device import CPU, Device
from feedline_server.sources.context import Context
from feedline_server.steps.base import StepDefinition

KEEP_ROWS = "Each result must keep the batch's rows as its first axis, since ids and valid line up with them"


@dataclass(frozen=True)
class BatchStage:
    """The work of one batch step. It replaces a batch's fields, and checks the shapes of the new ones."""

    what: str
    make: Callable[[Slice], Mapping[str, Column]]
    """Gives the fields of `made`. It gets read-only arrays, since other streams may share their memory."""
    made: Schema
    passed: frozenset[str]
    """The fields that go on as they are, with their lengths."""
    mixes_rows: bool = False

    def __call__(self, batch: Slice) -> None:
        batch.fields = {name: _read_only(column) for name, column in batch.fields.items()}
        results = self.make(batch)
        for name, field in self.made.items():
            shape, declared = results[name].shape, (len(batch), *field.shape)
            if len(shape) != len(declared) or any(a not in (None, b) for a, b in zip(declared, shape, strict=True)):
                raise BadDataError(
                    f'{self.what} gave "{name}" the shape {list(shape)}, not {len(batch)} rows of {field.spec(name)}. '
                    f"{KEEP_ROWS}"
                )
        batch.fields = {name: batch.fields[name] for name in self.passed} | dict(results)
        batch.lengths = {name: lengths for name, lengths in batch.lengths.items() if name in self.passed}


@dataclass(frozen=True)
class BatchPlan:
    """The stages that each whole batch goes through."""

    stages: Sequence[BatchStage]
    row_bytes: int
    """The estimated size of the stages' results for one row, beside the batch that they are made from."""

    @property
    def mixes_rows(self) -> str | None:
        """The first step that is known to combine samples, if there is one."""
        return next((stage.what for stage in self.stages if stage.mixes_rows), None)

    def process(self, batch: Slice) -> None:
        for stage in self.stages:
            stage(batch)


def _read_only(column: Column) -> Column:
    view = column.view()
    view.flags.writeable = False
    return view


@dataclass
class BatchBuilder:
    """The features, labels and stages of a pipeline's batches, as they are after the batch steps so far."""

    context: Context
    features: Structure
    labels: Structure
    schema: Schema
    purpose: Callable[[str], str]
    """Gives the key for the draws of a new step of some kind."""
    deterministic: bool
    awaits_items: bool
    """Whether the fields are only a guess at what trainers will send."""
    labels_are_optional: bool
    """Whether the same steps may serve samples that have no labels."""
    history: list[dict[str, Any]]
    """The recipe of each batch step."""
    stages: list[BatchStage] = dataclasses.field(default_factory=list)

    def add(self, stage: BatchStage, features: Structure, labels: Structure) -> None:
        self.stages.append(stage)
        self.features, self.labels = features, labels
        self.schema = {name: self.schema[name] for name in stage.passed} | stage.made

    def misfit(self, message: str) -> PipelineError:
        """Make the error for fields that a step cannot take. It is not final if trainers have yet to send theirs."""
        return UnknownFieldError(message) if self.awaits_items else PipelineError(message)

    @property
    def classes(self) -> list[str] | None:
        """The label's class names, if the steps have passed the label through or made it a value for each class."""
        found = [classes for spec in leaves(self.labels) if (classes := self.schema[spec.name].classes)]
        return list(found[0]) if len(found) == 1 else None

    def plan(self, row_bytes: int) -> BatchPlan:
        """Finish the plan. `row_bytes` is the estimated size of a row before the stages."""
        sizes = (sum(_guess_bytes(field, row_bytes) for field in stage.made.values()) for stage in self.stages)
        return BatchPlan(self.stages, max(sizes, default=0))


def _guess_bytes(field: Field, bytes_before: int) -> int:
    """Estimate a result's size. One with open sizes is taken to have no more elements than the row had bytes.

    A guess for each open axis would come to gigabytes for a clip.
    """
    known = Field(field.dtype, tuple(size for size in field.shape if size is not None))
    typical, least = field.spec("").typical_bytes, known.spec("").typical_bytes
    return min(typical, max(least, bytes_before * field.dtype.itemsize))


class BatchStep(StepDefinition, ABC):
    """A change to each whole batch."""

    types: ClassVar[dict[str, type["BatchStep"]]] = {}
    place: ClassVar[str] = "works on a whole batch, so it belongs under `batch_steps`"
    runs_on_device: ClassVar[bool] = False

    @abstractmethod
    def add_to(self, builder: BatchBuilder) -> None:
        """Check the step against the builder's features and labels, and add its stage. This runs at start-up."""


AnyBatchStep = Annotated[
    BatchStep, PlainValidator(lambda value: BatchStep.parse(value, "batch step", "one_hot or `mixup: {alpha: 0.2}`"))
]


def device_model(steps: Iterable[BatchStep], device: Device) -> str:
    """Name the device that computes these steps. The output fingerprint has it, since devices round differently."""
    return (device if any(step.runs_on_device for step in steps) else CPU).model
