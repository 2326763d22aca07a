"""The step that runs a user's Python function on each record."""

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FunctionType

import numpy as np

from feedline import BadDataError
from feedline_server.core.allowance import reserve
from feedline_server.core.columns import copy_at, same
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.nesting import Array, Nesting, ObservedSchema, as_array, dtype_of
from feedline_server.core.samples import Field, Schema, Slice
from feedline_server.steps.builder import PipelineBuilder, Record
from feedline_server.steps.cache import Cache, after_random
from feedline_server.steps.code import MapStep
from feedline_server.user_code.calls import Supervision
from feedline_server.user_code.code_text import definition_of
from feedline_server.user_code.faults import CallFailedError, key_at
from feedline_server.user_code.isolation import IsolatedFunction
from feedline_server.user_code.records import Columns, Mapped, MapRecords, Results

_PROBES = 8, 64
_HELD_BYTES = 16 << 20  # Records on their way into a cache are made so many bytes at a time.


@definition
class NumpyMap(MapStep, name="numpy_map"):
    """Replaces each sample with what a Python function returns.

    The function runs in worker processes, so it uses every core, and a hang or a crash fails only one stream.

    Attributes:
        function: Is called as `function(record, rng)`, with a dict of NumPy values and a `numpy.random.Generator`
            that is keyed by seed, epoch and position. The second parameter may be left out.
    """

    def add_to(self, builder: PipelineBuilder) -> None:
        builder.decode()
        run = _NumpyRunner(self, self.isolated(builder), builder.tree, builder.draws.purpose(self.name))
        if builder.following and isinstance(builder.following[0], Cache) and not builder.from_trainer:
            builder.records_for_cache = run.for_cache
        elif not len(builder.reader):
            raise UnknownFieldError(f"what {self.what} returns depends on them")
        else:
            self._add_as_probed(builder, run)
        builder.notes += run.function.notes

    def _add_as_probed(self, builder: PipelineBuilder, run: "_NumpyRunner") -> None:
        """Adds the stage, with the fields and the draws that the function shows on a few samples."""
        builder.draws.gives_rng |= self.takes_randomness()
        observed, passed, drawn = ObservedSchema(), set(builder.schema), set[str]()
        for number, (samples, record) in enumerate(self.try_on_samples(builder, _PROBES, run.first_record, observed)):
            passed -= _differing({name: as_array(copy_at(samples, name, 0)) for name in passed}, record)
            if number == 0 and builder.deterministic and _differing(record[1], run.first_record(samples)):
                raise PipelineError(
                    f"{self.what} gave one sample two different results. Draw only from its second argument, `rng`; "
                    "or give the pipeline deterministic=False"
                )
            if run.has_drawn or not builder.deterministic:
                builder.draws.add_step(self.what)
                drawn |= _differing(record[1], run.first_record(replace(samples, keys=replace(samples.keys, seed=1))))

        schema = {
            name: _kept_open(field, builder.schema.get(name), name in passed, name in builder.box_fields)
            for name, field in observed.schema().items()
        }
        schema = self.declared(schema)
        drawn |= schema.keys() & set_by_chance(self.function) if self.takes_randomness() else set()
        stage = partial(self._apply, run, observed.nesting, schema)
        # Going round the function is worthwhile only if that spares decoding.
        decodes = builder.sounds or any(field.is_picture for field in builder.schema.values())
        certain = passed_through(self.function, passed & builder.tree.keys()) if decodes else set()
        builder.add_code_stage(stage, observed.nesting, schema, passed=passed, drawn=drawn, certain=certain)

    def _apply(self, run: "_NumpyRunner", nesting: Nesting, schema: Schema, samples: Slice) -> None:
        with run.mapped(samples, range(len(samples))) as mapped:
            for results in mapped.results:
                if results.nesting != nesting:
                    raise BadDataError(
                        f"{self.what} gave the sample {key_at(samples, results.rows[0])!r} the fields "
                        f"{', '.join(results.values)}, and the first samples {', '.join(schema)}"
                    )
            samples.fields, samples.lengths = {}, {}
            for name, field in schema.items():
                self._store_results(samples, name, field, mapped.results)

    def _store_results(self, samples: Slice, name: str, field: Field, all_results: Sequence[Results]) -> None:
        values = all_results[0].values[name] if len(all_results) == 1 and not samples.bad else None
        if isinstance(values, np.ndarray) and (dtype_of(values), values.shape[1:]) == (field.dtype, field.shape):
            samples.allocate(name, values.shape[1:], values.dtype)[...] = values
            return
        by_row: list[Array | None] = [None] * len(samples)
        for results in all_results:
            for index, row in enumerate(results.rows):
                by_row[row] = results.at(name, index)
        if field.ragged:  # Such a column holds the arrays themselves.
            reserve(sum(value.nbytes for value in by_row if value is not None))
            by_row = [None if value is None else value.copy() for value in by_row]
        self.store(samples, name, field, by_row)


