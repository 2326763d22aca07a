"""A pipeline while its steps are added to it: its fields so far, and the stages that make them.

Geometric steps wait in `moves` until something needs pixels. `render` then fuses them with decoding into one stage.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline_server.core.definition import Location
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.nesting import Array, Nesting, Tree, is_pair, names_in
from feedline_server.core.samples import Field, Schema, Slice
from feedline_server.core.selection import Names, match
from feedline_server.kernels import Kernel
from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.manifest import Manifest
from feedline_server.sources.mix import root_of
from feedline_server.sources.opening import open_source
from feedline_server.sources.scanning import probes, scan
from feedline_server.steps.boxes import Boxes, BoxField
from feedline_server.steps.field_options import FieldOptions
from feedline_server.steps.geometry import Move
from feedline_server.steps.left_behind import LeftBehind
from feedline_server.steps.pictures import is_named_as_mask, look_like_masks, picture_of
from feedline_server.steps.render import Render
from feedline_server.steps.stages import Rewrite, Route, Stage, route

Fitted: TypeAlias = dict[str, dict[str, Any]]
"""What steps have learned from the data, by step and then by field."""
Records: TypeAlias = Callable[[Slice], Iterator[tuple[Nesting, Mapping[str, Array]] | None]]
"""Gives a slice's samples one by one, with None for those that it has as bad."""

_LARGE_PHOTO_BYTES = 400_000  # Smaller files are not even looked at.
_FEW_PROBES = 8


