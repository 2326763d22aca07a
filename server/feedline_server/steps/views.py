"""Several views of each image, from a single decode."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, ClassVar

import pydantic

from feedline import BadDataError
from feedline_server.core.columns import first_difference
from feedline_server.core.definition import Count, build, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest
from feedline_server.core.samples import Column, Slice
from feedline_server.sources.base import Context
from feedline_server.steps import Cache, Categorical, DecodeImage, Filter, Standardize
from feedline_server.steps.base import Step, finish_grey
from feedline_server.steps.branching import branch_off, rejoin, view_name
from feedline_server.steps.declaring import declare_waiting
from feedline_server.steps.draft import Draft
from feedline_server.steps.stages import Rewrite, Stage, route
from feedline_server.steps.step_lists import AnyStep

MOST_VIEWS = 256


@definition
class View:
    """What is done to make one view, or `count` of them that differ in their draws."""

    steps: Sequence[AnyStep] = ()
    _: KW_ONLY
    count: Annotated[Count, pydantic.Field(ge=1)] = 1

    def __post_init__(self) -> None:
        for step in self.steps:
            if isinstance(step, Cache | Categorical | DecodeImage | Filter | Standardize | Views):
                raise ValueError(f"{step.name} cannot be a step of one view. Put it before `views`")


def _view(value: object) -> View:
    return build(View, {"steps": value} if isinstance(value, list | tuple) else value)


@definition
class Views(Step, name="views"):
    """Make each image a tuple of views. Masks, boxes and whatever else the views' steps change become tuples too.

    Each view is a `View`, or just a list of steps. Its draws are independent of those of every other.
    """

    needs_rgb: ClassVar[bool] = True

    views: Sequence[Annotated[View | Sequence[Step], pydantic.PlainValidator(_view)]]

    def __post_init__(self) -> None:
        if not 1 <= sum(view.count for view in self._views) <= MOST_VIEWS:
            raise ValueError(f"there must be from 1 to {MOST_VIEWS} views")

    @property
    def _views(self) -> list[View]:
        return [*map(_view, self.views)]

    def recipe(self, context: Context) -> dict[str, Any]:
        views = [[view.count, [step.recipe(context) for step in view.steps]] for view in self._views]
        return {"steps": [self.name, views]}

    def add_to(self, draft: Draft) -> None:
        if draft.has_views:
            raise PipelineError("views: a pipeline can have this step only once")
        if draft.stranded is not None:
            raise PipelineError(
                f'views: a step before it has made "{draft.stranded}" something other than uint8 pixels. '
                "Put that step after `views`, or within each view"
            )
        draft.find_image()
        draft.render()
        if not any(field.is_picture for field in draft.schema.values()):
            raise PipelineError("views: no field is an image. Begin with `decode_image`")

        forks = [_fork(draft, view) for view in self._views]
        changed = _moving(draft).union(*(fork.made | _moving(fork) for fork in forks))
        for number, fork in enumerate(forks):
            if absent := changed - fork.schema.keys():
                raise PipelineError(f'views[{number}] has no field "{min(absent)}". All views must have the same')
        own = [name for name in forks[0].schema if name in changed]

        branches: list[_Branch] = []
        views: list[Draft] = []
        for number, (view, fork) in enumerate(zip(self._views, forks, strict=True)):
            # Keyed by their entry and their place in it, so that a greater count moves no view that was there.
            branches += (_Branch(f"view {number} {n}", fork.stages[len(draft.stages) :]) for n in range(view.count))
            views += [fork] * view.count
        inputs = frozenset().union(*(route(branch.stages, own, shortest=False).fields for branch in branches))
        stage = _Branches(branches, own, inputs & draft.schema.keys())
        if any(isinstance(each, Rewrite) for branch in branches for each in branch.stages):
            # Users' code gets every field.
            draft.stages.append(Rewrite(stage, frozenset(draft.schema), frozenset(draft.schema.keys() - changed)))
        else:
            draft.stages.append(stage)
        rejoin(draft, views, own)


def _moving(draft: Draft) -> set[str]:
    return draft.box_fields | {name for name, field in draft.schema.items() if field.is_picture}


def _fork(draft: Draft, view: View) -> Draft:
    fork = branch_off(draft)
    fork.following = view.steps
    finish_grey(fork)
    for number, step in enumerate(view.steps):
        fork.following = view.steps[number + 1 :]
        step.add_to(fork)
        finish_grey(fork)
        declare_waiting(fork)
    fork.render(final=True)
    return fork


@dataclass(frozen=True)
class _Branch:
    purpose: str
    stages: Sequence[Stage]

    def run(self, samples: Slice, destination: Mapping[str, Any]) -> Slice:
        """On a slice of its own, with the same bad rows. Its seed is derived, so any step draws anew in each view."""
        seed = int(digest(f"{samples.keys.seed} {self.purpose}".encode())[:15], 16)
        view = replace(
            samples,
            keys=replace(samples.keys, seed=seed),
            fields=dict(samples.fields),
            lengths=dict(samples.lengths),
            destination=dict(destination),
            seek_indexes={},
        )
        for stage in self.stages:
            stage(view)
        return view


@dataclass(frozen=True)
class _Branches:
    branches: Sequence[_Branch]
    own: Sequence[str]
    """The fields that each view has for itself."""
    inputs: frozenset[str]

    def needs(self, wanted: set[str]) -> set[str]:
        made = {view_name(name, number) for name in self.own for number in range(len(self.branches))}
        return wanted if wanted.isdisjoint(made) else wanted - made | self.inputs

    def __call__(self, samples: Slice) -> None:
        if not samples.fields.keys() >= self.inputs:
            return
        fields: dict[str, Column] = {}
        lengths: dict[str, Column] = {}
        for number, branch in enumerate(self.branches):
            names = {name: view_name(name, number) for name in self.own}
            rows = {name: samples.destination.pop(new) for name, new in names.items() if new in samples.destination}
            view = branch.run(samples, rows)
            self._check_shared(samples, view)
            fields |= {new: view.fields[name] for name, new in names.items()}
            lengths |= {new: view.lengths[name] for name, new in names.items() if name in view.lengths}
        samples.fields = {name: column for name, column in samples.fields.items() if name not in self.own} | fields
        samples.lengths = {name: column for name, column in samples.lengths.items() if name not in self.own} | lengths

    def _check_shared(self, samples: Slice, view: Slice) -> None:
        """Which fields users' code changes is known from a few samples, and a rare change must not be lost."""
        for name in samples.fields:
            shared = name in view.fields and name not in self.own
            if shared and (row := first_difference(samples, view, name)) is not None:
                raise BadDataError(
                    f'views: the code of a view changed "{name}" of {samples.locate(samples.ids[[row]])[0]!r}. It left '
                    "that field alone in the samples tried at start-up, so all views share it. Have the code return "
                    "it under a new name, which each view gets for itself"
                )
