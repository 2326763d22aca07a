import re
from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from feedline_server.cache.entries import obtain
from feedline_server.cache.manifest import Entry
from feedline_server.core.definition import Location, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.core.samples import Ids
from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.classes import given_classes
from feedline_server.sources.coco.annotations import PARSER_VERSION, Parser
from feedline_server.sources.coco.readers import Annotated, Listed
from feedline_server.sources.manifest import Manifest
from feedline_server.storage import Place
from feedline_server.storage.paths import canonical, is_file, is_folder, state_of

BACKGROUND = "background"
_BACKGROUNDS = re.compile(r"[\W_]*(?i:background)[\W_]*|BG|_+(?i:bg)_+")  # As labelling tools spell it.
_TABLE = "images.arrow"


@definition
class Coco(Source, name="coco"):
    """The images that a COCO annotation file lists, with their objects' `boxes`, `labels`, `area` and `iscrowd`, and
    their own `image_id` and `size`. The categories are the classes, in the order of their ids.

    Attributes:
        root: The folder that the images' file names start from. By default that of the annotation file.
        masks: Add the field `mask`, with the class of each pixel. This implies `background`.
        background: Make class 0 the "background", so that objects' labels start at 1.
        crowds: Whether annotations with `iscrowd` are kept.
        skip_empty: Leave out the images that have no annotation.
        drawn_on: Whether the annotations were drawn on images that EXIF had turned upright, or on the pixels as they
            are stored. It counts only where the size in the annotation file does not show which.
    """

    path: Location
    _: KW_ONLY
    root: Location | None = None
    masks: bool = False
    background: bool = False
    crowds: bool = True
    skip_empty: bool = False
    drawn_on: Literal["upright", "stored"] = "upright"

    def open(self, context: Context) -> Reader:
        if not is_file(path := context.resolve(self.path)):
            advice = "this is a folder. Name the annotation file, and the images' folder under `root`"
            raise PipelineError(f"{path}: {advice if is_folder(path) else 'no such file'}")
        entry = self._index(path, context)
        table, about = pa.ipc.open_file(pa.py_buffer(entry.files[_TABLE])).read_all(), entry.contents

        classes, labels = self._classes(about["categories"], about["used"], context, path)
        listed = Listed(table, classes, labels, self.prefix + "boxes")
        listed.root = path.parent if self.root is None else context.resolve(self.root)
        # The same file came to other boxes while rotations were not read, so its states and caches must not fit.
        rotated = {"rotated boxes": "turned"} if about["has_rotated_boxes"] else {}
        listed.notes, listed.options = (
            about["notes"],
            digest_of_value([self._parsing, self.drawn_on, classes, *rotated]),
        )
        listed.fingerprint = {"names": about["names"], "content": about["content"], "labels": digest_of_value(classes)}
        listed.fingerprint |= rotated
        return Annotated(Manifest(listed, "image", listed.root, context), listed, self.masks, self.drawn_on == "stored")

    def _classes(self, categories: list[str], used: list[str], context: Context, path: Place) -> tuple[list[str], Ids]:
        """Their names, and each category's label. That is -1 for some that nothing has."""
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

    @property
    def _parsing(self) -> tuple[bool, bool, bool]:
        return self.masks, self.crowds, self.skip_empty

    def _index(self, path: Place, context: Context) -> Entry:
        what, key = f"the index of {self.path}", ["coco", PARSER_VERSION, self._parsing, canonical(path)]
        folder, stamp = context.cache_dir / "tables" / digest_of_value(key), digest_of_value(list(state_of(path)))
        entry = obtain(folder, stamp, partial(self._build, path, context), context.progress, what)
        if entry.built_because:
            context.note_built(what, entry.built_because)
        return entry

    def _build(self, path: Place, context: Context, folder: Path) -> dict[str, Any]:
        try:
            with path.open("rb") as file:
                data = file.read()
        except OSError as error:
            raise PipelineError(f"{path}: cannot read the file: {error.strerror}") from None
        with context.progress(f"Reading {self.path}", "annotations") as advance:
            found = Parser(str(path), *self._parsing).parse(data, advance)
        with (folder / _TABLE).open("wb") as stream, pa.ipc.new_file(stream, found.table.schema) as writer:
            writer.write_table(found.table)
        digests = {"names": digest_of_value(found.table["file"].to_pylist()), "content": digest(data)}
        return {name: value for name, value in vars(found).items() if name != "table"} | digests
