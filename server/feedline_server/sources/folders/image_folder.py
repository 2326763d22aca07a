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
from feedline_server.sources.folders.image_files import (
    ImageFile,
    digest_of_files,
    is_image_file,
    read_image_files,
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

    With `classes=[]` all images are served without labels.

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


class ImageFolderReader(Reader):
    main_field: str

    def __init__(
        self, listing: Listing, classes: Sequence[str] | None, field: str, strip_suffix: str, context: Context
    ) -> None:
        self._listing, self._objects = listing, context.object_reader()
        self._strip_suffix = strip_suffix
        self.root = place_of(listing.root)
        self.main_field, self.file_sizes = field, np.asarray(listing.sizes)
        self.schema = {field: ENCODED_IMAGE}
        self.sample_bytes = listing.mean_size()
        sampled = self._files(sample_of(len(listing), self.sample_bytes))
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
        return len(self._listing)

    def keys(self, ids: Ids) -> list[str]:
        return [as_text(self._listing.name(index)) for index in ids.tolist()]

    def stamps(self, ids: Ids) -> list[str]:
        labels = [None] * len(ids) if self._labels is None else self._labels.of(ids).tolist()
        return [
            f"{key} {self._listing.sizes[index]} {self._listing.times[index]} {label}"
            for key, index, label in zip(self.keys(ids), ids.tolist(), labels, strict=True)
        ]

    def stems(self) -> list[str]:
        return [os.path.splitext(key)[0].removesuffix(self._strip_suffix) for key in self.keys(np.arange(len(self)))]

    def find(self, name: str) -> int | None:
        index = bisect.bisect_left(range(len(self)), wanted := os.fsencode(name), key=self._listing.name)
        return index if index < len(self) and self._listing.name(index) == wanted else None

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        if "label" in fields and self._labels is not None:
            samples.fields["label"] = self._labels.of(samples.ids)
        if self.main_field in fields:
            images = samples.fields[self.main_field] = np.empty(len(samples), object)
            for row, content in enumerate(self._contents(samples.ids.tolist(), watch)):
                if isinstance(content, BadSampleError):
                    samples.mark_bad(row, content.reason, content.cause)
                else:
                    images[row] = content

    def _files(self, ids: list[int]) -> list[ImageFile]:
        listing = self._listing
        return [
            (listing.root + name, as_text(name), listing.sizes[index], listing.times[index])
            for index, name in zip(ids, map(listing.name, ids), strict=True)
        ]

    def _contents(self, ids: list[int], watch: Watch) -> list[bytes | BadSampleError]:
        try:
            return read_image_files(self._files(ids), self._objects, watch)
        except StorageError as error:
            if isinstance(error, OutageError) or not isinstance(self._listing, SavedListing) or self._listing.retire():
                raise
            raise StorageError(
                f"{error}. The folder's listing is saved in a read-only cache, so start with --rescan"
            ) from None
