"""What a `PipelineBuilder` keeps track of while steps are added, with one class for each concern."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Schema
from feedline_server.sources.base import Source
from feedline_server.steps.stages.geometry import GeometricTransform
from feedline_server.storage import Location

Fitted: TypeAlias = dict[str, dict[str, Any]]
"""What steps have learned from the data, by step and then by field."""

RANDOM_SOURCE = "the source"


@dataclass
class ImageState:
    """How far the pictures, which are the images and the masks, have been decoded and converted."""

    pending: list[tuple[GeometricTransform, str]] = field(default_factory=list)
    """The geometric steps that are in no stage yet, each with the purpose that keys its draws."""
    decoded: set[str] = field(default_factory=set)
    """The pictures that are pixels of one size, ready to be sent."""
    scaled: set[str] = field(default_factory=set)
    """The images that may be decoded at a reduced size."""
    file_roots: dict[str, Location | None] = field(default_factory=dict)
    """The pictures that are still file names, each with the folder that a step gave for it."""
    converted: set[str] = field(default_factory=set)
    """The images that are no longer RGB bytes, and so count as data."""
    no_longer_pixels: str | None = None
    """A picture that a step has turned into something else. No step can crop or recolour after that."""
    grey: bool = False
    """Whether the images are to end with one channel. Until then they have three equal ones."""
    has_views: bool = False
    bucketed: bool = False
    """Whether the pictures have gone through `aspect_buckets`, so that they are of one size only within a batch."""
    uses_kernel: bool = False
    """Whether the image kernel has a part in the output."""


@dataclass
class BoxState:
    """Which fields hold boxes, and whether steps can still move them."""

    per_box: dict[str, tuple[str, ...]]
    """For each field of boxes, the fields that have one value for each box."""
    awaiting_image: dict[str, bool]
    """The boxes that have not been clipped to their image yet, and whether each is normalized."""
    frozen_because: str | None = None
    """The advice for a step that tries to move the boxes, once that is no longer possible."""

    @classmethod
    def of(cls, schema: Schema) -> "BoxState":
        per_box = {
            name: tuple(other for other, f in schema.items() if other != name and f.objects == boxes.objects != "")
            for name, boxes in schema.items()
            if boxes.kind == "boxes"
        }
        return cls(per_box, dict.fromkeys(per_box, False))

    def narrow_to(self, schema: Schema) -> None:
        """Forget the fields that users' code has dropped, or has made something other than a list."""
        lists = {name for name, field in schema.items() if field.shape and not field.ragged}
        self.per_box = {n: tuple(filter(lists.__contains__, self.per_box[n])) for n in self.per_box if n in schema}
        self.awaiting_image = {name: normalized for name, normalized in self.awaiting_image.items() if name in schema}


@dataclass
class DrawState:
    """Which steps draw at random, and which fields depend on their draws."""

    first_step: str | None = None
    """The first step that draws, or `RANDOM_SOURCE` if only the source does."""
    fields: set[str] = field(default_factory=set)
    """The boxes, and the fields made by users' code, that depend on a draw."""
    gives_rng: bool = False
    """Whether users' Python is given a generator, which it may use for rare samples only."""
    counts: dict[str, int] = field(default_factory=dict)
    """For each kind of step, how many have asked for a purpose."""

    @property
    def possible(self) -> bool:
        return self.first_step is not None or self.gives_rng

    def add_step(self, step: str) -> None:
        if self.first_step in (None, RANDOM_SOURCE):
            self.first_step = step

    def purpose(self, step: str) -> str:
        """Give the key for a new step's draws. It counts only steps of that kind, so adding another moves no crop."""
        self.counts[step] = self.counts.get(step, 0) + 1
        return f"{step} {self.counts[step] - 1}"


@dataclass
class RelatedPipelines:
    """The other pipelines that feed the same model, and what this pipeline has taken from them."""

    fitted_in: Callable[[str], Fitted]
    """Gives what a pipeline has fitted, by its name."""
    training: str | None
    """The pipeline that this one is held out from."""
    named: list[str]
    """The pipelines that this one names under `classes_from` or `fit_from`."""
    training_source: Source | None = None
    """The training split that lies beside a held-out one, if no pipeline serves it."""
    taken: dict[str, str] = field(default_factory=dict)
    """Digests of what was taken from the training pipeline unasked and changes the samples, by fingerprint aspect."""


@dataclass(frozen=True)
class UnmovedFields:
    """Tracks the fields that may belong to an image, and yet would stay as they are while the image moves."""

    missed: Mapping[str, bool] = field(default_factory=dict)
    """The fields that were plain data when the image was moved, and whether that move depended on a draw."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The fields that users' code seems to have made of boxes, their values or masks, each with its old name."""

    def after_move(self, step: str, schema: Schema, box_fields: Collection[str], *, drawn: bool) -> "UnmovedFields":
        """Record a step that moves the image, and refuse it if renamed boxes or masks would stay in place."""
        data = [name for name, field in schema.items() if field.kind == "data" and name not in box_fields]
        if strays := [name for name in data if name in self.renamed]:
            raise PipelineError(
                f'{step}: a step before it seems to have renamed "{self.renamed[strays[0]]}" to "{strays[0]}", which '
                f"would not follow the image. Keep the name, put {step} before that step, or declare the new boxes "
                "or mask under `fields`"
            )
        return replace(self, missed={name: drawn or self.missed.get(name, False) for name in data})

    def after_code(self, before: Schema, box_fields: set[str], after: Schema, passed: set[str]) -> "UnmovedFields":
        """Record code or a cache that has replaced the fields.

        Earlier moves are forgotten unless they drew, since later steps can repeat a fixed move for another picture.
        """
        followers = box_fields | self.renamed.keys() | {name for name, old in before.items() if old.kind == "mask"}
        gone = [name for name in before if name in followers and name not in after]
        if not any(new.is_boxes for new in after.values()):  # Then their values have nothing to stay in line with.
            gone = [name for name in gone if before[name].is_boxes or before[name].is_mask]
        renamed = {name: old for name, old in self.renamed.items() if name in after}
        for name in after.keys() - before.keys():
            if olds := [old for old in gone if _could_be(before[old], after[name])]:
                renamed[name] = next((old for old in olds if before[old].shape[1:] == after[name].shape[1:]), olds[0])
        goes_on = any(new.is_picture for new in after.values())
        return UnmovedFields({name: True for name in passed if goes_on and self.missed.get(name)}, renamed)

    def after_declaring(self, boxes: str, schema: Schema) -> "UnmovedFields":
        """Record that renamed boxes were declared under `fields`, which also says which lists go with them."""
        if boxes not in self.renamed:
            return self
        others = [name for name, new in schema.items() if name != boxes and (new.is_boxes or new.is_mask)]
        return replace(self, renamed={name: self.renamed[name] for name in others if name in self.renamed})

    def with_view(self, view: "UnmovedFields", names: Mapping[str, str]) -> "UnmovedFields":
        """Merge in the state of one view. `names` maps the view's own fields to their names after `views`."""
        missed = {names.get(name, name): drawn or self.missed.get(name, False) for name, drawn in view.missed.items()}
        renamed = {names.get(name, name): old for name, old in view.renamed.items()}
        return UnmovedFields({**self.missed, **missed}, {**self.renamed, **renamed})


def _could_be(old: Field, new: Field) -> bool:
    """Whether a new field's type and shape fit a mask, boxes or a list that has vanished."""
    if old.is_mask and (old.kind == "mask" or old.ragged):
        return new.is_mask
    return bool(new.shape) and not new.ragged and (new.varies or old.shape[1:] in (new.shape[1:], new.shape))
