"""How a step learns from the data at start-up, or takes over what it has learned in another pipeline."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Slice
from feedline_server.core.selection import as_list
from feedline_server.steps.builder import PipelineBuilder


def default_fields(builder: PipelineBuilder, step: str, fit_from: str | None, suitable: Collection[str]) -> list[str]:
    """Choose the fields for a fitted step that names none.

    A step that takes from another pipeline uses the fields that were fitted there, since a column of codes may be
    text in one file and numbers in the next.
    """
    if (other := _origin(builder, step, fit_from)) is not None and step in (theirs := builder.others.fitted_in(other)):
        later = [getattr(each, "fields", None) for each in builder.following if getattr(each, "name", "") == step]
        named = [name for each in later for name in (as_list(each or ()))]
        suitable = [name for name in theirs[step] if name not in builder.fitted.get(step, ())]
        suitable = [name for name in suitable if not any(fnmatchcase(name, each) for each in named)]
        if fit_from is not None and (absent := [name for name in suitable if name not in builder.schema]):
            raise UnknownFieldError(f'{step}: there is no field "{absent[0]}", which "{fit_from}" was fitted on')
    labels = set(builder.labels)
    return [name for name in suitable if name in builder.schema and name not in labels]


def fit(
    builder: PipelineBuilder,
    step: str,
    names: Collection[str],
    fit_from: str | None,
    learn: Callable[[Iterator[Slice]], Mapping[str, Any]],
    agree: Callable[[Mapping[str, Any], Mapping[str, Any]], bool] = operator.eq,
) -> Mapping[str, Any]:
    """Get what a step needs to know of each field, from another pipeline or from this one's samples.

    Args:
        learn: Fits the step on all samples.
        agree: Says whether the samples come out alike under their own fit and under the one that was taken.
    """
    if repeated := set(names).intersection(builder.fitted.get(step, ())):
        raise PipelineError(f'{step}: "{min(repeated)}" is in two such steps')
    if (other := _origin(builder, step, fit_from)) is not None:
        theirs = builder.others.fitted_in(other).get(step, {})
        if absent := [name for name in names if name not in theirs]:
            raise PipelineError(
                f'{step}: the pipeline "{other}" has no such step for "{absent[0]}". Leave that out of `fields`; or, '
                f"to fit on this pipeline's own samples, set `fit_from: {builder.context.pipeline.name}`"
            )
        learned: Mapping[str, Any] = {name: theirs[name] for name in names}
        if fit_from is not None:
            builder.others.named.append(fit_from)
        elif not builder.from_trainer and not agree(learn(builder.scan(names, f"Fitting {step}")), learned):
            aspect = f"values after {step}"
            builder.others.taken[aspect] = digest_of_value([builder.others.taken.get(aspect), learned])
    elif builder.from_trainer:
        raise PipelineError(f"{step}: there are no samples to fit on; name another pipeline under `fit_from`")
    else:
        learned = learn(builder.scan(names, f"Fitting {step}"))
    builder.fitted.setdefault(step, {}).update(learned)
    return learned


def _origin(builder: PipelineBuilder, step: str, fit_from: str | None) -> str | None:
    """Name the other pipeline that a step takes from: its `fit_from`, or the training pipeline if that has the step."""
    if fit_from is None:
        return (
            builder.others.training
            if builder.others.training is not None and step in builder.others.fitted_in(builder.others.training)
            else None
        )
    return None if fit_from == builder.context.pipeline.name else fit_from
