"""The step that leaves samples out."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from feedline_server.cache.fill import UnfilledError
from feedline_server.cache.packs import PackWriter
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import names_in
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.reader import SubsetReader
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.cache import after_random
from feedline_server.steps.code import CodeStep
from feedline_server.steps.sample_work import StepWork
from feedline_server.steps.state import RANDOM_SOURCE
from feedline_server.user_code.calls import Supervision
from feedline_server.user_code.faults import CallFailedError, Failure, key_at
from feedline_server.user_code.records import Columns, Judged, JudgeRecords


@definition
class Filter(CodeStep, name="filter"):
    """Keeps only the samples for which a Python function is true.

    That is decided once and cached, so the step cannot follow a random one. A sample that cannot be read is kept, as a
    bad one. The record lacks what the source draws at random, such as a random clip with its `frame` and `time`.

    Attributes:
        function: Is called as `function(record)`, with a mapping of NumPy values whose images and sounds are decoded
            only if it looks at one. A second parameter gets a `numpy.random.Generator` keyed by the sample alone.
    """

    def add_to(self, builder: PipelineBuilder) -> None:
        if (random_step := builder.draws.first_step) and random_step != RANDOM_SOURCE:
            raise after_random(self.what, random_step)
        if builder.from_trainer:
            return
        # Only the filter's own copy of the builder decodes here, so the steps around it still fuse.
        keep_judged(builder, _FilterWork(builder.fork(), self), self.what)
        builder.notes += self.isolated(builder).notes


def keep_judged(builder: PipelineBuilder, work: StepWork, what: str) -> None:
    """Keeps the samples for which some work has cached anything."""
    fill = work.open_cache(builder.context).fill
    if not fill.contents.whole:
        raise UnfilledError(fill)
    if not len(ids := np.flatnonzero(fill.contents.counts)):
        raise PipelineError(f"{what} keeps none of the {len(builder.reader):,} samples")
    builder.notes.append(f"{what} keeps {len(ids):,} of {len(builder.reader):,} samples")
    builder.reader = SubsetReader(builder.reader, ids)


class _FilterWork(StepWork):
    """Caches the verdicts: a kept sample becomes one without fields. Bad samples are kept, so that they show."""

    often_quick = True

    def __init__(self, builder: PipelineBuilder, step: Filter) -> None:
        builder.decode()
        super().__init__(builder, step.what)
        self._function = step.isolated(builder)
        self._takes_rng, self._faults = step.takes_randomness(), step.faults()
        drawn = builder.draws.fields if builder.draws.first_step else set()
        self._tree = {name: tree for name, tree in builder.tree.items() if drawn.isdisjoint(names_in(tree))}
        self._without_pictures = builder.plan(builder.schema.keys() - builder.moving_fields - builder.sounds)
        self._looks_at_pictures = False

    def write(self, ids: Ids, pack: PackWriter) -> Iterator[None]:
        plain = self.read(ids, self._without_pictures)
        decoded = self.read(ids) if self._looks_at_pictures else None
        kept = dict.fromkeys(plain.bad, True)
        while rows := [row for row in range(len(ids)) if row not in kept]:
            try:
                judged = self._judge(plain, decoded, rows)
            except CallFailedError as error:
                self._faults.meet_end(plain, rows[error.done], error)
                kept[rows[error.done]] = False
                continue
            for row, verdict in zip(rows, judged.verdicts, strict=False):
                if isinstance(verdict, Failure):
                    self._faults.meet(plain, row, verdict)
                kept[row] = verdict is True
            if judged.needs_pictures:
                # A function that asks at the very first sample will ask again, so it is spared the interruption.
                self._looks_at_pictures |= bool(ids[0] == 0 and not judged.verdicts)
                decoded = self.read(ids)
        for row in range(len(ids)):
            if kept[row]:
                pack.add({}, {})
            yield

    def _judge(self, plain: Slice, decoded: Slice | None, rows: list[int]) -> Judged:
        seeds = [_seed_of(key) for key in plain.locate(plain.ids[rows])] if self._takes_rng else None
        task = JudgeRecords(self._tree, Columns.of(plain), rows, seeds, self._faults.fills)
        if decoded is not None:
            pictures = decoded.fields.keys() - plain.fields.keys()
            task = replace(task, columns=Columns.of(decoded, plain), unreadable=set(decoded.bad), pictures=pictures)
        supervision = Supervision(lambda done: key_at(plain, rows[done]))
        with self._function.call(task, supervision, plain.ids.tobytes()) as judged:
            return judged


def _seed_of(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=16).digest(), "little")
