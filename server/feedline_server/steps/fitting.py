"""How a step learns from the data at start-up, or takes over what it has learned in another pipeline."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Slice
from feedline_server.steps.draft import Draft


def default_fields(draft: Draft, step: str, fit_from: str | None, suitable: Collection[str]) -> list[str]:
    """They are those fitted in the pipeline that the step takes from, since a column of codes may be text in one file
    and numbers in the next."""
    if (other := _origin(draft, step, fit_from)) is not None and step in (theirs := draft.fitted_in(other)):
        later = [getattr(each, "fields", None) for each in draft.following if getattr(each, "name", "") == step]
        named = [name for each in later for name in ([each] if isinstance(each, str) else each or ())]
        suitable = [name for name in theirs[step] if name not in draft.fitted.get(step, ())]
        suitable = [name for name in suitable if not any(fnmatchcase(name, each) for each in named)]
        if fit_from is not None and (absent := [name for name in suitable if name not in draft.schema]):
            raise UnknownFieldError(f'{step}: there is no field "{absent[0]}", which "{fit_from}" was fitted on')
    labels = set(draft.labels)
    return [name for name in suitable if name in draft.schema and name not in labels]


def fit(
    draft: Draft,
    step: str,
    names: Collection[str],
    fit_from: str | None,
    learn: Callable[[Iterator[Slice]], Mapping[str, Any]],
    agree: Callable[[Mapping[str, Any], Mapping[str, Any]], bool] = operator.eq,
) -> Mapping[str, Any]:
    """What `step` knows of each field: from another pipeline, or by `learn`, which is given all samples. `agree`
    says whether the samples come out alike under what was learned from them and under what was taken."""
    if repeated := set(names).intersection(draft.fitted.get(step, ())):
        raise PipelineError(f'{step}: "{min(repeated)}" is in two such steps')
    if (other := _origin(draft, step, fit_from)) is not None:
        theirs = draft.fitted_in(other).get(step, {})
        if absent := [name for name in names if name not in theirs]:
            raise PipelineError(
                f'{step}: the pipeline "{other}" has no such step for "{absent[0]}". Leave that out of `fields`; or, '
                f"to fit on this pipeline's own samples, set `fit_from: {draft.context.pipeline}`"
            )
        learned: Mapping[str, Any] = {name: theirs[name] for name in names}
        if fit_from is not None:
            draft.related.append(fit_from)
        elif not draft.from_trainer and not agree(learn(draft.scan(names, f"Fitting {step}")), learned):
            aspect = f"values after {step}"
            draft.taken[aspect] = digest_of_value([draft.taken.get(aspect), learned])
    elif draft.from_trainer:
        raise PipelineError(f"{step}: there are no samples to fit on; name another pipeline under `fit_from`")
    else:
        learned = learn(draft.scan(names, f"Fitting {step}"))
    if step == "standardize":
        draft.unscaled |= dict.fromkeys(names, draft.fork())
    draft.fitted.setdefault(step, {}).update(learned)
    return learned


def _origin(draft: Draft, step: str, fit_from: str | None) -> str | None:
    """The other pipeline that a step takes from: the one that it names, or else the training one, if that has it."""
    if fit_from is None:
        return draft.training if draft.training is not None and step in draft.fitted_in(draft.training) else None
    return None if fit_from == draft.context.pipeline else fit_from
