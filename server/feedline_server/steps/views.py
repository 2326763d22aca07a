"""The `views` step. Each view is built on a fork of the builder, and the forks are joined again afterwards."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

import pydantic

from feedline import BadDataError
from feedline_server.core.columns import first_difference
from feedline_server.core.definition import Count, build, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest
from feedline_server.core.nesting import nested
from feedline_server.core.samples import Column, Slice
from feedline_server.sources.context import Context
from feedline_server.steps.aspect_buckets import AspectBuckets
from feedline_server.steps.base import AnyStep, Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.cache import Cache
from feedline_server.steps.declaring import declare_fields
from feedline_server.steps.decode_audio import DecodeAudio
from feedline_server.steps.decode_image import DecodeImage
from feedline_server.steps.filter import Filter
from feedline_server.steps.fitting import FittedStep
from feedline_server.steps.image_steps import finish_grey, no_image, require_pixels
from feedline_server.steps.stages import CodeStage, Stage, plan_stages

MOST_VIEWS = 256


@definition
class View:
    """One entry of `views`.

    Attributes:
        steps: The steps that make the view. They cannot be `decode_image`, `decode_audio`, `cache`, `filter`,
            `categorical`, `standardize`, `aspect_buckets` or `views`.
        count: How many such views to make, each with draws of its own.
    """

    steps: Sequence[AnyStep] = ()
    _: KW_ONLY
    count: Annotated[Count, pydantic.Field(ge=1)] = 1

    def __post_init__(self) -> None:
        for step in self.steps:
            if isinstance(step, AspectBuckets | Cache | DecodeAudio | DecodeImage | Filter | FittedStep | Views):
                raise ValueError(f"{step.name} cannot be a step of one view. Put it before `views`")


def _view(value: object) -> View:
    return build(View, {"steps": value} if isinstance(value, list | tuple) else value)


@definition
class Views(Step, name="views"):
    """Decode each image once, and make it a tuple of views with independent draws.

    The views are named `image.0`, `image.1` and so on. Masks, boxes and whatever else the views change become tuples
    too. Later steps act on all views with one draw.

    Attributes:
        views: For each kind of view, a `View` or just a list of steps. There can be up to 256 views.
    """

    needs_rgb = True

    views: Sequence[Annotated[View | Sequence[Step], pydantic.PlainValidator(_view)]]

    def __post_init__(self) -> None:
        if not 1 <= sum(view.count for view in self.entries) <= MOST_VIEWS:
            raise ValueError(f"there must be from 1 to {MOST_VIEWS} views")

    @property
    def entries(self) -> list[View]:
        return [*map(_view, self.views)]

    def recipe(self, context: Context) -> dict[str, Any]:
        views = [[view.count, [step.recipe(context) for step in view.steps]] for view in self.entries]
        return {"steps": [self.name, views]}

    def add_to(self, builder: PipelineBuilder) -> None:
        if builder.images.has_views:
            raise PipelineError("views: a pipeline can have this step only once")
        require_pixels(builder, self.name, "Put that step after `views`, or within each view")
        builder.decode()
        if not builder.fields_of_kind("image", "mask"):
            raise no_image(self.name)

        forks = [_build_view(builder, view) for view in self.entries]
        changed = builder.moving_fields.union(*(fork.computed | fork.moving_fields for fork in forks))
        for number, fork in enumerate(forks):
            if absent := changed - fork.schema.keys():
                raise PipelineError(f'views[{number}] has no field "{min(absent)}". All views must have the same')
        own = [name for name in forks[0].schema if name in changed]

        per_view: list[_OneView] = []
        views: list[PipelineBuilder] = []
        for number, (view, fork) in enumerate(zip(self.entries, forks, strict=True)):
            # Draws are keyed by the entry and the place in it, so that a greater count changes no existing view.
            per_view += (_OneView(f"view {number} {n}", fork.stages[len(builder.stages) :]) for n in range(view.count))
            views += [fork] * view.count
        inputs = frozenset().union(*(plan_stages(one_view.stages, own, shortest=False).fields for one_view in per_view))
        stage: Stage = _ViewsStage(per_view, own, inputs & builder.schema.keys())
        if any(isinstance(each, CodeStage) for one_view in per_view for each in one_view.stages):
            fields = frozenset(builder.schema)  # Users' code gets every field.
            stage = CodeStage(stage, fields, passed=fields - changed)
        builder.stages.append(stage)
        _join_views(builder, views, own)


def _build_view(builder: PipelineBuilder, view: View) -> PipelineBuilder:
    fork = builder.fork()
    fork.computed, fork.notes, fork.draws.counts = set(), [], {}
    fork.images.decoded = set()  # Each view gets its own copy of each picture, which its stages may change in place.
    fork.shared_stages, fork.following = len(builder.stages), view.steps
    finish_grey(fork)
    for number, step in enumerate(view.steps):
        fork.following = view.steps[number + 1 :]
        step.add_to(fork)
        finish_grey(fork)
        declare_fields(fork)
    fork.decode(final=True)
    return fork


@dataclass(frozen=True)
class _OneView:
    purpose: str
    stages: Sequence[Stage]

    def run(self, samples: Slice, destination: Mapping[str, Any]) -> Slice:
        """Make the view on a slice of its own, which shares the bad rows. A derived seed gives it other draws."""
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
class _ViewsStage:
    per_view: Sequence[_OneView]
    own: Sequence[str]
    """The fields that each view has for itself."""
    inputs: frozenset[str]

    def needs(self, wanted: set[str]) -> set[str]:
        made = {_member_name(name, number) for name in self.own for number in range(len(self.per_view))}
        return wanted if wanted.isdisjoint(made) else wanted - made | self.inputs

    def __call__(self, samples: Slice) -> None:
        if not samples.fields.keys() >= self.inputs:
            return
        fields: dict[str, Column] = {}
        lengths: dict[str, Column] = {}
        for number, one_view in enumerate(self.per_view):
            names = {name: _member_name(name, number) for name in self.own}
            rows = {name: samples.destination.pop(new) for name, new in names.items() if new in samples.destination}
            view = one_view.run(samples, rows)
            self._check_shared(samples, view)
            fields |= {new: view.fields[name] for name, new in names.items()}
            lengths |= {new: view.lengths[name] for name, new in names.items() if name in view.lengths}
        samples.fields = {name: column for name, column in samples.fields.items() if name not in self.own} | fields
        samples.lengths = {name: column for name, column in samples.lengths.items() if name not in self.own} | lengths

    def _check_shared(self, samples: Slice, view: Slice) -> None:
        """Fail if a view's code has changed a shared field. A few samples at start-up can miss a rare change."""
        for name in samples.fields:
            shared = name in view.fields and name not in self.own
            if shared and (row := first_difference(samples, view, name)) is not None:
                raise BadDataError(
                    f'views: the code of a view changed "{name}" of {samples.locate(samples.ids[[row]])[0]!r}. It left '
                    "that field alone in the samples tried at start-up, so all views share it. Have the code return "
                    "it under a new name, which each view gets for itself"
                )


