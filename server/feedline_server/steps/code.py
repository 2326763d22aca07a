"""Defines the base classes of the steps that call a user's function."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar, Literal, TypeVar

from feedline import BadDataError
from feedline._protocol.arguments import unknown
from feedline_server.core.columns import fits, set_column
from feedline_server.core.definition import Count, Function, definition, describe
from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import Array, MisfitError, ObservedSchema, dtype_of
from feedline_server.core.samples import Field, Schema, Slice
from feedline_server.host.deadlines import Patience, as_for_trainer
from feedline_server.sources.context import Context
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder, Record
from feedline_server.user_code.faults import HungSampleError, UserErrorHandler, key_at
from feedline_server.user_code.identity import name_of
from feedline_server.user_code.in_threads import ThreadedCode, within_deadline
from feedline_server.user_code.isolation import IsolatedFunction
from feedline_server.user_code.worker_main import Role

_T = TypeVar("_T")
_MOST_HANGS = 2  # Each costs the start a whole deadline.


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

    def threaded(self, context: Context) -> ThreadedCode:
        """Gives a deadline to the calls of a function that has to stay in this process."""
        return ThreadedCode(self.what, Patience(context.shared.isolation.timeout))

    def in_time(self, trace: Callable[[], _T], context: Context) -> _T:
        return within_deadline(f"tracing {self.what}", trace, context.shared.isolation.timeout)

    def takes_randomness(self, after: int = 1) -> bool:
        """Tells whether the function takes a seed or a generator, as the parameter that follows `after` others."""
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
        on_error: With `fail`, an exception or a crash in the function fails the stream. With `fill`, it makes a bad
            sample, or a `Filter` leaves the sample out. A function that hangs always fails the stream.
    """

    _: KW_ONLY
    on_error: Literal["fail", "fill"] = "fail"

    def faults(self) -> UserErrorHandler:
        return UserErrorHandler(self.what, self.on_error == "fill")

    def isolated(self, builder: PipelineBuilder) -> IsolatedFunction:
        shared = builder.context.shared
        identity = shared.functions.identity(self.function, builder.context.pipeline.name)
        role: Role = "step" if builder.deterministic else "random step"
        return shared.isolation.step(self.what, self.function, identity, shared.functions.watched(self.function), role)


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
        """Applies `shapes` to the fields that were inferred."""
        for name, shape in (self.shapes or {}).items():
            if name not in schema:
                raise PipelineError(f"{self.what}: shapes: {unknown('field', name, schema)}")
            schema = schema | {name: replace(schema[name], shape=tuple(shape))}
        return schema

    def try_on_samples(
        self,
        builder: PipelineBuilder,
        counts: tuple[int, int],
        attempt: Callable[[Slice], Record | None],
        observed: ObservedSchema,
    ) -> Iterator[tuple[Slice, Record]]:
        """Yields a few samples with the record that `attempt` makes of each, and shows the records to `observed`.

        `counts` are the number of samples wanted, and the number to try if all of those are bad. A sample that fails
        here is left for a stream to meet, unless all of them fail.
        """
        failure, found, hangs = None, 0, 0
        for count in counts:
            for samples in builder.probes(builder.schema, count):
                try:
                    with as_for_trainer():
                        if (record := attempt(samples)) is None:
                            continue
                    observed.add(*record)
                except BadDataError as error:
                    failure = failure or str(error)
                    if (hangs := hangs + isinstance(error, HungSampleError)) == _MOST_HANGS and not found:
                        raise PipelineError(str(error)) from None
                    continue
                except MisfitError as error:
                    raise PipelineError(f"{self.what} on {key_at(samples, 0)!r}: {error}") from None
                yield samples, record
                if (found := found + 1) == counts[0]:
                    return
            if found:
                return
            if failure is not None:
                raise PipelineError(failure)
        raise PipelineError(f"{self.what}: none of the samples tried is readable, so what it returns is unknown")

    def store(self, samples: Slice, name: str, field: Field, values: Sequence[Array | None]) -> None:
        """Sets a column to the function's value for each row, or None for a bad one. The values must fit `field`."""
        for row, value in enumerate(values):
            if value is None:
                continue
            dtype = dtype_of(value)
            typed = dtype == field.dtype or not value.size or (dtype.kind in "biu" and field.dtype.kind == "f")
            if not typed or not fits(value, field):
                advice = f'If it varies, say so: shapes={{"{name}": {[None] * value.ndim}}}' if typed else "Cast it"
                raise BadDataError(
                    f'{self.what} gave the sample {key_at(samples, row)!r} the field "{name}" as '
                    f"{Field(dtype, value.shape).spec(name)}, not as {field.spec(name)}. {advice}"
                )
        set_column(samples, name, field, values)
