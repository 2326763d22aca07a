"""A pipeline that is ready to serve: its source is open, its steps are stages, and its output is declared."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from feedline import FieldSpec, PipelineInfo
from feedline_server.core.keyed import Keys
from feedline_server.core.samples import Column, Ids, Schema
from feedline_server.kernels import Kernel
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.pipelines.sampling.orders import WeightedOrder
from feedline_server.sources import Reader
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.steps.batch.stages import BatchRoute
from feedline_server.steps.draft import Fitted
from feedline_server.steps.stages import Route, Stage

# A slice is large enough to spread Python's cost for it, and small enough that a batch keeps several cores busy.
_PICTURE_ROWS, _PICTURE_BYTES = 64, 32 << 20
_PADDED_BYTES, _DECODED_BYTES = 32 << 20, 64 << 20
_TABLE_ROWS, _TABLE_BYTES = 16_384, 2 << 20


@dataclass(frozen=True, eq=False)
class CompiledPipeline:
    definition: Pipeline
    info: PipelineInfo
    """What trainers are told."""
    sample_info: PipelineInfo
    """What they would be told if there were no batch steps."""
    reader: Reader
    weighted: WeightedOrder | None
    """The order of shuffled streams, unless it has each sample once."""
    kernel: Kernel
    route: Route
    """From the source's fields to the output."""
    label_route: Route | None
    """To the labels alone. None if they depend on a draw."""
    draws: bool
    checks: Sequence[Stage]
    """For each slice of a stream, once it is made."""
    label_fields: Collection[str]
    source_schema: Schema
    source_classes: Sequence[str] | None
    """What another source takes with `classes_from`: this source's own, whatever code makes of them, or the label's."""
    schema: Schema
    """The fields as they are after the stages."""
    outputs: Sequence[FieldSpec]
    """The fields that batches are assembled from."""
    batch_route: BatchRoute | None
    """From those to the fields that are sent, if there are batch steps."""
    fitted: Fitted
    notes: Sequence[str]
    row_bytes: int
    """About what a row of a batch takes, before any batch steps."""
    decoded_bytes: int
    """And what its pictures take between two stages, if they keep their own sizes there."""

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def batch_step_bytes(self) -> int:
        """About what batch steps make of a row."""
        return self.batch_route.row_bytes if self.batch_route else 0

    @cached_property
    def is_costly(self) -> bool:
        """Whether each sample takes work of its own, unlike the rows of a table."""
        return self.route.renders or self.route.runs_code or self.reader.cached

    @cached_property
    def slice_rows(self) -> int:
        rows, size = (_PICTURE_ROWS, _PICTURE_BYTES) if self.is_costly else (_TABLE_ROWS, _TABLE_BYTES)
        rows = min(rows, _DECODED_BYTES // max(self.decoded_bytes, 1))
        return max(min(size // max(self.reader.sample_bytes, 1), _PADDED_BYTES // max(self.padded_bytes, 1), rows), 1)

    @cached_property
    def padded_bytes(self) -> int:
        """What a row's fields of varying length take in a slice that has the longest of them."""
        fields = (self.reader.schema[name] for name in self.route.fields)
        return sum(field.padded_bytes for field in fields if field.varies)

    def empty(self, spec: FieldSpec, shape: tuple[int, ...]) -> Column:
        """An unfilled column of a batch. The kernel may write straight into one of images."""
        if self.route.renders and self.schema[spec.name].kind == "image" and spec.dtype == np.uint8:
            return self.kernel.empty(shape)
        return np.empty(shape, object if spec.is_text else spec.dtype)

    def shuffled(self, keys: Keys, num_samples: int) -> Ids:
        """The samples at some positions of a shuffled epoch."""
        if self.weighted is not None:
            return self.weighted.ids(keys, num_samples)
        way = self.definition.shuffle
        return way.order(keys, num_samples) if isinstance(way, BlockShuffle) else keys.shuffled(num_samples)

    def steps_per_job(self, batch_size: int) -> int:
        """Small batches of a table are made several at a time. Not so those of files, since one that hangs must stall
        only its own batch; nor padded ones, since one long value would pad them all."""
        rows = min(self.slice_rows, _TABLE_BYTES // max(self.batch_step_bytes, 1))
        return 1 if self.is_costly or self.padded_bytes else max(rows // batch_size, 1)