class _NumpyRunner:
    """Calls a step's function on the rows of slices, and notes whether it has ever drawn from its `rng`."""

    def __init__(self, step: NumpyMap, function: IsolatedFunction, tree: Nesting, purpose: str) -> None:
        self.function, self._tree, self._purpose = function, tree, purpose
        self._takes_rng, self._faults = step.takes_randomness(), step.faults()
        self.has_drawn = False

    @contextmanager
    def mapped(self, samples: Slice, among: range, most_bytes: int | None = None) -> Iterator[Mapped]:
        """Yields what the function makes of the good rows `among` some. Its arrays are valid only within the block."""
        columns, what = Columns.of(samples), self.function.what
        seeds = samples.keys.seeds(self._purpose) if self._takes_rng else None
        with ExitStack() as held:
            mapped = Mapped()
            while rows := [row for row in among if row not in samples.bad]:
                task = MapRecords(self._tree, columns, rows, seeds, self._faults.fills, most_bytes)
                supervision = Supervision(lambda done: key_at(samples, rows[done]))
                try:
                    mapped = held.enter_context(self.function.call(task, supervision, samples.ids.tobytes()))
                    break
                except CallFailedError as error:
                    self._faults.meet_end(samples, rows[error.done], error)
            self.has_drawn |= mapped.has_drawn
            if mapped.has_drawn and samples.kept_by is not None:
                raise after_random(samples.kept_by, what)
            for row, failure in mapped.failures.items():
                self._faults.meet(samples, row, failure)
            if mapped.misfit is not None:
                row, cause = mapped.misfit
                raise BadDataError(f"what {what} returned for {key_at(samples, row)!r} cannot be served: {cause}")
            yield mapped

    def records(self, samples: Slice, count: int | None = None) -> Iterator[Record | None]:
        """Yields the new record of each row, or of the first `count` rows, and None for a bad one."""
        made: dict[int, Record] = {}
        for row in range(end := count or len(samples)):
            if row not in made and row not in samples.bad:
                with self.mapped(samples, range(row, end), _HELD_BYTES) as mapped:
                    made = {
                        each: (results.nesting, {name: results.at(name, index).copy() for name in results.values})
                        for results in mapped.results
                        for index, each in enumerate(results.rows)
                    }
            yield made.pop(row, None)

    def first_record(self, samples: Slice) -> Record | None:
        return next(self.records(samples, 1))

    def for_cache(self, samples: Slice) -> Iterator[Record | None]:
        for row, record in enumerate(self.records(samples)):
            if record is not None and samples.ids[row] == 0 and _differing(record[1], self.first_record(samples)):
                raise after_random("the cache step", self.function.what)
            yield record


def _differing(values: Mapping[str, Array], record: Record | None) -> set[str]:
    return {name for name, value in values.items() if not same(value, record[1].get(name) if record else None)}


def _kept_open(new: Field, old: Field | None, passed: bool, per_box: bool) -> Field:
    """Keeps the sizes open that varied before the step, since a few samples may be alike by chance."""
    if old is not None and passed:
        return Field(old.dtype, old.shape, longest=old.longest)
    if old is not None and per_box and new.shape:
        return replace(old, kind="data") if new.shape == (0,) else replace(new, shape=(None, *new.shape[1:]))
    if old is not None and old.is_picture and old.ragged and len(new.shape) == len(old.shape):
        return replace(new, shape=tuple(was and size for was, size in zip(old.shape, new.shape, strict=True)))
    return new


