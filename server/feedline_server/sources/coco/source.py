"""The `coco` source, which indexes an annotation file and gives its categories their labels."""

import re
from dataclasses import KW_ONLY
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Ids
from feedline_server.sources.base import Source
from feedline_server.sources.classes import given_classes
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader
from feedline_server.storage import Location, Place
from feedline_server.storage.paths import is_file, is_folder

BACKGROUND = "background"
_BACKGROUNDS = re.compile(r"[\W_]*(?i:background)[\W_]*|BG|_+(?i:bg)_+")  # Labelling tools spell it so.
_END_BYTES = 1 << 20


@definition
class Coco(Source, name="coco"):
    """Serves the images that a COCO annotation file lists, with their objects' `boxes`, `labels`, `area` and `iscrowd`.

    Each image also has its `image_id` and `size`. The categories are the classes, in the order of their ids.

    Attributes:
        root: The folder that the images' file names start from. By default it is that of the annotation file.
        masks: Adds the field `mask`, with the class of each pixel. This implies `background`.
        background: Makes class 0 the "background", so that objects' labels start at 1.
        crowds: Whether annotations with `iscrowd` are kept.
        skip_empty: Leaves out the images that have no annotation.
        drawn_on: Whether the annotations were drawn on images that EXIF had turned upright, or on the stored pixels. It
            counts only where the size in the annotation file does not show which.
    """

    fingerprinted_classes: ClassVar[str | None] = "labels"

    path: Location
    _: KW_ONLY
    root: Location | None = None
    masks: bool = False
    background: bool = False
    crowds: bool = True
    skip_empty: bool = False
    drawn_on: Literal["upright", "stored"] = "upright"

    def open(self, context: Context) -> Reader:
        # These import PyArrow, which a server of other sources need not load.
        from feedline_server.sources.coco.annotations import AnnotationParser, indexed
        from feedline_server.sources.coco.readers import AnnotationReader, CocoReader
        from feedline_server.sources.manifest import Manifest

        if not is_file(path := context.resolve(self.path)):
            advice = "this is a folder. Name the annotation file, and the images' folder under `root`"
            raise PipelineError(f"{path}: {advice if is_folder(path) else 'no such file'}")
        parsing = self.masks, self.crowds, self.skip_empty
        table, facts = indexed(path, str(self.path), AnnotationParser(str(path), *parsing), context)

        classes, labels = self._classes(facts["categories"], facts["used"], context, path)
        listed = AnnotationReader(table, classes, labels, self.prefix + "boxes")
        listed.root = path.parent if self.root is None else context.resolve(self.root)
        # A state or cache that was made with a file's rotations ignored has other boxes, so it must not match.
        rotated = {"rotated boxes": "turned"} if facts["has_rotated_boxes"] else {}
        listed.notes = facts["notes"]
        listed.options = digest_of_value([parsing, self.drawn_on, classes, *rotated])
        listed.fingerprint = {"names": facts["names"], "content": facts["content"], "labels": digest_of_value(classes)}
        listed.fingerprint |= rotated
        with_files = Manifest(listed, "image", listed.root, context)
        return CocoReader(with_files, listed, self.masks, self.drawn_on == "stored")

    def _classes(self, categories: list[str], used: list[str], context: Context, path: Place) -> tuple[list[str], Ids]:
        """Returns the class names, and each category's label, which is -1 for an unused category without a class."""
        followed = None if self.classes_from is None else given_classes((), None, self.classes_from, context, path)
        follows_background = bool(followed and _BACKGROUNDS.fullmatch(followed[0]))
        has_background = self.background or self.masks or follows_background
        objects = [name for name in used if not (has_background and _BACKGROUNDS.fullmatch(name))]
        given = given_classes(objects, self.classes, self.classes_from, context, path)
        classes = list(categories if given is None else given)
        if has_background and self.classes_from is None:
            classes = [BACKGROUND, *(name for name in classes if not _BACKGROUNDS.fullmatch(name))]
        elif has_background and not follows_background:
            raise PipelineError(
                f"{path}: `{'masks' if self.masks else 'background'}` makes class 0 the background, so the labels "
                f'would differ from those of the pipeline "{self.classes_from}". Set `background: true` there'
            )
        numbers = dict.fromkeys(filter(_BACKGROUNDS.fullmatch, categories) if has_background else (), 0)
        numbers |= {name: number for number, name in enumerate(classes)}
        return classes, np.array([numbers.get(name, -1) for name in categories])


def looks_like_coco(path: Path) -> bool:
    """Looks only at the keys near the file's two ends, since the file may be one line of a gigabyte."""
    try:
        with path.open("rb") as file:
            ends = file.read(_END_BYTES)
            file.seek(max(path.stat().st_size - _END_BYTES, 0))
            ends += file.read()
    except OSError:
        return False
    return all(key in ends for key in (b'"categories"', b'"image_id"', b'"category_id"'))
