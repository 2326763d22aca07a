"""What the steps that call a user's function have in common."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar, Literal, TypeVar

from feedline import BadDataError
from feedline._protocol.arguments import unknown
from feedline_server.core.columns import fits, set_column
from feedline_server.core.definition import Count, Function, definition, describe
from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import Array, Nesting, dtype_of
from feedline_server.core.samples import Field, Schema, Slice
from feedline_server.sources.context import Context
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder, Record
from feedline_server.user_code.faults import UserErrorHandler
from feedline_server.user_code.identity import name_of

_T = TypeVar("_T")


@definition
class Code:
    """A step or a batch step that calls a user's function.

    Attributes:
        version: Any text. Change it to renew caches when something that cannot be watched has changed, such as the
            content of a database.
    """

    name: ClassVar[str]
    function: Function
    _: KW_ONLY
    version: str | None = None

    def recipe(self, context: Context) -> dict[str, Any]:
        if context.shared.caches.keeps(self):
            context.shared.functions.watch_step(self.function, self.version, context.pipeline.name)
        code = context.shared.functions.recipe(self.function, self.version, context.pipeline.name)
        options = {name: describe(value) for name, value in vars(self).items() if name not in ("function", "version")}
        return {"steps": [self.name, options], **code}

    @property
    def what(self) -> str:
        return f"{type(self).__name__}({name_of(self.function)})"

    def takes_randomness(self, after: int = 1) -> bool:
        """Whether the function has the optional parameter for a seed or a generator, which comes `after` so many."""
        try:
            inspect.signature(self.function).bind(*["data"] * after, "randomness")
        except (TypeError, ValueError):
            return False
        last = list(inspect.signature(self.function).parameters.values())[: after + 1][-1]
        return last.default is last.empty or last.name in ("seed", "rng")


@definition
class CodeStep(Code, Step):
    """A step that calls a user's function for each sample.

    Attributes:
        on_error: With `fail`, an exception in the function fails the stream. With `fill`, it makes a bad sample, or
            a `Filter` leaves the sample out.
    """

    _: KW_ONLY
    on_error: Literal["fail", "fill"] = "fail"

    def faults(self) -> UserErrorHandler:
        return UserErrorHandler(self.what, self.on_error == "fill")


@definition
class MapStep(CodeStep):
    """A step that replaces each sample with a function's result.

    Attributes:
        shapes: The shapes of returned fields by name, with None for a size that varies, where the first few samples
            do not show them.
    """

    reshapes: ClassVar[bool] = True

    _: KW_ONLY
    shapes: Mapping[str, Sequence[Count | None]] | None = None

    def declared(self, schema: Schema) -> Schema:
        """Apply `shapes` to the fields that were inferred."""
        for name, shape in (self.shapes or {}).items():
            if name not in schema:
                raise PipelineError(f"{self.what}: shapes: {unknown('field', name, schema)}")
            schema = schema | {name: replace(schema[name], shape=tuple(shape))}
        return schema

    def store(
        self,
        samples: Slice,
        nesting: Nesting,
        schema: Schema,
        rows: Sequence[Record | None],
    ) -> None:
        """Replace the slice's fields by what the function gave for each row that is not bad."""
        for row, record in enumerate(rows):
            if record is not None and (misfit := _misfit(nesting, schema, *record)):
                raise BadDataError(f"{self.what} gave the sample {samples.locate(samples.ids[[row]])[0]!r} {misfit}")
        samples.fields, samples.lengths = {}, {}
        for name, field in schema.items():
            set_column(samples, name, field, [record and record[1][name] for record in rows])


def try_on_samples(
    builder: PipelineBuilder, counts: Sequence[int], attempt: Callable[[Slice], _T | None]
) -> Iterator[_T]:
    """Yield what `attempt` makes of a few samples. If it gives None for them all, go on to the next of `counts`.

    A sample that fails here is left for a stream to meet, unless all of them fail.
    """
    failure, any_good = None, False
    for count in counts:
        for samples in builder.probes(builder.schema, count):
            try:
                result = attempt(samples)
            except BadDataError as error:
                failure = failure or str(error)
                continue
            if result is not None:
                any_good = True
                yield result
        if any_good:
            return
        if failure is not None:
            raise PipelineError(failure)


def _misfit(nesting: Nesting, schema: Schema, given: Nesting, values: Mapping[str, Array]) -> str | None:
    """Describe how a record differs from the declared fields, if it does."""
    if given != nesting:
        return f"the fields {', '.join(values)}, and the first samples {', '.join(schema)}"
    for name, value in values.items():
        field, dtype = schema[name], dtype_of(value)
        typed = dtype == field.dtype or not value.size or (dtype.kind in "biu" and field.dtype.kind == "f")
        if not typed or not fits(value, field):
            advice = f'If it varies, say so: shapes={{"{name}": {[None] * value.ndim}}}' if typed else "Cast it"
            return f'the field "{name}" as {Field(dtype, value.shape).spec(name)}, not as {field.spec(name)}. {advice}'
    return None