def passed_through(function: object, names: Collection[str]) -> set[str]:
    """Finds, from a function's source, the names that it certainly leaves alone. Trying samples cannot show that.

    A field qualifies if every result carries it over, and the record is otherwise used only to get or set other
    fields by their literal names.
    """
    node = definition_of(function.__code__) if isinstance(function, FunctionType) else None
    if node is None or not (parameters := [*node.args.posonlyargs, *node.args.args]):
        return set()
    record, inner = parameters[0].arg, list(ast.walk(node))[1:]
    if any(isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) for each in inner):
        return set()  # Their results are not the function's.
    results = [node.body] if isinstance(node, ast.Lambda) else [n.value for n in inner if isinstance(n, ast.Return)]
    uses = {each for each in inner if isinstance(each, ast.Name) and each.id == record}
    keys = {n.value: n.slice.value for n in inner if isinstance(n, ast.Subscript) and isinstance(n.slice, ast.Constant)}

    def is_passed(name: str) -> bool:
        carriers = {_carrier(result, name) for result in results}
        return carriers <= uses and all(keys.get(use, name) != name for use in uses.difference(carriers))

    return set(filter(is_passed, names))


def _carrier(result: ast.expr | None, name: str) -> ast.Name | None:
    """Finds the variable from which a result plainly takes its field `name`."""
    match result:
        case ast.Name():
            return result
        case ast.BinOp(left, ast.BitOr(), ast.Dict(keys, values)):
            return _carrier(ast.Dict([None, *keys], [left, *values]), name)
        case ast.Dict([*_, None], [*_, spread]):
            return _carrier(spread, name)
        case ast.Dict([*keys, ast.Constant(key)], [*values, _]) if key != name:
            return _carrier(ast.Dict(keys, values), name)
        case ast.Dict([*_, ast.Constant()], [*_, ast.Subscript(ast.Name() as variable, ast.Constant(key))]):
            return variable if key == name else None
    return None


def set_by_chance(function: object) -> set[str]:
    """Finds, from a function's source, the fields that it sets to a draw from `rng`, or only if a draw says so."""
    node = definition_of(function.__code__) if isinstance(function, FunctionType) else None
    if node is None or len(parameters := [*node.args.posonlyargs, *node.args.args]) < 2:
        return set()

    def draws(part: ast.AST) -> bool:
        owners = (each.value for each in ast.walk(part) if isinstance(each, ast.Attribute))
        return any(isinstance(owner, ast.Name) and owner.id == parameters[1].arg for owner in owners)

    assignments = [each for each in ast.walk(node) if isinstance(each, ast.Assign) and draws(each.value)]
    drawn = {target.id for each in assignments for target in each.targets if isinstance(target, ast.Name)}
    names = {name for name, value in _assigned_fields(node) if draws(value)}
    for branch in (each for each in ast.walk(node) if isinstance(each, ast.If | ast.IfExp)):
        if draws(branch.test) or any(isinstance(each, ast.Name) and each.id in drawn for each in ast.walk(branch.test)):
            names |= {name for name, _ in _assigned_fields(branch)}
    return names


def _assigned_fields(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yields the fields that some code replaces by their literal names, each with its new value."""
    for each in ast.walk(node):
        match each:
            case ast.Assign([ast.Subscript(_, key)], value) | ast.AugAssign(ast.Subscript(_, key), _, value):
                pairs: list[tuple[ast.expr | None, ast.expr]] = [(key, value)]
            case ast.BinOp(_, ast.BitOr(), ast.Dict(keys, values)) | ast.Dict([None, *_] as keys, values):
                pairs = [*zip(keys, values, strict=True)]
            case _:
                continue
        yield from ((str(name.value), new) for name, new in pairs if isinstance(name, ast.Constant))
