"""The base class of the steps that learn from the data at start-up, or take what another pipeline has learned."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Slice
from feedline_server.core.selection import Names, as_list
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.remembered import scanned


@definition
class FittedStep(Step):
    """A step that learns something about each of its `fields`."""

    fields: Names | None = None
    _: KW_ONLY
    fit_from: str | None = None

    @abstractmethod
    def learn(self, names: list[str], blocks: Iterator[Slice]) -> Mapping[str, Any]:
        """Fit the step on all samples, and give a JSON value for each field."""

    def agree(self, own: Mapping[str, Any], taken: Mapping[str, Any]) -> bool:
        """Whether the samples come out alike under their own fit and under the one that was taken."""
        return own == taken

    def choose_fields(self, builder: PipelineBuilder, suitable: list[str]) -> list[str]:
        """Find the fields that the step names, or else choose among the `suitable` ones.

        A step that takes from another pipeline uses the fields that were fitted there, since a column of codes may be
        text in one file and numbers in the next.
        """
        step = self.name
        if self.fields is not None:
            return builder.match(self.fields, step)
        if (other := self._origin(builder)) is not None and step in (theirs := builder.others.fitted_in(other)):
            later = [each for each in builder.following if isinstance(each, FittedStep) and each.name == step]
            named = [name for each in later for name in as_list(each.fields or ())]
            suitable = [name for name in theirs[step] if name not in builder.fitted.get(step, ())]
            suitable = [name for name in suitable if not any(fnmatchcase(name, each) for each in named)]
            if self.fit_from is not None and (absent := [name for name in suitable if name not in builder.schema]):
                raise UnknownFieldError(f'{step}: there is no field "{absent[0]}", which "{other}" was fitted on')
        labels = set(builder.labels)
        return [name for name in suitable if name in builder.schema and name not in labels]

    def fit(self, builder: PipelineBuilder, names: list[str]) -> Mapping[str, Any]:
        """Get what the step needs to know of each field, from another pipeline or from this one's samples."""
        step = self.name
        if repeated := set(names).intersection(builder.fitted.get(step, ())):
            raise PipelineError(f'{step}: "{min(repeated)}" is in two such steps')

        def own() -> Mapping[str, Any]:
            found = scanned(builder, names, f"Fitting {step}", partial(self.learn, names))
            return {name: found[name] for name in names}

        if (other := self._origin(builder)) is not None:
            theirs = builder.others.fitted_in(other).get(step, {})
            if absent := [name for name in names if name not in theirs]:
                raise PipelineError(
                    f'{step}: the pipeline "{other}" has no such step for "{absent[0]}". Leave that out of `fields`; '
                    f"or, to fit on this pipeline's own samples, set `fit_from: {builder.context.pipeline.name}`"
                )
            learned: Mapping[str, Any] = {name: theirs[name] for name in names}
            if self.fit_from is not None:
                builder.others.named.append(other)
            elif not builder.from_trainer and not self.agree(own(), learned):
                aspect = f"values after {step}"
                builder.others.taken[aspect] = digest_of_value([builder.others.taken.get(aspect), learned])
        elif builder.from_trainer:
            raise PipelineError(f"{step}: there are no samples to fit on; name another pipeline under `fit_from`")
        else:
            learned = own()
        builder.fitted.setdefault(step, {}).update(learned)
        return learned

    def _origin(self, builder: PipelineBuilder) -> str | None:
        """Name the other pipeline to take from: `fit_from`, or else the training pipeline if that has such a step."""
        if self.fit_from is not None:
            return None if self.fit_from == builder.context.pipeline.name else self.fit_from
        training = builder.others.training
        return training if training is not None and self.name in builder.others.fitted_in(training) else None
