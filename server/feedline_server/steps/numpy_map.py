from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np

from feedline import BadDataError
from feedline_server.core.columns import copy_at, same
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.nesting import Array, MisfitError, Nesting, as_array, flatten, nested
from feedline_server.core.samples import Field, Schema, Slice
from feedline_server.core.signature import Signature
from feedline_server.steps.cache import Cache, after_random
from feedline_server.steps.code import MapStep, tried
from feedline_server.steps.draft import Draft
from feedline_server.steps.pass_through import passed_through, set_by_chance

_Record: TypeAlias = tuple[Nesting, Mapping[str, Array]]
_PROBES = 8


@definition
class NumpyMap(MapStep, name="numpy_map"):
    """Replace each record by `function(record, rng)`. The record is a dict of NumPy values, and `rng` a
    `numpy.random.Generator` that is keyed by seed, epoch and position."""

    def add_to(self, draft: Draft) -> None:
        draft.render()
        run = _Run(self, draft.tree, draft.purpose(self.name))
        if draft.following and isinstance(draft.following[0], Cache) and not draft.from_trainer:
            draft.untyped = run.for_cache
        elif not len(draft.reader):
            raise UnknownFieldError(f"what {self.what} returns depends on them")
        else:
            self._add_as_probed(draft, run)

    def _add_as_probed(self, draft: Draft, run: "_Run") -> None:
        draft.takes_rng |= self.takes_randomness()
        signature, passed, drawn = Signature(), set(draft.schema), set[str]()
        for number, (samples, record, drew) in enumerate(islice(_tried(draft, run), _PROBES)):
            try:
                signature.add(*record)
            except MisfitError as error:
                raise PipelineError(f"{self.what} on {samples.locate(samples.ids)[0]!r}: {error}") from None
            passed -= _differing({name: as_array(copy_at(samples, name, 0)) for name in passed}, record)
            if number == 0 and draft.deterministic and run.varies(samples, record):
                raise PipelineError(
                    f"{self.what} gave one sample two different results. Draw only from its second argument, `rng`; "
                    "or give the pipeline deterministic=False"
                )
            if drew or not draft.deterministic:
                draft.random_step = draft.random_step or self.what
                drawn |= _differing(
                    record[1], next(run.records(replace(samples, keys=replace(samples.keys, seed=1))))[0]
                )
        if not (inferred := signature.schema()):
            raise PipelineError(f"{self.what}: none of the samples tried is readable, so what it returns is unknown")

        schema = {
            n: _kept_open(f, draft.schema.get(n), n in passed, n in draft.box_fields) for n, f in inferred.items()
        }
        schema = self.declared(schema)
        drawn |= schema.keys() & set_by_chance(self.function) if self.takes_randomness() else set()
        stage = partial(self._apply, run, signature.nesting, schema)
        decodes = any(field.is_picture for field in draft.schema.values())  # Only then is going round it worthwhile.
        certain = passed_through(self.function, passed & draft.tree.keys()) if decodes else set()
        draft.rewrite(stage, signature.nesting, schema, passed=passed, drawn=drawn, certain=certain)

    def _apply(self, run: "_Run", nesting: Nesting, schema: Schema, samples: Slice) -> None:
        self.store(samples, nesting, schema, [record for record, _ in run.records(samples)])


class _Run:
    def __init__(self, step: NumpyMap, tree: Nesting, purpose: str) -> None:
        self._step, self._tree, self._purpose = step, tree, purpose
        self._takes_rng, self.faults = step.takes_randomness(), step.faults()

    def records(self, samples: Slice) -> Iterator[tuple[_Record | None, bool]]:
        """For each row, its new record unless it is bad, and whether the function drew."""
        for row, seed in enumerate(samples.keys.seeds(self._purpose).tolist()):
            if row in samples.bad:
                yield None, False
                continue
            rng = np.random.Generator(np.random.PCG64(seed)) if self._takes_rng else None
            record, before = nested(self._tree, partial(copy_at, samples, row=row)), rng and rng.bit_generator.state
            try:
                result = self._step.function(record, rng) if rng else self._step.function(record)
            except (Exception, SystemExit) as error:
                self.faults.meet(samples, row, error)
                yield None, False
                continue
            try:
                # Copied, since a function may hand out one buffer again and again.
                flat = flatten(result, lambda value: as_array(value).copy())
            except MisfitError as error:
                key = samples.locate(samples.ids[[row]])[0]
                raise BadDataError(f"what {self._step.what} returned for {key!r} cannot be served: {error}") from None
            drew = before != (rng and rng.bit_generator.state)
            if drew and samples.kept_by is not None:
                raise after_random(samples.kept_by, self._step.what)
            yield flat, drew

    def for_cache(self, samples: Slice) -> Iterator[_Record | None]:
        for row, (record, _) in enumerate(self.records(samples)):
            if record is not None and samples.ids[row] == 0 and self.varies(samples, record):
                raise after_random("the cache step", self._step.what)
            yield record

    def varies(self, samples: Slice, record: _Record) -> bool:
        """Whether the first row comes out as something else the second time."""
        return bool(_differing(record[1], next(self.records(samples))[0]))


def _tried(draft: Draft, run: _Run) -> Iterator[tuple[Slice, _Record, bool]]:
    def attempt(samples: Slice) -> tuple[Slice, _Record, bool] | None:
        record, drew = next(run.records(samples))
        return None if record is None else (samples, record, drew)

    return tried(draft, (_PROBES, 8 * _PROBES), attempt)


def _differing(values: Mapping[str, Array], record: _Record | None) -> set[str]:
    return {name for name, value in values.items() if not same(value, record[1].get(name) if record else None)}


def _kept_open(new: Field, old: Field | None, passed: bool, per_box: bool) -> Field:
    """What varied before the step may be alike in a few samples by chance."""
    if old is not None and passed:
        return Field(old.dtype, old.shape, longest=old.longest)
    if old is not None and per_box and new.shape:
        return replace(old, kind="data") if new.shape == (0,) else replace(new, shape=(None, *new.shape[1:]))
    if old is not None and old.is_picture and old.ragged and len(new.shape) == len(old.shape):
        return replace(new, shape=tuple(was and size for was, size in zip(old.shape, new.shape, strict=True)))
    return new
