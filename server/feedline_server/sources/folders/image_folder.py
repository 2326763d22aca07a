"""A folder of images, with a subfolder for each class or with no classes."""

import bisect
import os
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import ClassVar

import numpy as np

from feedline_server.core.definition import definition
from feedline_server.core.errors import BadSampleError, OutageError, StorageError
from feedline_server.core.fingerprint import PICTURES
from feedline_server.core.samples import ENCODED_IMAGE, Ids, Slice
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.folders.class_folders import FolderLabels, classes_in, refuse_splits, require_folder
from feedline_server.sources.folders.folder_reader import FolderReader
from feedline_server.sources.folders.image_files import (
    ImageFile,
    digest_of_files,
    is_image_file,
    read_other_files,
    read_sound_files,
    sample_of,
)
from feedline_server.sources.folders.listing import Listing, as_text, list_folder
from feedline_server.sources.folders.saved_listing import SavedListing, SavedListings
from feedline_server.sources.folders.splits import named_as_splits
from feedline_server.sources.reader import Reader
from feedline_server.storage import Location, Place, place_of
from feedline_server.storage.watch import Watch


@definition
class ImageFolder(Source, name="image_folder"):
    """Serves the images under `path` as the field `image`. The top-level folder that each lies in gives its `label`.

    With `classes=[]` all images are served without labels. A pipeline that names them also gets `file_name`, and the
    fields from a `metadata.jsonl` or `.csv`, or from a `.txt` or `.json` file of the same stem.

    Attributes:
        field: Another name for the field `image`.
        strip_suffix: An ending of each file's stem that `join` ignores, such as `_mask`.
    """

    loads: ClassVar[bool] = True

    path: Location
    _: KW_ONLY
    field: str = "image"
    strip_suffix: str = ""

    def open(self, context: Context) -> Reader:
        require_folder(root := context.resolve(self.path))
        listing = self._listing(root, context)
        classes = classes_in(listing, self, root, "image", context)
        return ImageFolderReader(listing, classes, self.field, self.strip_suffix, context)

    def _listing(self, root: Place, context: Context) -> Listing:
        if not isinstance(root, Path):  # A bucket's folders have no times that would show a saved listing to be stale.
            refuse_splits(self, root, is_image_file)
            return list_folder(root, is_image_file, context.progress, f"Listing {root}")
        saved = SavedListings(root, str(self.path), context)
        listing = saved.current(with_each_file=context.shared.caches.keeps(self))
        # This check reads the top folder, which may hold all the files, so a saved listing settles it where it can.
        if listing is None or named_as_splits(map(os.fsdecode, listing.top_folders)):
            refuse_splits(self, root, is_image_file)
        return saved.scan() if listing is None else listing


class ImageFolderReader(FolderReader):
    main_field: str

    def __init__(
        self, listing: Listing, classes: Sequence[str] | None, field: str, strip_suffix: str, context: Context
    ) -> None:
        self.listing, self._objects = listing, context.object_reader()
        self._strip_suffix = strip_suffix
        self.root = place_of(listing.root)
        self.main_field, self.file_sizes = field, listing.sizes_of
        self.schema = {field: ENCODED_IMAGE}
        self.sample_bytes = listing.mean_size()
        sampled = self._files(np.array(sample_of(len(listing), self.sample_bytes), np.int64))
        fingerprint = listing.fingerprint() | {PICTURES: digest_of_files(sampled, self._objects, context.progress)}
        notes = [*listing.notes]
        self._labels = None if classes is None or field == "label" else FolderLabels(listing, classes)
        if self._labels is not None:
            self.schema["label"] = self._labels.field
            fingerprint["labels"] = self._labels.digest
            notes += self._labels.notes
        if isinstance(listing, SavedListing):
            notes.append(listing.note)
        self.fingerprint, self.notes = fingerprint, notes

    def __len__(self) -> int:
        return len(self.listing)

    def keys(self, ids: Ids) -> list[str]:
        return [*map(as_text, self.listing.names(ids))]

    def stamps(self, ids: Ids) -> list[str]:
        labels = [None] * len(ids) if self._labels is None else self._labels.of(ids).tolist()
        files = zip(self._files(ids), labels, strict=True)
        return [f"{key} {size} {time} {label}" for (_, key, size, time), label in files]

    def stems(self) -> list[str]:
        return [stem.removesuffix(self._strip_suffix) for stem in super().stems()]

    def find(self, name: str) -> int | None:
        index = bisect.bisect_left(range(len(self)), wanted := os.fsencode(name), key=self.listing.name)
        return index if index < len(self) and self.listing.name(index) == wanted else None

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        if "label" in fields and self._labels is not None:
            samples.fields["label"] = self._labels.of(samples.ids)
        if self.main_field in fields:
            self._read_images(samples, watch)

    def _read_images(self, samples: Slice, watch: Watch) -> None:
        listing, ids = self.listing, samples.ids
        names, sizes = listing.names(ids, watch), listing.sizes_of(ids, watch)
        contents = read_sound_files(listing.root, names, sizes, lambda row: as_text(names[row]), watch)
        images = samples.fields[self.main_field] = np.fromiter(contents, object, len(ids))
        if not all(contents):
            rows = [row for row, content in enumerate(contents) if content is None]
            for row, content in zip(rows, self._other_contents(ids[rows], watch), strict=True):
                if isinstance(content, BadSampleError):
                    samples.mark_bad(row, content.reason, content.cause)
                else:
                    images[row] = content

    def _files(self, ids: Ids) -> list[ImageFile]:
        listing = self.listing
        listed = zip(listing.names(ids), listing.sizes_of(ids).tolist(), listing.times_of(ids).tolist(), strict=True)
        return [(listing.root + name, as_text(name), size, time) for name, size, time in listed]

    def _other_contents(self, ids: Ids, watch: Watch) -> list[bytes | BadSampleError]:
        try:
            return read_other_files(self._files(ids), self._objects, watch)
        except StorageError as error:
            if isinstance(error, OutageError) or not isinstance(self.listing, SavedListing) or self.listing.retire():
                raise
            raise StorageError(
                f"{error}. The folder's listing is saved in a read-only cache, so start with --rescan"
            ) from None
