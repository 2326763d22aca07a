"""Decides how many steps a job makes, and how many samples a slice has.

Python's cost is mostly for each job and each slice. So pictures and packed rows that have lately been quick to make
go in larger portions, as far as memory allows and no thread is left without work. No batch's content depends on that.
"""

from dataclasses import dataclass
from itertools import pairwise
from weakref import WeakKeyDictionary

from feedline._protocol.schema import PACKED_ROWS
from feedline_server.engine.stream_spec import StreamSpec
from feedline_server.pipelines.compiled import CompiledPipeline

_JOB_SECONDS, _SLICE_SECONDS = 0.4, 0.06  # The work of one thread.
_SHORTEST_SLICE_SECONDS = 0.008  # A slice costs Python about a tenth of this, whatever its size.
_JOB_BYTES, _LENT_JOB_BYTES = 30 << 20, 64 << 20  # glibc reuses no freed array of 32 MiB or more.
_SLICE_BYTES = 32 << 20
_EARLIER_SLICES_WEIGHT = 0.75


@dataclass
class _Pace:
    rows: float = 0.0
    seconds: float = 0.0

    def rows_in(self, seconds: float) -> int:
        return int(self.rows * seconds / max(self.seconds, 1e-9))


class Portions:
    """A slice may take `slice_bytes` of memory. Use it from one event loop."""

    def __init__(self, slice_bytes: int, batch_memory: int) -> None:
        self.slice_bytes, self._batch_memory = slice_bytes, batch_memory
        self._paces = WeakKeyDictionary[CompiledPipeline, _Pace]()

    def note(self, pipeline: CompiledPipeline, rows: int, seconds: float) -> None:
        """Record how long a slice has taken to read and process."""
        if pipeline in self._paces or _has_even_pictures(pipeline) or _has_packed_rows(pipeline):
            pace = self._paces.setdefault(pipeline, _Pace())
            pace.rows = _EARLIER_SLICES_WEIGHT * pace.rows + rows
            pace.seconds = _EARLIER_SLICES_WEIGHT * pace.seconds + seconds

    def steps_per_job(self, stream: StreamSpec) -> int:
        pipeline, batch_size = stream.pipeline, stream.layout.batch_size
        if stream.layout.group_size:  # The next step may be of another group.
            return 1
        if (pace := self._paces.get(pipeline)) is None:
            return pipeline.steps_per_job(batch_size)
        size = min(_JOB_BYTES if stream.allocate is None else _LENT_JOB_BYTES, self._batch_memory // 8)
        if stream.sharing_key is not None:  # A job's rows are kept or dropped together.
            size = min(size, stream.shared_rows.capacity // 3)
        rows = min(pace.rows_in(_JOB_SECONDS), size // max(pipeline.row_bytes, pipeline.sizes.row.bytes, 1))
        return max(rows // batch_size, 1)

    def sample_bytes(self, pipeline: CompiledPipeline) -> int:
        """The memory that reading a sample is expected to take. A cache leaves pixels in its files where it can."""
        if pipeline.reader.cached and pipeline.plan.deferrable and pipeline in self._paces:
            return pipeline.sizes.sample.bytes
        return pipeline.reader.sample_bytes

    def rows_that_fit(self, pipeline: CompiledPipeline) -> int:
        """How many samples a slice has room for, if they are as large as the pipeline's latest."""
        return max(self.slice_bytes * 3 // 4 // max(pipeline.sizes.sample.bytes, 1), 1)

    def cut(self, pipeline: CompiledPipeline, rows: int, batch_size: int, slices_wanted: int) -> list[slice]:
        """Cut the rows of a job into slices, of which the threads need `slices_wanted` to stay busy."""
        size = pipeline.slice_rows
        if (pace := self._paces.get(pipeline)) is not None:
            fitting = _SLICE_BYTES // max(self.sample_bytes(pipeline), pipeline.decoded_bytes, 1)
            even = max(-(-rows // slices_wanted), pace.rows_in(_SHORTEST_SLICE_SECONDS))
            size = max(min(pace.rows_in(_SLICE_SECONDS), fitting, even), min(size, batch_size))
        return _evenly(rows, min(size, self.rows_that_fit(pipeline)))

    def cut_again(self, pipeline: CompiledPipeline, rows: int) -> list[slice]:
        """Cut rows that have been too large for one slice."""
        return _evenly(rows, min(pipeline.slice_rows, self.rows_that_fit(pipeline), (rows + 1) // 2))


def _evenly(rows: int, most: int) -> list[slice]:
    count = -(-rows // most)
    return [slice(*ends) for ends in pairwise(rows * part // count for part in range(count + 1))] if rows else []


def _has_even_pictures(pipeline: CompiledPipeline) -> bool:
    """Whether the CPU's kernel does the work, and no batch's shape can depend on the batches that are made with it."""
    plan, is_fixed = pipeline.plan, all(None not in spec.shape for spec in pipeline.outputs)
    has_other_work = plan.runs_code or pipeline.batch_plan is not None or pipeline.kernel.name == "cuda"
    return plan.decodes and is_fixed and not pipeline.padded_bytes and not has_other_work


def _has_packed_rows(pipeline: CompiledPipeline) -> bool:
    """Whether the rows come straight from `pack`. They are nearly as large as pictures, and far quicker to make."""
    return PACKED_ROWS in pipeline.info.order_fingerprint and not pipeline.is_costly and pipeline.batch_plan is None
