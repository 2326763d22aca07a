"""A pipeline that is ready to serve: its source is open, its steps are stages, and its output is declared."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from feedline import FieldSpec, PipelineInfo
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Column, Ids, Schema
from feedline_server.kernels.interface import Kernel
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.pipelines.sampling.orders import WeightedOrder
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.sources.reader import Reader
from feedline_server.steps.batch.base import BatchPlan
from feedline_server.steps.stages import Stage, StagePlan
from feedline_server.steps.state import Fitted

# A slice is large enough to spread Python's cost for it, and small enough that a batch keeps several cores busy.
_PICTURE_ROWS, _PICTURE_BYTES = 64, 32 << 20
_PADDED_BYTES, _DECODED_BYTES = 32 << 20, 64 << 20
_TABLE_ROWS, _TABLE_BYTES = 16_384, 2 << 20


@dataclass(frozen=True, eq=False)
class CompiledPipeline:
    definition: Pipeline
    info: PipelineInfo
    """What trainers are told about the pipeline."""
    sample_info: PipelineInfo
    """What trainers would be told if there were no batch steps."""
    reader: Reader
    weighted: WeightedOrder | None
    """The order of shuffled streams, or None if each sample comes once."""
    kernel: Kernel
    plan: StagePlan
    """The fields to read and the stages to run for a batch."""
    label_plan: StagePlan | None
    """The plan for the labels alone, or None if they depend on a draw."""
    draws: bool
    """Whether any step may draw at random."""
    checks: Sequence[Stage]
    """Streams run these on each finished slice, to see that the fields which decide the order have not changed."""
    label_fields: Collection[str]
    source_schema: Schema
    source_classes: Sequence[str] | None
    """The classes that another source takes with `classes_from`: the source's own, or else the label's."""
    schema: Schema
    """The fields as they are after the stages, including the served names."""
    outputs: Sequence[FieldSpec]
    """The fields that batches are assembled from."""
    batch_plan: BatchPlan | None
    """The stages of the batch steps, which turn `outputs` into the fields that are sent."""
    fitted: Fitted
    notes: Sequence[str]
    row_bytes: int
    """The estimated size of a batch's row, before any batch steps."""
    decoded_bytes: int
    """The estimated size of a sample's pictures between two stages, if they keep their own sizes there."""

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def batch_step_bytes(self) -> int:
        """The estimated size of what the batch steps make of one row."""
        return self.batch_plan.row_bytes if self.batch_plan else 0

    @cached_property
    def is_costly(self) -> bool:
        """Whether each sample takes work of its own, unlike the rows of a table."""
        return self.plan.decodes or self.plan.runs_code or self.reader.cached

    @cached_property
    def slice_rows(self) -> int:
        """How many samples are read and processed together."""
        rows, size = (_PICTURE_ROWS, _PICTURE_BYTES) if self.is_costly else (_TABLE_ROWS, _TABLE_BYTES)
        rows = min(rows, _DECODED_BYTES // max(self.decoded_bytes, 1))
        return max(min(size // max(self.reader.sample_bytes, 1), _PADDED_BYTES // max(self.padded_bytes, 1), rows), 1)

    @cached_property
    def padded_bytes(self) -> int:
        """The size of a row's fields of varying length, in a slice that has the longest values."""
        fields = (self.reader.schema[name] for name in self.plan.fields)
        return sum(field.padded_bytes for field in fields if field.varies)

    def empty(self, spec: FieldSpec, shape: tuple[int, ...]) -> Column:
        """Allocate an unfilled column of a batch. The kernel allocates those of images, to write into them."""
        if self.plan.decodes and self.schema[spec.name].kind == "image" and spec.dtype == np.uint8:
            return self.kernel.empty(shape)
        return np.empty(shape, object if spec.is_text else spec.dtype)

    def shuffled(self, keys: RandomKeys, num_samples: int) -> Ids:
        """Give the samples at some positions of a shuffled epoch."""
        if self.weighted is not None:
            return self.weighted.ids(keys, num_samples)
        shuffle = self.definition.shuffle
        return shuffle.order(keys, num_samples) if isinstance(shuffle, BlockShuffle) else keys.shuffled(num_samples)

    def steps_per_job(self, batch_size: int) -> int:
        """Give the number of batches to make at a time, which is more than 1 only for small batches of a table.

        A file that hangs must stall only its own batch, and one long value must not pad other batches.
        """
        rows = min(self.slice_rows, _TABLE_BYTES // max(self.batch_step_bytes, 1))
        return 1 if self.is_costly or self.padded_bytes else max(rows // batch_size, 1)
