"""Infers the pipelines for data that comes without a pipeline file."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

from feedline_server.core.definition import definition, describe
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.samples import Slice
from feedline_server.kernels.header import read_header
from feedline_server.pipelines.loading.dividing import divide
from feedline_server.pipelines.loading.formats import CLASS_FOLDERS, DataFormat, format_of
from feedline_server.pipelines.loading.hub import (
    HubGroups,
    named_groups,
    refuse_configurations,
    refuse_lost_splits,
    stated_groups,
)
from feedline_server.pipelines.pipeline import FolderPipeline, Pipeline
from feedline_server.pipelines.side_fields import has_numbers_beside
from feedline_server.sources.base import AnySource, Source, open_source
from feedline_server.sources.coco.source import looks_like_coco
from feedline_server.sources.columnar.source import ColumnarSource
from feedline_server.sources.context import Context
from feedline_server.sources.folders.class_folders import MASK_NAME, merged_splits
from feedline_server.sources.folders.image_folder import ImageFolder
from feedline_server.sources.folders.listing import holds, subfolders
from feedline_server.sources.folders.splits import role_of, without_split
from feedline_server.sources.hub.source import HuggingFace
from feedline_server.sources.media.audio import AudioFolder
from feedline_server.sources.media.folder import is_sound_file
from feedline_server.sources.media.video import VideoFolder
from feedline_server.sources.reader import Reader
from feedline_server.sources.records.webdataset import WebDataset
from feedline_server.sources.scanning import probes, scan, scan_as_text
from feedline_server.sources.side_fields.asking import refuse_other_numbers
from feedline_server.sources.tabular.source import FileSource
from feedline_server.sources.text.csv import Csv
from feedline_server.sources.text.jsonl import Jsonl
from feedline_server.steps.base import AnyStep, Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.center_crop import CenterCrop
from feedline_server.steps.decode_audio import DecodeAudio
from feedline_server.steps.image_places import names_of_places
from feedline_server.steps.random_flip import RandomFlip
from feedline_server.steps.random_resized_crop import RandomResizedCrop
from feedline_server.steps.resize import Resize
from feedline_server.storage import Place

PHOTO_SIZE = 224
_JSON_FILES_TRIED = 8  # Only this many are tried in each folder, since some data has a JSON file for every image.
_TRAIN_STEPS = (RandomResizedCrop(PHOTO_SIZE), RandomFlip())
_VALIDATION_STEPS = (Resize(short_side=256), CenterCrop(PHOTO_SIZE))
_TO_PAIR_SOUNDS = (
    "To serve both, write a pipeline file that has the step `decode_audio` for a column of file names, or that has a "
    "`join` of an `audio_folder` and the table"
)
_log = logging.getLogger("feedline")
_Size = tuple[int, int]


def infer_pipelines(path: Place, labels: str | None) -> dict[str, Pipeline]:
    if groups := stated_groups(path):
        return _hub_pipelines(groups, labels)
    refuse_configurations(path)
    format = format_of(path)
    named = named_groups(path, format) if issubclass(format, ColumnarSource) else None
    if named:
        return _hub_pipelines(named, labels)
    if format in (Csv, Jsonl) and path.is_dir() and holds(path, is_sound_file):
        _log.warning("%s: only its tables are served, and not its sound files. %s.", path, _TO_PAIR_SOUNDS)
    division = divide(path, format, labels)
    refuse_lost_splits(path, sources := division.sources)
    if named is not None:
        sources = {name: HuggingFace(cast(FileSource, source).path) for name, source in sources.items()}
    if isinstance(path, Path):
        _check_for_coco(path, format, [*sources.values()])
    first = next(iter(sources))
    if format not in CLASS_FOLDERS:  # Labels must mean the same in every split.
        sources = {name: replace(each, classes_from=None if name == first else first) for name, each in sources.items()}
    if labels in (getattr(sources[first], "arrays", None) or {}).values() and labels is not None:
        labels = without_split(labels)

    pipelines = {}
    for name, source in sources.items():
        steps = _steps_for(format, _TRAIN_STEPS if name == "train" else _VALIDATION_STEPS, [*sources.values()])
        if format not in CLASS_FOLDERS or division.training:
            steps = [_SingleSplitCheck(division.strays if name == first else (), division.training), *steps]
        kind = FolderPipeline if format in CLASS_FOLDERS else Pipeline
        pipelines[name] = kind(source, [*steps, *_sound_steps(source)], labels=labels, shuffle=name == "train")
    return pipelines


def _hub_pipelines(groups: HubGroups, labels: str | None) -> dict[str, Pipeline]:
    """Makes the pipelines of a Hugging Face dataset. A split is for training unless it is named as held out."""
    pipelines = {}
    for group in groups:
        first = next(iter(group))  # It names itself, so that it takes no classes from another configuration.
        sources = {name: replace(source, classes_from=first) for name, (source, _) in group.items()}
        splits = [source for source, _ in group.values()]
        for name, (source, split) in group.items():
            trains = role_of(split) != "held out"
            steps = [DefaultPhotoSteps(_TRAIN_STEPS if trains else _VALIDATION_STEPS, splits), *_sound_steps(source)]
            pipelines[name] = Pipeline(sources[name], steps, labels=labels, shuffle=trains)
    return pipelines


def _sound_steps(source: Source) -> list[Step]:
    return [_DecodeStatedSounds()] if isinstance(source, HuggingFace) else []


@definition
class _DecodeStatedSounds(Step):
    """Decodes the `Audio` columns of a Hugging Face dataset, at the rates that it states."""

    def add_to(self, builder: PipelineBuilder) -> None:
        assert isinstance(builder.source, HuggingFace)
        sounds = builder.source.find(builder.context).features.sounds
        steps = [DecodeAudio(name, sample_rate=rate) for name, rate in sounds.items() if name in builder.schema]
        builder.history[-1:] = [step.recipe(builder.context) for step in steps]
        for step in steps:
            step.add_to(builder)


def _steps_for(format: DataFormat, recipe: Sequence[Step], splits: Sequence[Source]) -> Sequence[Step]:
    if format is AudioFolder:
        return []
    return recipe if format is VideoFolder else [DefaultPhotoSteps(recipe, splits)]


@definition
class _SingleSplitCheck(Step):
    """Refuses a pipeline that has several splits or only a part of one. That shows only once its files are open."""

    strays: Sequence[AnySource]
    training: AnySource | None

    def add_to(self, builder: PipelineBuilder) -> None:
        builder.history.pop()  # It changes no sample, and so no fingerprint.
        reader, builder.others.training_source = builder.reader, self.training
        if self.training is not None and has_numbers_beside(open_source(builder.source, builder.context), reader):
            refuse_other_numbers(open_source(self.training, builder.context), builder.context)
        for stray in self.strays:
            try:
                other = open_source(stray, builder.context)
            except PipelineError:
                continue  # It is no data of this kind.
            if reader.schema.keys() <= other.schema.keys():
                raise PipelineError(
                    f'"{other.files[0][0]}" has the fields of "{reader.files[0][0]}", and is named as no split. Rename '
                    "it or move it away; or, in a pipeline file, list the files of each pipeline under its `path`"
                )

        if not isinstance(builder.source, WebDataset) or all(role_of(name) for name, _ in reader.files):
            return

        context = builder.context

        def keys() -> list[str]:
            return [key for block in scan_as_text(reader, "key", context.progress, "key") for key in block if key]

        if pair := merged_splits(keys, len(reader), [str(reader.root), reader.files], reader.fingerprint, context):
            raise PipelineError(
                'the members "{}" and "{}" look like different splits, and would be merged. Write a tar for each; or, '
                "in a pipeline file, give each pipeline a `filter` on the field `key`".format(*pair)
            )


def _check_for_coco(path: Path, format: DataFormat, sources: Sequence[Source]) -> None:
    places = [place for source in sources if isinstance(place := getattr(source, "path", None), Path)]
    folders = dict.fromkeys([path, path / "annotations", *places])
    files = (file for folder in folders for file in islice(folder.glob("*.json"), _JSON_FILES_TRIED))
    if found := next(filter(looks_like_coco, [path] if path.suffix.lower() == ".json" else files), None):
        message = (
            f"{found} looks like COCO annotations. For the images with their boxes, write a pipeline file beside it, "
            f"with `source: {{type: coco, path: {found.name}, root: <the images' folder>}}`"
        )
        # Beside a folder of images, the annotations are what the user is after. Among them, they may be incidental.
        if format is not ImageFolder or any({*subfolders(place)} & {"images", "data"} for place in places):
            raise PipelineError(message)
        _log.warning("%s. They are served without them.", message)


@definition
class DefaultPhotoSteps(Step):
    """Applies the usual steps for photos, unless all images of the `splits` are small and alike, as digits are."""

    steps: Sequence[AnyStep]
    splits: Sequence[AnySource]

    def recipe(self, context: Context) -> dict[str, Any]:
        """Leaves the other splits out of the fingerprint. Saved states hold the name that is given here."""
        return {"steps": {"_ForPhotos": {"steps": describe(self.steps)}}}

    def add_to(self, builder: PipelineBuilder) -> None:
        names = [name for name, field in builder.schema.items() if field.kind == "image"]
        has_mask = isinstance(builder.source, HuggingFace) and len(names) > 1 and any(map(MASK_NAME.fullmatch, names))
        if not names or (not has_mask and self._are_small_and_alike(builder)):
            return
        if len(names) > 1:
            raise PipelineError(
                f"each sample has several images ({', '.join(names)}), and a mask must not be resized like a photo. "
                f"Write a pipeline file, with `fields: {{{names[-1]}: {{kind: mask}}}}` if that is one"
            )
        if isinstance(builder.source, HuggingFace) and (places := names_of_places(builder.schema)):
            raise PipelineError(
                f'"{places[0]}" marks places in the image, which a crop would move. Write a pipeline file with '
                f"`type: huggingface` and, for boxes, `fields: {{{places[0]}: {{kind: boxes, format: xywh}}}}` or the "
                "format that they have"
            )
        if isinstance(builder.source, ImageFolder):  # Its fingerprint is that of a pipeline file with these steps.
            builder.history[-1:] = [step.recipe(builder.context) for step in self.steps]
        for step in self.steps:
            step.add_to(builder)

    def _are_small_and_alike(self, builder: PipelineBuilder) -> bool:
        # The others' classes are left out, since they may come from the pipeline that is being opened.
        others = (replace(source, classes=[], classes_from=None) for source in self.splits if source != builder.source)
        sizes: set[_Size] = set()
        for source in (builder.source, *others):
            sizes.update(_sizes_of_all(open_source(source, builder.context), builder.context))
            if not _is_one_small(sizes):
                return False
        return bool(sizes)


def _sizes_of_all(reader: Reader, context: Context) -> list[_Size]:
    """Returns image sizes. A few samples can show that images are photos, but only a scan that they are not."""
    if not (names := [name for name, field in reader.schema.items() if field.kind == "image"]):
        return []
    if not _is_one_small(sizes := _first_sizes(probes(reader, names), names)):
        return sizes

    def measure() -> list[_Size]:
        return _first_sizes(scan(reader, names, context.progress, "Measuring the images"), names)

    key, what = ["image sizes", str(reader.root), reader.files], f"the image sizes of {reader.root}"
    stamp = {aspect: value for aspect, value in reader.fingerprint.items() if aspect != "labels"}
    return [(height, width) for height, width in context.remember(key, stamp, what, measure)]


def _first_sizes(slices: Iterable[Slice], names: Sequence[str]) -> list[_Size]:
    """Returns the sizes up to the first that is large, or unlike the others."""
    sizes: set[_Size] = set()
    for file in (file for samples in slices for name in names for file in samples.fields[name][samples.good()]):
        with suppress(BadSampleError):
            image = read_header(file)
            sizes.add((image.height, image.width))
        if not _is_one_small(sizes):
            break
    return sorted(sizes)


def _is_one_small(sizes: Iterable[_Size]) -> bool:
    sides = [max(size) for size in sizes]
    return len(sides) <= 1 and max(sides, default=0) < PHOTO_SIZE