@dataclass
class Draft:
    source: Source
    reader: Reader
    context: Context
    kernel: Kernel
    label_names: Names | None
    """As the pipeline gives them."""
    fitted_in: Callable[[str], Fitted]
    """What another pipeline has fitted, by its name."""
    from_trainer: bool
    """Whether the samples are a request's, which nothing may be learned from."""
    deterministic: bool
    """Whether the pipeline promises that equal requests give equal bytes."""
    training: str | None
    """The pipeline that this one is held out from."""

    schema: Schema = field(init=False)
    """The fields as they are after the stages so far."""
    nesting: Nesting = field(init=False)
    stages: list[Stage] = field(default_factory=list)
    moves: list[tuple[Move, str]] = field(default_factory=list)
    """The geometric steps that are in no stage yet, with the purposes that key their draws."""
    checks: dict[str, Stage] = field(default_factory=dict)
    """What streams run after the stages, to see that the samples are as the order took them to be."""
    options: dict[str, FieldOptions] = field(default_factory=dict)
    waiting: dict[str, FieldOptions] = field(default_factory=dict)
    """By pattern, the options under `fields` that no field has matched yet."""
    left_behind: LeftBehind = field(default_factory=LeftBehind)
    per_box: dict[str, tuple[str, ...]] = field(init=False)
    """For each field of boxes, the fields that have one value for each box."""
    unplaced: dict[str, bool] = field(init=False)
    """The boxes that have not met their image yet, and whether they are normalized."""
    boxes_fixed: str | None = None
    """Once the boxes cannot be moved any more: what to tell whoever tries."""
    has_views: bool = False
    scaled: set[str] = field(default_factory=set)
    """The images that may be decoded at a smaller size."""
    fitted: Fitted = field(default_factory=dict)
    unscaled: dict[str, "Draft"] = field(default_factory=dict)
    """For each field that is standardized, the draft as it was before that."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """For each step so far, its part of a recipe. The step that is being added is the last."""
    following: Sequence[object] = ()
    """The steps after that one."""
    random_step: str | None = None
    """The first one that draws."""
    takes_rng: bool = False
    """Whether users' Python is given a generator, which it may use for rare samples alone."""
    made: set[str] = field(default_factory=set)
    """The fields that users' steps have made or changed."""
    drawn: set[str] = field(default_factory=set)
    """Those of them that depend on a draw."""
    untyped: Records | None = None
    """A step that leaves it to the cache after it to find out what fields it makes."""
    grey: bool = False
    """Whether the images are to end with one channel. Until then they have three equal ones."""
    has_pictures: bool = False
    """Whether the image kernel has a part in the output."""
    notes: list[str] = field(default_factory=list)
    related: list[str] = field(init=False)
    """The pipelines that this one names under `classes_from` or `fit_from`, and so feeds one model with."""
    taken: dict[str, str] = field(default_factory=dict)
    """By aspect, digests of what the training pipeline has given this one unasked, where that changes its samples."""
    training_source: Source | None = None
    """The training split that lies beside a held-out one, if no pipeline serves it."""
    unlabelled: bool = False
    """Whether the labels are empty in every sample, and so are not served."""
    labels_are_optional: bool = False
    """Items to predict on have no labels, and nor do many test sets."""
    occurrences: dict[str, int] = field(default_factory=dict)
    """For each kind of step that draws, the number of the latest."""
    rendered: set[str] = field(default_factory=set)
    """The pictures that are pixels in a column, ready to be sent."""
    stranded: str | None = None
    """A picture that a step has turned into something else."""
    converted: set[str] = field(default_factory=set)
    """The images that are no longer RGB bytes, and so are data."""
    shared_stages: int = 0
    """How many of the first stages run once for all views."""
    _roots: dict[str, Location | None] = field(default_factory=dict)  # Of the pictures that are given as file names.

    def __post_init__(self) -> None:
        self.schema, self.nesting = dict(self.reader.schema), self.reader.nesting
        self.related = [part.classes_from for part in self.source.parts() if part.classes_from is not None]
        self.per_box = {
            name: tuple(n for n, f in self.schema.items() if n != name and f.objects == boxes.objects != "")
            for name, boxes in self.schema.items()
            if boxes.kind == "boxes"
        }
        self.unplaced = dict.fromkeys(self.per_box, False)

    @property
    def tree(self) -> dict[str, Tree]:
        """The record's top-level names, and the fields under each."""
        grouped = set(names_in(self.nesting))
        return {**self.nesting, **{name: name for name in self.schema if name not in grouped}}

    @property
    def is_pair(self) -> bool:
        return bool(self.nesting) and is_pair(self.tree)

    @property
    def may_draw(self) -> bool:
        return self.random_step is not None or self.takes_rng

    @property
    def last_stage(self) -> Stage | None:
        """If the next step may put a stage in its place that does the work of both."""
        return self.stages[-1] if len(self.stages) > self.shared_stages else None

    @property
    def box_fields(self) -> set[str]:
        """Those of boxes, and those that go with them."""
        return self.schema.keys() & set(self.per_box).union(*self.per_box.values())

    @property
    def default_labels(self) -> str | list[str] | None:
        name = "labels" if self.is_pair else "label"
        if not self.is_pair and (targets := self.box_fields):
            targets |= {name for name, field in self.schema.items() if field.kind == "mask"} | {name}
            return [name for name, tree in self.tree.items() if not targets.isdisjoint(names_in(tree))]
        return name if name in self.tree else None

    @property
    def labels(self) -> list[str]:
        """Those of the labels' fields that exist by now."""
        names = self.default_labels if self.label_names is None else self.label_names
        try:
            return self.match(names or (), "labels", with_labels=True)
        except UnknownFieldError:
            return []

    def owners(self, name: str) -> list[tuple[Source, Reader]]:
        """The source, and then those of its parts that have a field, from the outside in."""
        (whole, *parts) = [(part, open_source(part, self.context)) for part in self.source.parts()]
        return [whole, *((part, reader) for part, reader in parts if name in reader.schema)]

    def match(self, names: Names, role: str, *, with_labels: bool = False) -> list[str]:
        """A top-level name stands for all fields under it. Only `with_labels` do patterns match the labels."""
        return match(self._expand(names), self.schema, self.reader.aliases, role, () if with_labels else self.labels)

    def purpose(self, step: str) -> str:
        """Draws are keyed by a step's kind and occurrence, so adding a step of another kind moves no crop."""
        self.occurrences[step] = occurrence = self.occurrences.get(step, -1) + 1
        return f"{step} {occurrence}"

    def recipe(self) -> dict[str, str]:
        """All that the steps so far do to a sample, by part."""
        parts = dict.fromkeys(part for step in self.history for part in step)
        recipe = {part: digest_of_value([step.get(part) for step in self.history]) for part in parts}
        return recipe | {"fitted steps": digest_of_value(self.fitted)}

    def fork(self) -> "Draft":
        """A copy that can be added to on its own."""
        fork = copy(self)
        vars(fork).update(
            {name: copy(value) for name, value in vars(self).items() if isinstance(value, list | dict | set)}
        )
        return fork

    def route(self, wanted: Collection[str], *, shortest: bool = False) -> Route:
        return route(self.stages, wanted, shortest)

    def probes(self, wanted: Collection[str], count: int = 64) -> Iterator[Slice]:
        """A few samples from all over the source, as they are after the stages so far."""
        way = self.route(wanted, shortest=True)
        return map(way.process, probes(self.reader, way.fields, count))

    def scan(self, wanted: Collection[str], purpose: str, seed: int = 0) -> Iterator[Slice]:
        """All of them."""
        way = self.route(wanted, shortest=True)
        blocks = scan(self.reader, way.fields, self.context.progress, purpose)
        seeded = (replace(samples, keys=replace(samples.keys, seed=seed)) for samples in blocks)
        with ThreadPoolExecutor(threads := self.context.threads if way.renders else 1, "feedline-scan") as pool:
            while some := list(islice(seeded, threads)):
                yield from pool.map(way.process, some)

    def decoded_bytes(self) -> int:
        """About what a sample takes between two stages, if they hand on its pictures at the sizes that they have."""
        for number, stage in enumerate(() if self.from_trainer else self.stages):
            if isinstance(stage, Render) and stage.keeps_own_sizes:
                way = route(self.stages[:number], stage.names, shortest=True)
                return stage.mean_bytes(map(way.process, probes(self.reader, way.fields, _FEW_PROBES)))
        return 0

    def mark_picture(self, name: str, kind: Literal["image", "mask"], root: Location | None = None) -> None:
        """Have a field decoded, and moved by the geometric steps. It holds encoded bytes, file names or pixels."""
        if name in self.left_behind.missed and self.schema[name].kind == "data":
            raise PipelineError(f'decode_image: "{name}" must be decoded before the steps that crop, resize or flip')
        if self.schema[name].is_text and self.schema[name].shape:
            raise PipelineError(f'"{name}" holds several values for each sample, so it cannot be decoded as one {kind}')
        if self.schema[name].is_text and not self.from_trainer and (self.schema[name].dtype.kind == "U" or root):
            if name in self.made:
                raise PipelineError(f'"{name}" holds file names that a step made. Have the step read the files')
            self._roots[name] = root or self._roots.get(name)
        self.schema[name] = replace(self.schema[name], kind=kind)

    def add_move(self, move: Move, step: str, *, drawn: bool) -> None:
        self.expect_move(step, drawn=drawn)
        self.moves.append((move, self.purpose(step)))

    def expect_move(self, step: str, *, drawn: bool) -> None:
        """For each step that moves pixels, within the fused stage or outside it."""
        self.expect_pixels(step)
        self.left_behind = self.left_behind.after_move(step, self.schema, self.box_fields, drawn=drawn)

    def expect_pixels(self, step: str) -> None:
        if self.stranded is not None:
            raise PipelineError(
                f'{step}: a step before it has made "{self.stranded}" something other than uint8 pixels. '
                "Put the steps that crop, resize, flip or recolour first"
            )
        self.find_image()

    def find_image(self) -> None:
        """Users' code declares nothing, so its one field of pixels is taken to be the image."""
        if self.nesting and not any(field.is_picture for field in self.schema.values()):
            pixels = [name for name, field in self.schema.items() if field.is_rgb and name not in self.labels]
            if len(pixels) == 1:
                self.mark_picture(pixels[0], "image")

    def refuse_undeclared_masks(self, how: str) -> None:
        """Before images are changed in a way that would make classes that do not exist of a mask's."""
        labels = self.labels
        for name in [name for name in self.schema if self.schema[name].kind == "image"]:
            if self.options.get(name, FieldOptions()).kind is not None:
                continue
            is_named = is_named_as_mask(name, is_label=name in labels)
            is_stored = name in self.reader.schema and name not in self.made and not self.from_trainer
            tried = probes(self.reader, [name], _FEW_PROBES) if name in labels and is_stored else ()
            if is_named or look_like_masks(samples.fields[name][0] for samples in tried if not samples.bad):
                raise PipelineError(
                    f'"{name}" {"is named" if is_named else "looks"} like a mask, and would be {how} like a photo, '
                    f"which makes up classes. Say what it is: `fields: {{{name}: {{kind: mask}}}}`, or `kind: image`"
                )

    def restate(self, name: str, field: Field) -> None:
        """The last stage gives a picture sizes that vary, or makes data of an image."""
        self.schema[name] = field
        self.rendered.discard(name)
        if field.kind == "data":
            self.stranded = name
            self.converted.add(name)

    def converted_images(self) -> list[str]:
        """The fields that `cast`, `normalize` or users' code have made of images, and that still have their shape."""
        shapes = {n: f.shape for n, f in self.schema.items() if n in self.converted and not (f.is_text or f.varies)}
        return [name for name, shape in shapes.items() if len(shape) in (3, 4) and shape[-1] in (1, 3)]

    def boxes(self, *, drawn: bool) -> Boxes:
        """The box fields, for a stage that is going to move them. `drawn` says whether that depends on a draw."""
        if self.boxes_fixed is not None:
            raise PipelineError(f"the boxes cannot follow a step that moves their image. {self.boxes_fixed}")
        fields = []
        for name, others in self.per_box.items():
            options = self.options.get(name, FieldOptions())
            fields.append(BoxField(name, others, options.min_size, options.min_visible, self.unplaced.get(name, False)))
            self.schema[name] = replace(self.schema[name], dtype=np.dtype(np.float32))
        found = Boxes(fields)
        self.schema |= {n: replace(self.schema[n], shape=(None, *self.schema[n].shape[1:])) for n in found.names}
        self.drawn |= found.names if drawn else set()
        return found

    def render(self, *, final: bool = False, border: int | Sequence[int] | None = None) -> None:
        """Fuse decoding and the moves so far into a stage. Only the `final` pictures have to be of one size."""
        if self.unplaced:
            self.find_image()
        self._open_named_files()
        all_anew = bool(self.moves or self.unplaced)
        pictures = [
            picture_of(name, field, self.options.get(name, FieldOptions()), self.kernel, name in self.scaled)
            for name, field in self.schema.items()
            if field.is_picture and (all_anew or name not in self.rendered)
        ]
        if not pictures:
            if self.moves or (final and self.unplaced):
                cause = "the steps crop, resize or flip" if self.moves else f'"{min(self.unplaced)}" holds boxes'
                raise PipelineError(f"{cause}, but no field is an image. Begin with `decode_image`")
            return
        if any(getattr(move, "interpolation", "nearest") != "nearest" for move, _ in self.moves):
            self.refuse_undeclared_masks("resized")
        boxes = self.boxes(drawn=self.random_step is not None) if all_anew else None
        # The pictures of different views need not be of one size.
        for together in [[picture] for picture in pictures] if self.has_views else [pictures]:
            render = Render(together, self.moves, final, boxes, border)
            if not self.from_trainer:
                render.settle(self.probes(render.names))
                if self.reader.sample_bytes > _LARGE_PHOTO_BYTES and not self.stages:
                    advice = "the photos are large, and `decode_image: {{field: {}, scaled: true}}` would be quicker"
                    self.notes += map(advice.format, render.worth_scaling(self.probes(render.names, _FEW_PROBES)))
            self.stages.append(render)
        self.schema |= {picture.name: picture.field() for picture in pictures}
        self.rendered |= {picture.name for picture in pictures if not self.schema[picture.name].ragged}
        self.moves, self.unplaced, self.has_pictures = [], {}, True

    def rewrite(
        self, stage: Stage, nesting: Nesting, schema: Schema, *, passed: set[str], drawn: set[str], certain: set[str]
    ) -> None:
        """Add a stage that takes all fields and gives those of `schema`. It leaves the fields `passed` as they are,
        as far as a few samples show, and routes may go round it for those where that is `certain`. The fields `drawn`
        depend on its draws."""
        self.stages.append(Rewrite(stage, frozenset(self.schema), frozenset(certain)))
        self.drawn = drawn | (schema.keys() - passed if self.drawn else set()) | (self.drawn & passed)
        self._adopt(nesting, schema, passed)
        self.rendered = {name for name, field in self.schema.items() if field.is_picture and not field.ragged}

    def restart(self, reader: Reader, passed: set[str]) -> None:
        """Go on from a reader that gives what the stages so far would. The fields `passed` are as they were."""
        self._adopt(reader.nesting, reader.schema, passed)
        self.reader, self.stages, self.untyped, self.rendered = reader, [], None, set()
        self.takes_rng = False
        reader.schema = dict(self.schema)

    def _expand(self, names: Names) -> list[str]:
        return [
            leaf
            for name in ([names] if isinstance(names, str) else names)
            for leaf in names_in(self.nesting.get(name, name))
        ]

    def _adopt(self, nesting: Nesting, schema: Schema, passed: set[str]) -> None:
        box_fields = self.box_fields
        before, self.schema, self.nesting = self.schema, {}, nesting
        for name, new in schema.items():
            old = before.get(name, new)
            kept = {"image": new.is_rgb, "mask": new.is_mask, "boxes": new.is_boxes}.get(old.kind)
            kind = old.kind if kept else "data"
            known = old if name in passed else Field(new.dtype)
            self.schema[name] = replace(new, kind=kind, classes=known.classes, box_format=known.box_format)
            if kind != old.kind == "boxes":
                self.boxes_fixed = f'A step before has made "{name}" something other than four numbers for each box'
            elif kind != old.kind:
                self.stranded = name
                self.converted |= {name} if old.kind == "image" else set()
        lists = {name for name, field in self.schema.items() if field.shape and not field.ragged}
        self.per_box = {n: tuple(filter(lists.__contains__, self.per_box[n])) for n in self.per_box if n in schema}
        self.unplaced = {name: normalized for name, normalized in self.unplaced.items() if name in schema}
        self.left_behind = self.left_behind.after_code(before, box_fields, self.schema, passed)
        self.made = (self.made & passed) | (schema.keys() - passed)

    def _open_named_files(self) -> None:
        """Late, since `fields` may say what a picture is and a step where its files are."""
        for name, root in self._roots.items():
            if self.reader.schema[name].kind == "data":
                folder = self.context.resolve(root) if root else root_of(name, self.owners(name)) or self.context.folder
                self.reader = Manifest(self.reader, name, folder, self.context)
                self.schema[name] = replace(self.reader.schema[name], kind=self.schema[name].kind)
        self._roots.clear()
