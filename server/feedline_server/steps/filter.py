"""The step that leaves samples out."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from feedline_server.cache.fill import UnfilledError
from feedline_server.cache.packs import PackWriter
from feedline_server.core.columns import copy_at
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import Nesting, nested
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.reader import SubsetReader
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.cache import after_random
from feedline_server.steps.code import CodeStep
from feedline_server.steps.sample_work import StepWork


@definition
class Filter(CodeStep, name="filter"):
    """Keeps only the samples for which a Python function is true.

    That is decided once and cached, so the step cannot follow a random one. A sample that cannot be read is kept, as a
    bad one.

    Attributes:
        function: Is called as `function(record)`, with a mapping of NumPy values whose images are decoded only if it
            looks at one. A second parameter gets a `numpy.random.Generator` that is keyed by the sample alone.
    """

    def add_to(self, builder: PipelineBuilder) -> None:
        if builder.draws.first_step is not None:
            raise after_random(self.what, builder.draws.first_step)
        if builder.from_trainer:
            return
        # Only the filter's own copy of the builder decodes here, so the steps around it still fuse.
        fill = _FilterWork(builder.fork(), self).open_cache(builder.context).fill
        if not fill.contents.whole:
            raise UnfilledError(fill)
        if not len(ids := np.flatnonzero(fill.contents.counts)):
            raise PipelineError(f"{self.what} keeps none of the {len(builder.reader):,} samples")
        builder.notes.append(f"{self.what} keeps {len(ids):,} of {len(builder.reader):,} samples")
        builder.reader = SubsetReader(builder.reader, ids)


class _FilterWork(StepWork):
    """Caches the verdicts: a kept sample becomes one without fields. Bad samples are kept, so that they show."""

    often_quick = True

    def __init__(self, builder: PipelineBuilder, step: Filter) -> None:
        builder.decode()
        super().__init__(builder, step.what)
        self._function, self._takes_rng, self._faults = step.function, step.takes_randomness(), step.faults()
        self._tree = builder.tree
        self._without_pictures = builder.plan(builder.schema.keys() - builder.moving_fields)

    def write(self, ids: Ids, pack: PackWriter) -> Iterator[None]:
        plain, decoded = self.read(ids, self._without_pictures), cache(partial(self.read, ids))

        def value(row: int, name: str) -> Any:
            samples = plain if name in plain.fields else decoded()
            if row in samples.bad:
                raise _UnreadableError
            return copy_at(samples, name, row)

        for row, key in enumerate(plain.locate(ids)):
            if row in plain.bad or self._keeps(plain, row, key, _LazyRecord(self._tree, partial(value, row))):
                pack.add({}, {})
            yield

    def _keeps(self, samples: Slice, row: int, key: str, record: "_LazyRecord") -> bool:
        seed = hashlib.blake2b(key.encode(), digest_size=16).digest()
        rng = [np.random.Generator(np.random.PCG64(int.from_bytes(seed, "little")))] if self._takes_rng else []
        try:
            if (verdict := self._function(record, *rng)) is None:
                raise TypeError("it returned None, not True or False")
            return bool(verdict)
        except _UnreadableError:
            return True
        except (Exception, SystemExit) as error:
            self._faults.meet(samples, row, error)
            return False


class _UnreadableError(BaseException):
    """Says that a picture cannot be decoded. It is no `Exception`, so that the user's function does not catch it."""


class _LazyRecord(Mapping[str, Any]):
    """A record whose values are fetched when the function asks for them."""

    def __init__(self, tree: Nesting, value_of: Callable[[str], Any]) -> None:
        self._tree, self._value_of = tree, value_of

    def __getitem__(self, name: str) -> Any:
        return nested(self._tree[name], self._value_of)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tree)

    def __len__(self) -> int:
        return len(self._tree)
