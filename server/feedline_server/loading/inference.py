"""The pipelines for data that comes without a pipeline file."""

import contextlib
import logging
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from feedline_server.definition import definition
from feedline_server.errors import BadSampleError, PipelineError
from feedline_server.kernels import read_header
from feedline_server.loading.formats import CLASS_FOLDERS, Format, format_of, wanted_by
from feedline_server.pipeline import Pipeline
from feedline_server.sources import ImageFolder
from feedline_server.sources.coco import looks_like_coco
from feedline_server.sources.listing import Ignored, Wanted, as_text, holds, subfolders, walk
from feedline_server.sources.media import AudioFolder, VideoFolder
from feedline_server.sources.scanning import probes
from feedline_server.sources.splits import find_splits, named_as_splits, warn_of_strays
from feedline_server.step_lists import AnyStep
from feedline_server.steps import CenterCrop, RandomFlip, RandomResizedCrop, Resize, Step
from feedline_server.steps.draft import Draft
from feedline_server.storage import Place

_SIZE = 224
_JSON_FILES_TRIED = 8  # In each folder, since some have one for every image.
_TRAIN_STEPS = (RandomResizedCrop(_SIZE), RandomFlip())
_VALIDATION_STEPS = (Resize(short_side=256), CenterCrop(_SIZE))
_log = logging.getLogger("feedline")


def infer_pipelines(path: Place, labels: str | None) -> dict[str, Pipeline]:
    format = format_of(path)
    wanted, has_folders = wanted_by(format), format in CLASS_FOLDERS
    splits = find_splits(path, wanted, has_classes=has_folders) if path.is_dir() else {}
    if splits:
        warn_of_strays(path, splits, wanted)
    elif path.is_dir() and not has_folders:
        _warn_of_merged_splits(path, wanted)
    places = {name: path / folder for name, folder in splits.items()} or {"train": path}
    if isinstance(path, Path):
        _warn_of_coco(path, splits.values())

    # Labels must mean the same in every split, so all take their classes from the first that has any.
    labelled = [name for name, place in places.items() if splits and (not has_folders or _has_classes(place, wanted))]
    pipelines = {}
    for name, place in places.items():
        pipelines[name] = Pipeline(
            format(place, classes_from=labelled[0] if labelled and labelled[0] != name else None),
            _steps_for(format, _TRAIN_STEPS if name == "train" else _VALIDATION_STEPS),
            labels=labels,
            shuffle=name == "train",
        )
    return pipelines


def _steps_for(format: Format, recipe: Sequence[Step]) -> Sequence[Step]:
    if format is AudioFolder:
        return []
    return recipe if format in (ImageFolder, VideoFolder) else [_ForPhotos(recipe)]


@definition
class _ForPhotos(Step):
    """A recipe, if the samples have an image. Small ones of one size, such as digits, are better left as they are."""

    steps: Sequence[AnyStep]

    def add_to(self, draft: Draft) -> None:
        names = [name for name, field in draft.schema.items() if field.kind == "image"]
        sizes = set()
        for samples in probes(draft.reader, names) if names else ():
            for name in () if samples.bad else names:
                with contextlib.suppress(BadSampleError):
                    image = read_header(samples.fields[name][0])
                    sizes.add((image.height, image.width))
        if not names or (len(sizes) == 1 and max(*sizes.pop()) < _SIZE):
            return
        if len(names) > 1:
            raise PipelineError(
                f"each sample has several images ({', '.join(names)}), and a mask must not be resized like a photo. "
                f"Write a pipeline file, with `fields: {{{names[-1]}: {{kind: mask}}}}` if that is one"
            )
        for step in self.steps:
            step.add_to(draft)


def _has_classes(folder: Place, wanted: Wanted) -> bool:
    return any(holds(folder / name, wanted) for name in subfolders(folder))


def _warn_of_merged_splits(folder: Place, wanted: Wanted) -> None:
    paths = [as_text(prefix + name) for prefix, name, _ in walk(folder, wanted, Ignored())]
    examples = {split: path for path, split in reversed(named_as_splits(paths).items())}
    if len(examples) > 1:
        _log.warning(
            "%s: %s look like different splits, and are served together as `train`. To keep them apart, move them into "
            "subfolders named after the splits, or give each a pipeline in a pipeline file.",
            folder,
            " and ".join(sorted(examples.values())),
        )


def _warn_of_coco(path: Path, splits: Iterable[str]) -> None:
    folders = [path / name for name in ("", "annotations", *splits)]
    files = (file for folder in folders for file in islice(folder.glob("*.json"), _JSON_FILES_TRIED))
    if found := next(filter(looks_like_coco, [path] if path.suffix.lower() == ".json" else files), None):
        _log.warning(
            "%s looks like COCO annotations, and is not served as such. For the images with their boxes, write a "
            "pipeline file beside it, with `source: {type: coco, path: %s, root: <the images' folder>}`.",
            found,
            found.name,
        )