def _member_name(name: str, number: int) -> str:
    """Name a field of one view, as a member of a tuple from users' code would be named."""
    return f"{name}.{number}"


def _join_views(builder: PipelineBuilder, views: Sequence[PipelineBuilder], names: Sequence[str]) -> None:
    """Update the builder for the stage that has made each of these fields a tuple, with a member from each view."""
    members = {name: tuple(_member_name(name, number) for number in range(len(views))) for name in names}
    if taken := builder.schema.keys() & set().union(*members.values()):
        raise PipelineError(f'views: there already is a field "{min(taken)}"')
    tree = builder.tree | {name: name for name in names if name not in builder.schema}
    builder.nesting = nested(tree, lambda name: members.get(name, name))
    builder.schema = {name: field for name, field in builder.schema.items() if name not in members}
    builder.boxes.per_box, builder.images.has_views = {}, True
    for number, view in enumerate(views):
        new = {name: members[name][number] for name in names}
        builder.schema |= {new[name]: view.schema[name] for name in names}
        builder.options |= {new[name]: view.options[name] for name in names if name in view.options}
        for name, others in view.boxes.per_box.items():
            builder.boxes.per_box[new[name]] = tuple(new[other] for other in others)
        builder.images.decoded |= {new[name] for name in view.images.decoded}
        builder.images.converted |= {new[name] for name in names if name in view.images.converted}
        for pattern in builder.pending_options.keys() - view.pending_options.keys():
            del builder.pending_options[pattern]
        builder.unmoved = builder.unmoved.with_view(view.unmoved, new)
        builder.computed |= set(new.values())
        builder.draws.fields |= set(new.values()) if view.draws.first_step else set()
        builder.notes += (note for note in view.notes if note not in builder.notes)
        if view.draws.first_step:
            builder.draws.add_step(view.draws.first_step)
        builder.images.no_longer_pixels = builder.images.no_longer_pixels or view.images.no_longer_pixels
    if builder.boxes.per_box:
        builder.boxes.frozen_because = "Each view has boxes of its own, so put such steps before `views` or within them"
