"""The pipelines for data that comes without a pipeline file."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.pipelines.loading.dividing import divide
from feedline_server.pipelines.loading.formats import CLASS_FOLDERS, Format, format_of
from feedline_server.pipelines.loading.small_images import PHOTO_SIZE, ForPhotos
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources import AnySource, ImageFolder, Source, WebDataset
from feedline_server.sources.coco import looks_like_coco
from feedline_server.sources.folder_checks import merged_splits
from feedline_server.sources.listing import subfolders
from feedline_server.sources.media import AudioFolder, VideoFolder
from feedline_server.sources.opening import open_source
from feedline_server.sources.scanning import scan_as_text
from feedline_server.sources.splits import role_of, without_split
from feedline_server.steps import CenterCrop, RandomFlip, RandomResizedCrop, Resize, Step
from feedline_server.steps.draft import Draft
from feedline_server.storage import Place

_JSON_FILES_TRIED = 8  # In each folder, since some have one for every image.
_TRAIN_STEPS = (RandomResizedCrop(PHOTO_SIZE), RandomFlip())
_VALIDATION_STEPS = (Resize(short_side=256), CenterCrop(PHOTO_SIZE))
_log = logging.getLogger("feedline")


def infer_pipelines(path: Place, labels: str | None) -> dict[str, Pipeline]:
    format = format_of(path)
    division = divide(path, format, labels)
    sources = division.sources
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
        if format not in CLASS_FOLDERS:
            steps = [_OneSplit(division.strays if name == first else (), division.training), *steps]
        pipelines[name] = Pipeline(source, steps, labels=labels, shuffle=name == "train")
    return pipelines


def _steps_for(format: Format, recipe: Sequence[Step], splits: Sequence[Source]) -> Sequence[Step]:
    if format is AudioFolder:
        return []
    return recipe if format is VideoFolder else [ForPhotos(recipe, splits)]


@definition
class _OneSplit(Step):
    """Refuses what shows only once the files are open: that a pipeline has more than one split, or less."""

    strays: Sequence[AnySource]
    training: AnySource | None

    def add_to(self, draft: Draft) -> None:
        draft.history.pop()  # It changes no sample, and so no fingerprint.
        reader, draft.training_source = draft.reader, self.training
        for stray in self.strays:
            try:
                other = open_source(stray, draft.context)
            except PipelineError:
                continue  # It is no data of this kind.
            if reader.schema.keys() <= other.schema.keys():
                raise PipelineError(
                    f'"{other.files[0][0]}" has the fields of "{reader.files[0][0]}", and is named as no split. Rename '
                    "it or move it away; or, in a pipeline file, list the files of each pipeline under its `path`"
                )

        if not isinstance(draft.source, WebDataset) or all(role_of(name) for name, _ in reader.files):
            return

        def keys() -> list[str]:
            return [key for block in scan_as_text(reader, "key", draft.context.progress, "key") for key in block if key]

        if pair := merged_splits(
            keys, len(reader), [str(reader.root), reader.files], reader.fingerprint, draft.context
        ):
            raise PipelineError(
                'the members "{}" and "{}" look like different splits, and would be merged. Write a tar for each; or, '
                "in a pipeline file, give each pipeline a `filter` on the field `key`".format(*pair)
            )


def _check_for_coco(path: Path, format: Format, sources: Sequence[Source]) -> None:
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
