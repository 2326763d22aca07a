"""A pipeline that is ready to serve: its source is open, its steps are stages, and its output is declared."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from feedline import FieldSpec, PipelineInfo
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Column, Ids, Schema
from feedline_server.kernels.interface import Kernel
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.pipelines.sampling.groups import GroupedOrder
from feedline_server.pipelines.sampling.orders import WeightedOrder
from feedline_server.pipelines.tally import RowCounter
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.sources.packed import PackedReader
from feedline_server.sources.reader import Reader
from feedline_server.steps.batch.base import BatchPlan
from feedline_server.steps.stages import Stage, StagePlan
from feedline_server.steps.stages.pixels import with_size
from feedline_server.steps.state import Fitted

# A slice is large enough to spread Python's cost for it, and small enough that a batch keeps several cores busy.
_PICTURE_ROWS, _PICTURE_BYTES = 64, 32 << 20
_PADDED_BYTES, _DECODED_BYTES = 32 << 20, 64 << 20
_TABLE_ROWS, _TABLE_BYTES = 16_384, 2 << 20


class RecentSize:
    """A size that follows a larger one at once, and smaller ones gradually."""

    bytes = 0

    def note(self, size: int) -> None:
        self.bytes = max(size, self.bytes * 7 // 8)


@dataclass(eq=False)
class RecentSizes:
    """The memory that a pipeline's latest samples have taken. The next slices and batches are planned by it."""

    sample: RecentSize = field(default_factory=RecentSize)
    """A sample while it is read and processed."""
    row: RecentSize = field(default_factory=RecentSize)
    """A row of a batch."""


@dataclass(frozen=True, eq=False)
class CompiledPipeline:
    definition: Pipeline
    info: PipelineInfo
    """What trainers are told about the pipeline."""
    sample_info: PipelineInfo
    """What trainers would be told if there were no batch steps."""
    reader: Reader
    packed: PackedReader | None
    """The rows that `pack` has made, which `reader` is or wraps."""
    weighted: WeightedOrder | None
    """The order of shuffled streams, or None if each sample comes once."""
    groups: GroupedOrder | None
    """The order of streams that have groups of like samples. It rearranges the weighted one."""
    sized_by_bucket: Collection[str]
    """The outputs that are certain to have the size of their batch's bucket."""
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
    counter: RowCounter
    fitted: Fitted
    notes: Sequence[str]
    row_bytes: int
    """The estimated size of a batch's row, before any batch steps."""
    decoded_bytes: int
    """The estimated size of a sample's pictures between two stages, if they keep their own sizes there."""
    sizes: RecentSizes = field(default_factory=RecentSizes)
    """The copies of a pipeline that serve `client.load` and labels have the same object, so it also identifies them."""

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
        return self.plan.decodes_any or self.plan.runs_code

    @cached_property
    def slice_rows(self) -> int:
        """How many samples are read and processed together."""
        rows, size = (_PICTURE_ROWS, _PICTURE_BYTES) if self.is_costly else (_TABLE_ROWS, _TABLE_BYTES)
        made = self.row_bytes * self.plan.runs_code  # Users' code holds a slice's results until it has made them all.
        rows = min(rows, _DECODED_BYTES // max(self.decoded_bytes, made, 1))
        return max(min(size // max(self.reader.sample_bytes, 1), _PADDED_BYTES // max(self.padded_bytes, 1), rows), 1)

    @cached_property
    def padded_bytes(self) -> int:
        """The size of a row's fields of varying length, in a slice that has the longest values."""
        fields = (self.reader.schema[name] for name in self.plan.fields)
        return sum(field.padded_bytes for field in fields if field.varies)

    def outputs_in(self, bucket: tuple[int, int] | None) -> Sequence[FieldSpec]:
        """Give the outputs of a batch, with the sizes that its bucket decides."""
        if bucket is None:
            return self.outputs
        return [in_bucket(spec, bucket) if spec.name in self.sized_by_bucket else spec for spec in self.outputs]

    def empty(self, spec: FieldSpec, shape: tuple[int, ...]) -> Column:
        """Allocate an unfilled column of a batch. The kernel allocates those of images, to write into them."""
        if self.plan.decodes and self.schema[spec.name].kind == "image" and spec.dtype == np.uint8:
            return self.kernel.empty(shape)
        return np.empty(shape, object if spec.is_text else spec.dtype)

    @property
    def epoch_samples(self) -> int:
        """The length of an epoch. It is the number of samples, unless a dataset ends in `take`."""
        return self.info.num_samples or len(self.reader)

    @cached_property
    def is_limited(self) -> bool:
        return "epoch" in self.info.order_fingerprint

    def in_order(self, positions: Ids) -> Ids:
        """Give the samples at some positions of an epoch that is not shuffled."""
        return positions % len(self.reader) if self.is_limited else positions

    def shuffled(self, keys: RandomKeys, num_samples: int) -> Ids:
        """Give the samples at some positions of a shuffled epoch."""
        if self.is_limited:
            return keys.shuffled_in_passes(len(self.reader))
        if self.weighted is not None:
            return self.weighted.ids(keys, num_samples)
        shuffle = self.definition.shuffle
        return shuffle.order(keys, num_samples) if isinstance(shuffle, BlockShuffle) else keys.shuffled(num_samples)

    def steps_per_job(self, batch_size: int) -> int:
        """Give the number of batches to make at a time, which is more than 1 only for small batches of a table.

        A file that hangs must stall only its own batch, and one long value must not pad other batches.
        """
        rows = min(self.slice_rows, _TABLE_BYTES // max(self.batch_step_bytes, self.sizes.row.bytes // 4, 1))
        return 1 if self.is_costly or self.padded_bytes else max(rows // batch_size, 1)


def in_bucket(spec: FieldSpec, bucket: tuple[int, int]) -> FieldSpec:
    return replace(spec, shape=with_size(spec.shape, bucket))
