"""Turns a pipeline's steps into stages, one step at a time.

A step is what a user writes, and a stage is the function that does the work of one or more steps on a slice of samples.
Geometric steps wait until something needs pixels, so that `decode` can fuse them with the decoding.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.nesting import Array, Nesting, Tree, is_pair, names_in
from feedline_server.core.samples import Field, Ids, Schema, Slice
from feedline_server.core.selection import Names, as_list, match
from feedline_server.kernels.interface import Kernel
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.combined.mix import Mix, root_of
from feedline_server.sources.context import Context
from feedline_server.sources.manifest import Manifest
from feedline_server.sources.media.waveforms import Form
from feedline_server.sources.media.workers import Decoders
from feedline_server.sources.packed import PackedReader
from feedline_server.sources.reader import Reader, ids_in
from feedline_server.sources.scanning import probes, scan
from feedline_server.steps.field_options import FieldOptions
from feedline_server.steps.stages import CodeStage, Stage, StagePlan, plan_stages
from feedline_server.steps.stages.boxes import BoxField, BoxMover
from feedline_server.steps.stages.decoding import DecodeStage
from feedline_server.steps.stages.pictures import decoder_for, is_named_as_mask, look_like_masks
from feedline_server.steps.stages.sounds import DecodeSoundStage
from feedline_server.steps.state import (
    RANDOM_SOURCE,
    BoxState,
    DrawState,
    Fitted,
    ImageState,
    RelatedPipelines,
    UnmovedFields,
)
from feedline_server.storage import Location

_T = TypeVar("_T")
Record: TypeAlias = tuple[Nesting, Mapping[str, Array]]
"""One sample as users' code gives it: how its fields are nested, and their values."""

_LARGE_PHOTO_BYTES = 400_000  # For smaller files, a scaled decode is never suggested.
_FEW_PROBES = 8


