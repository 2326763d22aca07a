"""Layouts of image folders in which the top-level folders are not the classes that they would be taken for."""

import json
import re

from feedline_server.errors import PipelineError
from feedline_server.sources.listing import Listing, as_text
from feedline_server.sources.splits import named_as_splits
from feedline_server.storage import Place

_PHOTO_FOLDER = re.compile(r"(.*[\W_]|jpeg|png)?(images?|imgs?|photos?)", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"(.*[\W_])?(masks?|labels?|annotations?|segmentation\w*|gt|ground.?truths?)", re.IGNORECASE)


def refuse_masks(root: Place, folders: list[str]) -> None:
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


def refuse_inner_splits(root: Place, listing: Listing) -> None:
    for top, inner in listing.inner_folders.items():
        splits = named_as_splits(sorted(map(as_text, inner)))
        if len(splits) > 1 or len(splits) == len(inner):
            raise PipelineError(
                f'{root}: "{as_text(top)}" is divided into splits ({", ".join(splits)}), and as a class '
                f"would merge them. Serve {root / as_text(top)} itself; or list the classes under `classes:`"
            )
