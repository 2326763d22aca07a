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
from feedline_server.sources.wrappers import Picked
from feedline_server.steps.cache import after_random
from feedline_server.steps.code import CodeStep
from feedline_server.steps.draft import Draft
from feedline_server.steps.sample_work import StepWork


@definition
class Filter(CodeStep, name="filter"):
    """Keep the samples for which `function(record)` is true. That is decided once, and kept in the cache.

    The record has NumPy values, and its pictures are only decoded if the function looks at one. A second parameter gets
    a `numpy.random.Generator` that is keyed by the sample alone.
    """

    def add_to(self, draft: Draft) -> None:
        if draft.random_step is not None:
            raise after_random(self.what, draft.random_step)
        if draft.from_trainer:
            return
        # Only the filter's own copy of the draft decodes here, so the steps around it still fuse.
        fill = _Filtering(draft.fork(), self).shelf(draft.context).fill
        if not fill.contents.whole:
            raise UnfilledError(fill)
        if not len(ids := np.flatnonzero(fill.contents.counts)):
            raise PipelineError(f"{self.what} keeps none of the {len(draft.reader):,} samples")
        draft.notes.append(f"{self.what} keeps {len(ids):,} of {len(draft.reader):,} samples")
        draft.reader = Picked(draft.reader, ids)


class _Filtering(StepWork):
    """A sample that is kept comes to one without fields. A bad one is kept, so that it stays visible."""

    often_quick = True

    def __init__(self, draft: Draft, step: Filter) -> None:
        draft.render()
        super().__init__(draft, step.what)
        self._function, self._takes_rng, self._faults = step.function, step.takes_randomness(), step.faults()
        self._tree = draft.tree
        self._pictures = {name for name, field in draft.schema.items() if field.is_picture} | draft.box_fields
        self._without_pictures = draft.route(draft.schema.keys() - self._pictures)

    def write(self, ids: Ids, pack: PackWriter) -> Iterator[None]:
        plain, decoded = self.read(ids, self._without_pictures), cache(partial(self.read, ids))

        def value(row: int, name: str) -> Any:
            samples = plain if name in plain.fields else decoded()
            if row in samples.bad:
                raise _UnreadableError
            return copy_at(samples, name, row)

        for row, key in enumerate(plain.locate(ids)):
            if row in plain.bad or self._keeps(plain, row, key, _Record(self._tree, partial(value, row))):
                pack.add({}, {})
            yield

    def _keeps(self, samples: Slice, row: int, key: str, record: "_Record") -> bool:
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
    """Passes through the user's function, whatever that catches."""


class _Record(Mapping[str, Any]):
    def __init__(self, tree: Nesting, value_of: Callable[[str], Any]) -> None:
        self._tree, self._value_of = tree, value_of

    def __getitem__(self, name: str) -> Any:
        return nested(self._tree[name], self._value_of)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tree)

    def __len__(self) -> int:
        return len(self._tree)
