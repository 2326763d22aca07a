"""A folder of images, with a subfolder for each class or with no classes."""

import bisect
import logging
import os
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import ClassVar

import numpy as np

from feedline_server.definition import Location, definition
from feedline_server.errors import BadSampleError, PipelineError
from feedline_server.fingerprint import digest
from feedline_server.samples import ENCODED_IMAGE, Field, Ids, Slice
from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.classes import given_classes, sort_classes
from feedline_server.sources.folder_checks import question_classes, refuse_inner_splits, refuse_masks, refuse_splits
from feedline_server.sources.image_files import is_image_file, read_image_file
from feedline_server.sources.listing import Listing, as_text, subfolders
from feedline_server.sources.watch import Watch

_log = logging.getLogger("feedline")


@definition
class ImageFolder(Source, name="image_folder"):
    """The images under `path`, as the field `image`. The top-level folder that each lies in gives its `label`.

    With `classes=[]` all images are served without labels.

    Attributes:
        field: Another name for the field `image`.
        strip_suffix: What `join` leaves out at the end of each file's stem, such as `_mask`.
    """

    loads: ClassVar[bool] = True

    path: Location
    _: KW_ONLY
    field: str = "image"
    strip_suffix: str = ""

    def open(self, context: Context) -> Reader:
        root = context.resolve(self.path)
        if not root.is_dir():
            raise PipelineError(f"{root}: " + ("this is a file, not a folder" if root.exists() else "no such folder"))
        if self.classes is None and self.classes_from is None:
            refuse_splits(root)
        with context.progress(f"Listing {self.path}", "files") as advance:
            listing = Listing(root, is_image_file, advance)
        if not listing:
            found = f"only other files: {listing.ignored}" if listing.ignored.kinds else "no files at all"
            raise PipelineError(f"{root}: there are no images here. Found {found}")
        return ImageFolderReader(listing, self._classes(root, listing, context), self.field, self.strip_suffix)

    def _classes(self, root: Path, listing: Listing, context: Context) -> Sequence[str] | None:
        first_files = dict(reversed(listing.runs))
        loose = first_files.pop(b"", None)
        found = [_class_name(folder) for folder in first_files]
        if self.classes is not None and not self.classes:
            return None
        if not found:
            if self.classes or self.classes_from:
                _log.warning(
                    "%s: these images lie in no class folders, so they are served without labels. To attach labels, "
                    "move each image into a subfolder named after its class.",
                    root,
                )
            return None
        if loose is not None:
            raise PipelineError(
                f'{root}: "{as_text(listing.name(loose))}" lies beside the class folders, so it has no label. Move it '
                "into one or away; or set `classes: []` in a pipeline file to serve all images without labels"
            )
        if self.classes is None:
            refuse_inner_splits(root, listing)
        if (given := given_classes(found, self.classes, self.classes_from, context, root)) is not None:
            return given
        refuse_masks(root, found)
        question_classes(root, found, listing)
        # An empty folder stays a class, so that losing a class's files cannot shift the labels of the others.
        taken = {*first_files, *listing.ignored.folders_with_other_files}
        empty = [_class_name(name) for name in map(os.fsencode, subfolders(root)) if name not in taken]
        if empty:
            _log.warning("%s: these classes have no images, and still take a label: %s", root, ", ".join(empty))
        return sort_classes([*found, *empty])


class ImageFolderReader(Reader):
    main_field: str

    def __init__(self, listing: Listing, classes: Sequence[str] | None, field: str, strip_suffix: str) -> None:
        self._listing = listing
        self._strip_suffix = strip_suffix
        self.root = Path(os.fsdecode(listing.root))
        self.main_field = field
        self.schema = {field: ENCODED_IMAGE}
        sizes = np.frombuffer(listing.sizes, np.int64)
        self.sample_bytes = int(sizes.mean())
        fingerprint = {"names": digest(listing.names), "sizes": digest(sizes)}
        notes = [f"ignored: {listing.ignored}"] if listing.ignored.kinds else []
        if classes is not None and field != "label":
            numbers = {name: number for number, name in enumerate(classes)}
            self._run_starts = np.array([start for _, start in listing.runs], np.int64)
            self._run_labels = np.array([numbers[_class_name(folder)] for folder, _ in listing.runs], np.int64)
            self.schema["label"] = Field(np.dtype(np.int64), classes=tuple(classes))
            fingerprint["labels"] = digest(self._run_starts, self._run_labels)
            shifted = [name for name, number in numbers.items() if name.isdecimal() and int(name) != number]
            if shifted and all(name.isdecimal() for name in classes):
                notes.append(f"labels count from 0 without gaps, so folder {shifted[0]} is label {numbers[shifted[0]]}")
        self.fingerprint, self.notes = fingerprint, notes

    def __len__(self) -> int:
        return len(self._listing)

    def keys(self, ids: Ids) -> list[str]:
        return [as_text(self._listing.name(index)) for index in ids.tolist()]

    def stems(self) -> list[str]:
        return [os.path.splitext(key)[0].removesuffix(self._strip_suffix) for key in self.keys(np.arange(len(self)))]

    def find(self, name: str) -> int | None:
        index = bisect.bisect_left(range(len(self)), wanted := os.fsencode(name), key=self._listing.name)
        return index if index < len(self) and self._listing.name(index) == wanted else None

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        if "label" in fields and self.main_field != "label":
            samples.fields["label"] = self._run_labels[self._run_starts.searchsorted(samples.ids, "right") - 1]
        if self.main_field in fields:
            listing = self._listing
            images = samples.fields[self.main_field] = np.empty(len(samples), object)
            for row, index in enumerate(samples.ids.tolist()):
                name = listing.name(index)
                try:
                    images[row] = read_image_file(listing.root + name, as_text(name), listing.sizes[index], watch)
                except BadSampleError as error:
                    samples.mark_bad(row, error.reason, error.cause)


def _class_name(folder: bytes) -> str:
    """macOS spells é as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", as_text(folder))