@dataclass
class PipelineBuilder:
    """The fields and the stages of a pipeline, as they are after the steps that have been added so far."""

    source: Source
    reader: Reader
    context: Context
    kernel: Kernel
    others: RelatedPipelines
    label_names: Names | None
    """The labels as the pipeline names them, or None for the default."""
    from_trainer: bool
    """Whether the samples come with a trainer's request, so that nothing may be learned from them."""
    deterministic: bool
    """Whether the pipeline promises that equal requests give equal bytes."""
    pending_options: dict[str, FieldOptions]
    """The options under `fields` that no field has matched yet, by pattern."""

    schema: Schema = field(init=False)
    source_schema: Schema = field(init=False)
    """The fields before any step, with the side fields that the pipeline asks for."""
    nesting: Nesting = field(init=False)
    options: dict[str, FieldOptions] = field(default_factory=dict)
    computed: set[str] = field(default_factory=set)
    """The fields that users' code, `views` or `cast` has made or changed, so that the source does not have them."""
    unasked: set[str] = field(default_factory=set)
    """The fields that are among the features only if the pipeline names them."""
    default_label: str = "label"
    packed: PackedReader | None = None
    """The rows that `pack` has made, which `reader` is or wraps."""
    token_fields: Sequence[str] = ()
    """The fields that `tokenize` has made, which have one value for each token."""
    special_tokens: tuple[int, int] = (0, 0)
    """How many tokens the tokenizer itself puts before and after each text."""

    boxes: BoxState = field(init=False)
    images: ImageState = field(default_factory=ImageState)
    sounds: set[str] = field(default_factory=set)
    """The fields that have been decoded as sounds."""
    rounding: str = ""
    """A digest of how this machine rounds, if the stages decode sounds whose last bits depend on that."""
    draws: DrawState = field(default_factory=DrawState)
    unmoved: UnmovedFields = field(default_factory=UnmovedFields)

    stages: list[Stage] = field(default_factory=list)
    shared_stages: int = 0
    """In the builder of one view, the number of first stages that run once for all views."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """The recipe of each step so far, ending with the step that is being added."""
    following: Sequence[object] = ()
    """The steps that come after the one that is being added."""
    records_for_cache: Callable[[Slice], Iterator[Record | None]] | None = None
    """Runs a `NumpyMap` that leaves it to the cache after it to find out its fields. A bad sample gives None."""
    fitted: Fitted = field(default_factory=dict)
    before_standardize: dict[str, "PipelineBuilder"] = field(default_factory=dict)
    """For each standardized field, the builder as it was before that step."""
    notes: list[str] = field(default_factory=list)
    """Lines for the start-up summary."""

    def __post_init__(self) -> None:
        self.schema, self.nesting = dict(self.reader.schema), self.reader.nesting
        self.source_schema, self.boxes = self.reader.schema, BoxState.of(self.schema)
        if self.source.drawn_fields and not self.from_trainer:
            self.draws.add_step(RANDOM_SOURCE)
            self.draws.fields |= self.schema.keys() & {self.source.prefix + name for name in self.source.drawn_fields}
        for name in self.fields_of_kind("sound"):
            self.decode_sound(name, self.schema[name])
            self.rounding = max(open_source(part, self.context).rounding for part in self.source.parts())

    def fork(self) -> "PipelineBuilder":
        """Make a copy to which steps can be added without changing this builder."""
        fork = _copy_with_containers(self)
        fork.boxes, fork.images = _copy_with_containers(self.boxes), _copy_with_containers(self.images)
        fork.draws, fork.others = _copy_with_containers(self.draws), _copy_with_containers(self.others)
        return fork

    # Fields

    @property
    def tree(self) -> dict[str, Tree]:
        """A record's top-level names, with the fields under each."""
        grouped = set(names_in(self.nesting))
        return {**self.nesting, **{name: name for name in self.schema if name not in grouped}}

    @property
    def is_pair(self) -> bool:
        """Whether users' code has given the samples as `(features, labels)`."""
        return bool(self.nesting) and is_pair(self.tree)

    @property
    def box_fields(self) -> set[str]:
        """The fields of boxes, and the fields that have a value for each box."""
        return self.schema.keys() & set(self.boxes.per_box).union(*self.boxes.per_box.values())

    @property
    def moving_fields(self) -> set[str]:
        """The fields that geometric steps change: the pictures, the boxes and what goes with the boxes."""
        return self.box_fields.union(self.fields_of_kind("image", "mask"))

    @property
    def default_labels(self) -> str | list[str] | None:
        name = "labels" if self.is_pair else self.default_label
        if not self.is_pair and (targets := self.box_fields):
            targets |= {*self.fields_of_kind("mask"), name}
            return [name for name, tree in self.tree.items() if not targets.isdisjoint(names_in(tree))]
        return name if name in self.tree or self.reader.aliases.get(name) in self.tree else None

    @property
    def labels(self) -> list[str]:
        """The fields of the labels, or none while some of them do not exist yet."""
        names = self.default_labels if self.label_names is None else self.label_names
        try:
            return self.match(names or (), "labels", with_labels=True)
        except UnknownFieldError:
            return []

    def match(self, names: Names, role: str, *, with_labels: bool = False) -> list[str]:
        """Find the fields that some names, groups or patterns stand for. Patterns skip labels unless `with_labels`."""
        expanded = [leaf for name in as_list(names) for leaf in names_in(self.nesting.get(name, name))]
        return match(expanded, self.schema, self.reader.aliases, role, () if with_labels else self.labels)

    def fields_of_kind(self, *kinds: str) -> list[str]:
        return [name for name, field in self.schema.items() if field.kind in kinds]

    def options_of(self, name: str) -> FieldOptions:
        return self.options.get(name) or FieldOptions()

    def owners(self, name: str) -> list[tuple[Source, Reader]]:
        """List the whole source, and then those of its parts that have a field, from the outside in."""
        (whole, *parts) = [(part, open_source(part, self.context)) for part in self.source.parts()]
        return [whole, *((part, reader) for part, reader in parts if name in reader.schema)]

    def source_bounds(self) -> Ids:
        """Give the ids at which the sources of a mix begin and end. Any other source is one."""
        if not isinstance(self.source, Mix):
            return np.array([0, len(self.reader)])
        if self.packed is None:
            bounds = np.cumsum([0, *(len(open_source(source, self.context)) for source in self.source.sources)])
            ids = ids_in(open_source(self.source, self.context), self.reader)
        else:
            bounds, ids = self.packed.source_bounds, ids_in(self.packed, self.reader)
        return bounds if ids is None else ids.searchsorted(bounds)

    # Running the stages so far

    @property
    def last_stage(self) -> Stage | None:
        """The last stage, if the next step may replace it with one that does the work of both."""
        return self.stages[-1] if len(self.stages) > self.shared_stages else None

    def plan(self, wanted: Collection[str], *, shortest: bool = False) -> StagePlan:
        return plan_stages(self.stages, wanted, shortest)

    def probes(self, wanted: Collection[str], count: int = 64) -> Iterator[Slice]:
        """Put a few samples from all over the source through the stages so far."""
        plan = self.plan(wanted, shortest=True)
        return map(plan.process, probes(self.reader, plan.fields, count))

    def scan(self, wanted: Collection[str], purpose: str, seed: int = 0) -> Iterator[Slice]:
        """Put all samples through the stages so far. `purpose` is the title of the progress bar."""
        plan = self.plan(wanted, shortest=True)
        blocks = scan(self.reader, plan.fields, self.context.progress, purpose)
        seeded = (replace(samples, keys=replace(samples.keys, seed=seed)) for samples in blocks)
        with ThreadPoolExecutor(
            threads := self.context.settings.threads if plan.decodes_any else 1, "feedline-scan"
        ) as pool:
            while some := list(islice(seeded, threads)):
                yield from pool.map(plan.process, some)

    def decoded_bytes(self) -> int:
        """Estimate what a sample takes between two stages that hand on its pictures at their own sizes."""
        for number, stage in enumerate(() if self.from_trainer else self.stages):
            if isinstance(stage, DecodeStage) and stage.keeps_own_sizes:
                plan = plan_stages(self.stages[:number], stage.names, shortest=True)
                return stage.mean_bytes(map(plan.process, probes(self.reader, plan.fields, _FEW_PROBES)))
        return 0

    # Pictures and boxes

    def mark_picture(self, name: str, kind: Literal["image", "mask"], root: Location | None = None) -> None:
        """Declare a field of encoded bytes, file names or pixels to be a picture, which geometric steps then move."""
        field = self.schema[name]
        if name in self.unmoved.missed and field.kind == "data":
            raise PipelineError(f'decode_image: "{name}" must be decoded before the steps that crop, resize or flip')
        if field.is_text and field.shape:
            raise PipelineError(f'"{name}" holds several values for each sample, so it cannot be decoded as one {kind}')
        if field.is_text and not self.from_trainer and (field.dtype.kind == "U" or root):
            if name in self.computed:
                raise PipelineError(f'"{name}" holds file names that a step made. Have the step read the files')
            self.images.file_roots[name] = root or self.images.file_roots.get(name)
        self.schema[name] = replace(field, kind=kind)

    def find_image(self) -> None:
        """Take the only field of RGB pixels for the image, if the fields come from users' code, which declares none."""
        if self.nesting and not self.fields_of_kind("image", "mask"):
            pixels = [name for name, field in self.schema.items() if field.is_rgb and name not in self.labels]
            if len(pixels) == 1:
                self.mark_picture(pixels[0], "image")

    def refuse_undeclared_masks(self, how: str) -> None:
        """Refuse an image that seems to be a mask. Call this before a step that blends or recolours pixels."""
        labels = self.labels
        for name in self.fields_of_kind("image"):
            if self.options_of(name).kind is not None:
                continue
            is_named = is_named_as_mask(name, is_label=name in labels)
            is_stored = name in self.reader.schema and name not in self.computed and not self.from_trainer
            tried = probes(self.reader, [name], _FEW_PROBES) if name in labels and is_stored else ()
            if is_named or look_like_masks(samples.fields[name][0] for samples in tried if not samples.bad):
                raise PipelineError(
                    f'"{name}" {"is named" if is_named else "looks"} like a mask, and would be {how} like a photo, '
                    f"which makes up classes. Say what it is: `fields: {{{name}: {{kind: mask}}}}`, or `kind: image`"
                )

    def replace_picture(self, name: str, field: Field) -> None:
        """Record that the last stage gives a picture sizes that vary, or turns an image into data."""
        self.schema[name] = field
        self.images.decoded.discard(name)
        if field.kind == "data":
            self.images.no_longer_pixels = name
            self.images.converted.add(name)

    def converted_images(self) -> list[str]:
        """List the fields that `cast`, `normalize` or users' code has made of images, and that kept their shape."""
        fields = {n: f for n, f in self.schema.items() if n in self.images.converted and not (f.is_text or f.varies)}
        return [name for name, field in fields.items() if len(field.shape) in (3, 4) and field.shape[-1] in (1, 3)]

    def box_mover(self, *, drawn: bool) -> BoxMover:
        """Prepare the boxes for a stage that is going to move them. `drawn` says whether that depends on a draw."""
        if (advice := self.boxes.frozen_because) is not None:
            raise PipelineError(f"the boxes cannot follow a step that moves their image. {advice}")
        fields = []
        for name, others in self.boxes.per_box.items():
            options, normalized = self.options_of(name), self.boxes.awaiting_image.get(name, False)
            fields.append(BoxField(name, others, options.min_size, options.min_visible, normalized))
            self.schema[name] = replace(self.schema[name], dtype=np.dtype(np.float32))
        mover = BoxMover(fields)
        self.schema |= {n: replace(self.schema[n], shape=(None, *self.schema[n].shape[1:])) for n in mover.names}
        self.draws.fields |= mover.names if drawn else set()
        return mover

    def decode(self, *, final: bool = False, border: int | Sequence[int] | None = None) -> None:
        """Add the stage that decodes the pictures and applies the pending geometric steps, if there is work for it.

        Only `final` pictures must all be of one size. `border` is the colour of the padding that the last step adds.
        """
        images, new_boxes = self.images, self.boxes.awaiting_image
        if new_boxes:
            self.find_image()
        self._open_named_files()
        moves_all = bool(images.pending or new_boxes)
        decoders = [
            decoder_for(name, field, self.options_of(name), self.kernel, name in images.scaled)
            for name, field in self.schema.items()
            if field.is_picture and (moves_all or name not in images.decoded)
        ]
        if not decoders:
            if images.pending or (final and new_boxes):
                cause = "the steps crop, resize or flip" if images.pending else f'"{min(new_boxes)}" holds boxes'
                raise PipelineError(f"{cause}, but no field is an image. Begin with `decode_image`")
            return
        if any(getattr(step, "interpolation", "nearest") != "nearest" for step, _ in images.pending):
            self.refuse_undeclared_masks("resized")
        mover = self.box_mover(drawn=self.draws.first_step is not None) if moves_all else None
        # The pictures of different views need not be of one size.
        for together in [[decoder] for decoder in decoders] if images.has_views else [decoders]:
            stage = DecodeStage(together, images.pending, final, mover, border, bucketed=images.bucketed)
            if not self.from_trainer:
                stage.learn_from(self.probes(stage.names))
                if self.reader.sample_bytes > _LARGE_PHOTO_BYTES and not self.stages:
                    advice = "the photos are large, and `decode_image: {{field: {}, scaled: true}}` would be quicker"
                    self.notes += map(advice.format, stage.worth_scaling(self.probes(stage.names, _FEW_PROBES)))
            self.stages.append(stage)
        self.schema |= {decoder.name: decoder.field() for decoder in decoders}
        is_even = final and images.bucketed
        images.decoded |= {decoder.name for decoder in decoders if is_even or not self.schema[decoder.name].ragged}
        images.pending, images.uses_kernel, self.boxes.awaiting_image = [], True, {}

    def _open_named_files(self) -> None:
        """Have the reader read the pictures that are file names.

        This waits for the decoding, since `fields` may say what a picture is and a later step where its files are.
        """
        for name, root in self.images.file_roots.items():
            if self.reader.schema[name].kind == "data":
                folder = (
                    self.context.resolve(root)
                    if root
                    else root_of(name, self.owners(name)) or self.context.shared.folder
                )
                self.reader = Manifest(self.reader, name, folder, self.context)
                self.schema[name] = replace(self.reader.schema[name], kind=self.schema[name].kind)
        self.images.file_roots.clear()

    # Sounds

    def decode_sound(self, name: str, field: Field, form: Form | None = None) -> None:
        """Add the stage that gives a field its waveforms. Plain bytes need a `form`, which a folder's sounds have."""
        self.schema[name] = replace(field, kind="data")
        self.stages.append(DecodeSoundStage(name, self.schema[name], form, Decoders(self.context)))
        self.sounds.add(name)

    # Steps that replace all fields

    def add_code_stage(
        self, stage: Stage, nesting: Nesting, schema: Schema, *, passed: set[str], drawn: set[str], certain: set[str]
    ) -> None:
        """Add a stage of users' code, which takes all fields and gives those of `schema`.

        Args:
            passed: The fields that it leaves as they are, as far as a few samples show.
            drawn: The fields that depend on its draws.
            certain: The fields that it is known to leave alone, so that a plan for only those may skip it.
        """
        self.stages.append(CodeStage(stage, frozenset(self.schema), frozenset(certain)))
        earlier = self.draws.fields
        self.draws.fields = drawn | (schema.keys() - passed if earlier else set()) | (earlier & passed)
        self._replace_fields(nesting, schema, passed)
        self.images.decoded = {name for name, field in self.schema.items() if field.is_picture and not field.ragged}

    def continue_from(self, reader: Reader, passed: set[str]) -> None:
        """Replace the stages so far with a reader of their results, in which the fields `passed` are unchanged."""
        self._replace_fields(reader.nesting, reader.schema, passed)
        self.reader, self.stages, self.records_for_cache = reader, [], None
        self.images.decoded, self.draws.gives_rng, self.rounding = set(), False, ""
        reader.schema = dict(self.schema)

    def _replace_fields(self, nesting: Nesting, schema: Schema, passed: set[str]) -> None:
        """Take over new fields. An image, a mask or boxes stay that if they keep their name and a fitting shape."""
        box_fields = self.box_fields
        before, self.schema, self.nesting = self.schema, {}, nesting
        for name, new in schema.items():
            old = before.get(name, new)
            kept = {"image": new.is_rgb, "mask": new.is_mask, "boxes": new.is_boxes}.get(old.kind)
            kind = old.kind if kept else "data"
            known = old if name in passed else Field(new.dtype)
            fill = old.fill if old.shape and new.shape and new.dtype.kind in "if" else 0
            self.schema[name] = replace(new, kind=kind, classes=known.classes, box_format=known.box_format, fill=fill)
            if kind != old.kind == "boxes":
                self.boxes.frozen_because = (
                    f'A step before has made "{name}" something other than four numbers for each box'
                )
            elif kind != old.kind:
                self.images.no_longer_pixels = name
                self.images.converted |= {name} if old.kind == "image" else set()
        self.boxes.narrow_to(self.schema)
        self.sounds = {name for name in self.sounds & schema.keys() if _is_like(schema[name], before[name])}
        self.unmoved = self.unmoved.after_code(before, box_fields, self.schema, passed)
        self.computed = (self.computed & passed) | (schema.keys() - passed)


def _is_like(new: Field, waveform: Field) -> bool:
    """Whether users' code may have left a waveform in a field, and not something such as its spectrogram."""
    return bool(new.shape) and not new.is_text and new.shape[1:] == waveform.shape[1:]


def _copy_with_containers(state: _T) -> _T:
    """Copy an object and its own lists, dicts and sets, but not what those hold."""
    twin = copy(state)
    for name, value in vars(state).items():
        if isinstance(value, list | dict | set):
            setattr(twin, name, copy(value))
    return twin
