"""A pipeline's batches while its batch steps are added to them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from feedline._protocol.schema import Structure, leaves
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.samples import Field, Schema
from feedline_server.sources.base import Context
from feedline_server.steps.batch.stages import BatchRoute, BatchStage


@dataclass
class BatchDraft:
    context: Context
    features: Structure
    """As they are after the stages so far. So are `labels` and `schema`."""
    labels: Structure
    schema: Schema
    purpose: Callable[[str], str]
    """What keys the draws of the next step of a kind."""
    deterministic: bool
    awaits_items: bool
    """Whether the fields are only a guess at what trainers will send."""
    labels_are_optional: bool
    """Whether the same steps may serve samples that have none."""
    stages: list[BatchStage] = field(default_factory=list)

    def add(self, stage: BatchStage, features: Structure, labels: Structure) -> None:
        self.stages.append(stage)
        self.features, self.labels = features, labels
        self.schema = {name: self.schema[name] for name in stage.passed} | stage.made

    def misfit(self, message: str) -> PipelineError:
        """The error for fields that a step cannot take. Those that trainers send may yet fit."""
        return UnknownFieldError(message) if self.awaits_items else PipelineError(message)

    @property
    def classes(self) -> list[str] | None:
        """Only a label that was passed through, or has become a value for each class, still has any."""
        found = [classes for spec in leaves(self.labels) if (classes := self.schema[spec.name].classes)]
        return list(found[0]) if len(found) == 1 else None

    def route(self, row_bytes: int) -> BatchRoute:
        """`row_bytes` is about what a row takes before the stages."""
        sizes = (sum(_guess_bytes(field, row_bytes) for field in stage.made.values()) for stage in self.stages)
        return BatchRoute(self.stages, max(sizes, default=0))


def _guess_bytes(field: Field, bytes_before: int) -> int:
    """A result whose sizes are open is taken to have no more elements than the row had bytes. A guess for each axis
    would come to gigabytes for a clip."""
    known = Field(field.dtype, tuple(size for size in field.shape if size is not None))
    typical, least = field.spec("").typical_bytes, known.spec("").typical_bytes
    return min(typical, max(least, bytes_before * field.dtype.itemsize))
