"""How a step learns from the data at start-up, or takes over what it has learned in another pipeline."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from feedline_server.errors import PipelineError, UnknownFieldError
from feedline_server.samples import Slice
from feedline_server.steps.draft import Draft


def default_fields(draft: Draft, step: str, fit_from: str | None, suitable: Collection[str]) -> list[str]:
    """With `fit_from` they are those fitted there, since a column of codes may be text in one file and numbers in
    the next."""
    if fit_from is not None and (theirs := draft.fitted_in(fit_from)) is not draft.fitted and step in theirs:
        suitable = [name for name in theirs[step] if name not in draft.fitted.get(step, ())]
        if absent := [name for name in suitable if name not in draft.schema]:
            raise UnknownFieldError(f'{step}: there is no field "{absent[0]}", which "{fit_from}" was fitted on')
    labels = set(draft.labels)
    return [name for name in suitable if name not in labels]


def fit(
    draft: Draft,
    step: str,
    names: Collection[str],
    fit_from: str | None,
    learn: Callable[[Iterator[Slice]], Mapping[str, Any]],
) -> Mapping[str, Any]:
    """What `step` knows of each field: from another pipeline, or by `learn`, which is given all samples."""
    if repeated := set(names).intersection(draft.fitted.get(step, ())):
        raise PipelineError(f'{step}: "{min(repeated)}" is in two such steps')
    if fit_from is not None and (theirs := draft.fitted_in(fit_from)) is not draft.fitted:
        if absent := [name for name in names if name not in theirs.get(step, ())]:
            raise PipelineError(f'{step}: fit_from: the pipeline "{fit_from}" has no such step for "{absent[0]}"')
        draft.related.append(fit_from)
        learned: Mapping[str, Any] = {name: theirs[step][name] for name in names}
    elif draft.from_trainer:
        raise PipelineError(f"{step}: there are no samples to fit on; name another pipeline under `fit_from`")
    else:
        learned = learn(draft.scan(names, f"Fitting {step}"))
    draft.fitted.setdefault(step, {}).update(learned)
    return learned
