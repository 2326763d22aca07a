"""Layouts of image folders in which the top-level folders are not the classes that they would be taken for."""

import json
import logging
import re
from pathlib import Path

from feedline_server.errors import PipelineError
from feedline_server.sources.image_files import is_image_file
from feedline_server.sources.listing import Listing, as_text
from feedline_server.sources.splits import find_splits, named_as_splits

_log = logging.getLogger("feedline")
_PHOTO_FOLDER = re.compile(r"(.*[\W_]|jpeg|png)?(images?|imgs?|photos?)", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"(.*[\W_])?(masks?|labels?|annotations?|segmentation\w*|gt|ground.?truths?)", re.IGNORECASE)


def refuse_splits(root: Path) -> None:
    if splits := find_splits(root, is_image_file):
        folders = list(splits.values())
        raise PipelineError(
            f"{root}: its folders ({', '.join(folders)}) look like splits, not classes. Give each split a pipeline, as "
            f'with `path: "{root / folders[0]}"`; or, if they are classes, list them under `classes:`'
        )


def refuse_masks(root: Path, folders: list[str]) -> None:
    photos = next(filter(_PHOTO_FOLDER.fullmatch, folders), None)
    masks = next(filter(_MASK_FOLDER.fullmatch, folders), None)
    if photos and masks:
        raise PipelineError(
            f'{root}: "{photos}" and "{masks}" look like photos and their masks, not like two classes. '
            "To serve them in pairs, save this as pipelines.yaml and serve that file:\n\n"
            "pipelines:\n"
            "  train:\n"
            "    source:\n"
            "      type: join\n"
            "      sources:\n"
            f"        - {{type: image_folder, path: {json.dumps(str(root.absolute() / photos))}, classes: []}}\n"
            f"        - {{type: image_folder, path: {json.dumps(str(root.absolute() / masks))}, classes: [], "
            "field: mask}\n"
            "    fields: {mask: {kind: mask, fill: 255}}\n"
            "    steps: [{random_resized_crop: {size: 256}}, random_flip]\n"
            "    features: image\n"
            "    labels: mask\n\n"
            "If they are classes after all, list them under `classes:`."
        )


def refuse_inner_splits(root: Path, listing: Listing) -> None:
    for top, inner in listing.inner_folders.items():
        splits = named_as_splits(sorted(map(as_text, inner)))
        if len(splits) > 1 or len(splits) == len(inner):
            raise PipelineError(
                f'{root}: "{as_text(top)}" is divided into splits ({", ".join(splits)}), and as a class '
                f"would merge them. Serve {root / as_text(top)} itself; or list the classes under `classes:`"
            )


def question_classes(root: Path, classes: list[str], listing: Listing) -> None:
    if len(classes) == 1 and listing.inner_folders:
        raise PipelineError(
            f'{root}: all images lie under "{classes[0]}", so they would all have one label. Serve {root / classes[0]} '
            "itself; or, if there is just that class, list it under `classes:`"
        )
    if len(classes) == 1:
        _log.warning('%s: all images lie in "%s", so they all have one label.', root, classes[0])
    for name in named_as_splits(classes):
        _log.warning('%s: "%s" is taken for a class, not a split. To confirm that, list the `classes:`.', root, name)
