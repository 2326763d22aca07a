"""The labels of files that lie in a folder for each class."""

import logging
import os
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest
from feedline_server.core.samples import Field, Ids
from feedline_server.sources.base import Context, Source
from feedline_server.sources.classes import given_classes, sort_classes
from feedline_server.sources.folder_checks import refuse_inner_splits, refuse_masks, refuse_named_splits
from feedline_server.sources.listing import Ignored, Listing, Wanted, as_text, subfolders, walk
from feedline_server.sources.splits import find_splits
from feedline_server.storage import Place

_NO_CLASS = re.compile(r"(jpeg|png)?(image|img|photo|picture|video|clip|audio|sound|wav|file)s?|data", re.IGNORECASE)
_log = logging.getLogger("feedline")


class FolderLabels:
    def __init__(self, listing: Listing, classes: Sequence[str]) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        self._starts = np.array([start for _, start in listing.runs], np.int64)
        self._labels = np.array([numbers[_class_name(folder)] for folder, _ in listing.runs], np.int64)
        self.field = Field(np.dtype(np.int64), classes=tuple(classes))
        self.digest = digest(self._starts, self._labels)
        self.notes = []
        shifted = [name for name, number in numbers.items() if name.isdecimal() and int(name) != number]
        if shifted and all(name.isdecimal() for name in classes):
            self.notes = [f"labels count from 0 without gaps, so folder {shifted[0]} is label {numbers[shifted[0]]}"]

    def of(self, files: Ids) -> Ids:
        """Given their numbers in the listing."""
        return self._labels[self._starts.searchsorted(files, "right") - 1]


def require_folder(root: Place) -> None:
    if not root.is_dir():
        raise PipelineError(f"{root}: " + ("this is a file, not a folder" if root.exists() else "no such folder"))


def refuse_splits(source: Source, root: Place, wanted: Wanted) -> None:
    if source.classes is None and source.classes_from is None and (splits := find_splits(root, wanted)):
        folders = list(splits.values())
        raise PipelineError(
            f"{root}: its folders ({', '.join(folders)}) look like splits, not classes. Give each split a pipeline, as "
            f'with `path: "{root / folders[0]}"`; or, if they are classes, list them under `classes:`'
        )


def classes_in(listing: Listing, source: Source, root: Place, noun: str, context: Context) -> Sequence[str] | None:
    """None if the files have no labels. `noun` is what messages call one of them."""
    if not listing:
        others = f"only other files: {listing.ignored}" if listing.ignored.kinds else "no files at all"
        raise PipelineError(f"{root}: there are no {noun}s here. Found {others}")
    first_files = dict(reversed(listing.runs))
    loose = first_files.pop(b"", None)
    found = [_class_name(folder) for folder in first_files]
    if source.classes is not None and not source.classes:
        refuse_named_splits(root, listing, context, has_classes=False)
        return None
    if source.classes is None:
        refuse_inner_splits(root, listing)
        refuse_named_splits(root, listing, context, has_classes=True)
    # One folder that is just called `images` says nothing about them.
    is_wrapped = len(found) == 1 and not listing.inner_folders and loose is None and _NO_CLASS.fullmatch(found[0])
    if not found or (is_wrapped and found[0] not in (source.classes or ())):
        if source.classes or source.classes_from:
            _log.warning(
                "%s: these %ss lie in no class folders, so they are served without labels. To attach labels, "
                "move each %s into a subfolder named after its class.",
                *(root, noun, noun),
            )
        return None
    if loose is not None:
        raise PipelineError(
            f'{root}: "{as_text(listing.name(loose))}" lies beside the class folders, so it has no label. Move it '
            f"into one or away; or set `classes: []` in a pipeline file to serve all {noun}s without labels"
        )
    if (given := given_classes(found, source.classes, source.classes_from, context, root)) is not None:
        return given
    if noun == "image":
        refuse_masks(root, found)
    _question(root, found, listing, noun)
    # An empty folder stays a class, so that losing a class's files cannot shift the labels of the others.
    taken = {*first_files, *listing.ignored.folders_with_other_files}
    empty = [_class_name(name) for name in listing.top_folders if name not in taken]
    if empty:
        _log.warning("%s: these classes have no %ss, and still take a label: %s", root, noun, ", ".join(empty))
    return sort_classes([*found, *empty])


def classes_under(root: Place, wanted: Wanted) -> list[str]:
    """What `classes_in` would find, without a listing of all files."""
    classes = []
    for name in subfolders(root):
        if next(walk(root / name, wanted, ignored := Ignored()), None) or not ignored.folders_with_other_files:
            classes.append(_class_name(os.fsencode(name)))
    return sort_classes(classes)


def _question(root: Place, classes: list[str], listing: Listing, noun: str) -> None:
    if len(classes) == 1 and listing.inner_folders:
        raise PipelineError(
            f'{root}: all {noun}s lie under "{classes[0]}", so they would all have one label. '
            f"Serve {root / classes[0]} itself; or, if there is just that class, list it under `classes:`"
        )
    if len(classes) == 1:
        _log.warning('%s: all %ss lie in "%s", so they all have one label.', root, noun, classes[0])


def _class_name(folder: bytes) -> str:
    """macOS spells é as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", as_text(folder))
