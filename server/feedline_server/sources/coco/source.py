from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from feedline_server.cache.entries import obtain
from feedline_server.cache.manifest import Entry
from feedline_server.definition import Location, definition
from feedline_server.errors import PipelineError
from feedline_server.fingerprint import digest, digest_of_value
from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.classes import given_classes
from feedline_server.sources.coco.annotations import PARSER_VERSION, Parser
from feedline_server.sources.coco.readers import Annotated, Listed
from feedline_server.sources.manifest import Manifest
from feedline_server.storage import Place
from feedline_server.storage.paths import canonical, is_file, is_folder, state_of

BACKGROUND = "background"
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

        given = given_classes(about["used"], self.classes, self.classes_from, context, path)
        classes = list(about["categories"] if given is None else given)
        if self.background or self.masks:
            if self.classes_from is not None and classes[:1] != [BACKGROUND]:
                raise PipelineError(
                    f"{path}: `{'masks' if self.masks else 'background'}` makes class 0 the background, so the labels "
                    f'would differ from those of the pipeline "{self.classes_from}". Set `background: true` there'
                )
            classes = [BACKGROUND, *(name for name in classes if name != BACKGROUND)]
        numbers = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers.get(name, -1) for name in about["categories"]])  # -1 for some that nothing has.

        listed = Listed(table, classes, labels, self.prefix + "boxes")
        listed.root = path.parent if self.root is None else context.resolve(self.root)
        listed.notes, listed.options = about["notes"], digest_of_value([self._parsing, self.drawn_on, classes])
        listed.fingerprint = {"names": about["names"], "content": about["content"], "labels": digest_of_value(classes)}
        return Annotated(Manifest(listed, "image", listed.root, context), listed, self.masks, self.drawn_on == "stored")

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
        return {"categories": found.categories, "used": found.used, "notes": found.notes, **digests}
