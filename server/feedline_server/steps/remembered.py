"""Keeps what passes through a pipeline's stages have found, for later starts."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from feedline_server.core.definition import describe
from feedline_server.core.samples import Slice
from feedline_server.sources.remembered import Remembered
from feedline_server.steps.builder import PipelineBuilder

_T = TypeVar("_T")


def remembered_after_steps(builder: PipelineBuilder, *, possible: bool) -> Remembered:
    """Answer questions about the samples as they are after the steps so far."""
    if not possible or builder.from_trainer:
        return Remembered(builder.source, builder.reader, builder.context, possible=False)
    steps = [builder.history, builder.fitted, describe(sorted(builder.options.items()))]
    return Remembered(builder.source, builder.reader, builder.context, [steps, repr(builder.schema), builder.labels])


def scanned(
    builder: PipelineBuilder,
    names: Collection[str],
    purpose: str,
    find: Callable[[Iterator[Slice]], _T],
    options: object = None,
) -> _T:
    """Give the JSON value that `find` makes of all samples. `options` is whatever else than the steps it goes by."""
    plan = builder.plan(names, shortest=True)
    is_data = all(name in builder.reader.schema and builder.reader.schema[name].kind == "data" for name in plan.fields)
    is_plain = is_data and not (plan.runs_code or plan.decodes)
    what = f"what {builder.context.pipeline.name} found by {purpose[0].lower()}{purpose[1:]}"
    question = [sorted(names), len(builder.history), options]
    return remembered_after_steps(builder, possible=is_plain).value(
        what, question, lambda: find(builder.scan(names, purpose))
    )
