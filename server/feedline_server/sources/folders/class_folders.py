"""Labels files by the folder that they lie in, and refuses layouts whose folders are not really classes."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest
from feedline_server.core.samples import Field, Ids
from feedline_server.sources.base import Source
from feedline_server.sources.classes import given_classes, normalized, sort_classes
from feedline_server.sources.context import Context
from feedline_server.sources.folders.folder_reader import metadata_above, metadata_of
from feedline_server.sources.folders.listing import FileFilter, IgnoredFiles, Listing, as_text, subfolders, walk
from feedline_server.sources.folders.splits import (
    any_held_out,
    find_splits,
    named_as_splits,
    split_of_place,
    splits_of_files,
)
from feedline_server.storage import Place

_NO_CLASS = re.compile(r"(jpeg|png)?(image|img|photo|picture|video|clip|audio|sound|wav|file)s?|data", re.IGNORECASE)
_log = logging.getLogger("feedline")
_PHOTO_FOLDER = re.compile(r"(.*[\W_]|jpeg|png)?(images?|imgs?|photos?)", re.IGNORECASE)
MASK_NAME = re.compile(r"(.*[\W_])?(masks?|labels?|annotations?|segmentation\w*|gt|ground.?truths?)", re.IGNORECASE)
_CACHED_FROM = 1000  # The check of this many names or more is cached.
_DIGITS_AS_ZEROS = str.maketrans("123456789", "0" * 9)
_LEAST_SHARE = 0.05


class FolderLabels:
    """The label of each file in a listing, which comes from the top-level folder that the file lies in."""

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
        """Returns the labels of files, given their indexes in the listing."""
        return self._labels[self._starts.searchsorted(files, "right") - 1]


def require_folder(root: Place) -> None:
    if not root.is_dir():
        is_file = "this is a file, not a folder. To serve it alone, put it or a link to it in a folder"
        raise PipelineError(f"{root}: {is_file if root.exists() else 'no such folder'}")


def refuse_splits(source: Source, root: Place, wanted: FileFilter) -> None:
    if source.classes is None and source.classes_from is None and (splits := find_splits(root, wanted)):
        folders = list(splits.values())
        raise PipelineError(
            f"{root}: its folders ({', '.join(folders)}) look like splits, not classes. Give each split a pipeline, as "
            f'with `path: "{root / folders[0]}"`; or, if they are classes, list them under `classes:`'
        )


def classes_in(listing: Listing, source: Source, root: Place, noun: str, context: Context) -> Sequence[str] | None:
    """Returns the classes of a listed folder, or None if its files have no labels. Messages call a file `noun`."""
    if not listing:
        others = f"only other files: {listing.ignored}" if listing.ignored.kinds else "no files at all"
        raise PipelineError(f"{root}: there are no {noun}s here. Found {others}")
    first_files = dict(reversed(listing.runs))
    loose = first_files.pop(b"", None)
    found = [_class_name(folder) for folder in first_files]
    if source.classes is not None and not source.classes:
        _refuse_named_splits(root, listing, context, has_classes=False)
        return None
    if source.classes is None:
        _refuse_inner_splits(root, listing)
        _refuse_named_splits(root, listing, context, has_classes=True)
    # A single folder with a name such as `images` is no class.
    is_wrapped = len(found) == 1 and not listing.inner_folders and loose is None and _NO_CLASS.fullmatch(found[0])
    if not found or (is_wrapped and found[0] not in (source.classes or ())):
        if (source.classes or source.classes_from) and not _is_described(listing):
            _log.warning(
                "%s: these %ss lie in no class folders, so they are served without labels. To attach labels, "
                "move each %s into a subfolder named after its class.",
                *(root, noun, noun),
            )
        return None
    known = source.classes if source.classes_from is None else context.classes_of(source.classes_from)
    is_unlike_classes = set(found).isdisjoint(known) if known else len(found) == 1 and bool(listing.inner_folders)
    if (loose is not None or is_unlike_classes or (source.classes_from and known is None)) and _is_described(listing):
        return None  # The folders only arrange the files, as those of speakers or shards do.
    if loose is not None:
        raise PipelineError(
            f'{root}: "{as_text(listing.name(loose))}" lies beside the class folders, so it has no label. Move it '
            f"into one or away; or set `classes: []` in a pipeline file to serve all {noun}s without labels"
        )
    if (given := given_classes(found, source.classes, source.classes_from, context, root)) is not None:
        return given
    if noun == "image":
        refuse_masks(root, found)
    if len(found) == 1 and listing.inner_folders:
        raise PipelineError(
            f'{root}: all {noun}s lie under "{found[0]}", so they would all have one label. '
            f"Serve {root / found[0]} itself; or, if there is just that class, list it under `classes:`"
        )
    if len(found) == 1:
        _log.warning('%s: all %ss lie in "%s", so they all have one label.', root, noun, found[0])
    # An empty folder stays a class, so that losing a class's files cannot shift the labels of the others.
    taken = {*first_files, *listing.ignored.folders_with_other_files}
    empty = [_class_name(name) for name in listing.top_folders if name not in taken]
    if empty:
        _log.warning("%s: these classes have no %ss, and still take a label: %s", root, noun, ", ".join(empty))
    return sort_classes([*found, *empty])


def _is_described(listing: Listing) -> bool:
    return bool(metadata_of(listing) or metadata_above(listing))


def classes_under(root: Place, wanted: FileFilter) -> list[str]:
    """Returns the classes that `classes_in` would find, without listing all files."""
    classes = []
    for name in subfolders(root):
        if any(walk(root / name, wanted, ignored := IgnoredFiles())) or not ignored.folders_with_other_files:
            classes.append(_class_name(os.fsencode(name)))
    return sort_classes(classes)


def _class_name(folder: bytes) -> str:
    return normalized(as_text(folder))


def refuse_masks(root: Place, folders: list[str]) -> None:
    """Refuses a folder of photos beside a folder of masks, which would be taken for two classes."""
    photos = next(filter(_PHOTO_FOLDER.fullmatch, folders), None)
    masks = next(filter(MASK_NAME.fullmatch, folders), None)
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


def _refuse_inner_splits(root: Place, listing: Listing) -> None:
    """Refuses a class folder that is divided into splits."""
    for top, inner in listing.inner_folders.items():
        splits = named_as_splits(sorted(map(as_text, inner)))
        if len(splits) > 1 or len(splits) == len(inner):
            raise PipelineError(
                f'{root}: "{as_text(top)}" is divided into splits ({", ".join(splits)}), and as a class '
                f"would merge them. Serve {root / as_text(top)} itself; or list the classes under `classes:`"
            )


def _refuse_named_splits(root: Place, listing: Listing, context: Context, *, has_classes: bool) -> None:
    """Refuses files whose paths name different splits, unless the folder is itself a split."""
    if has_classes and split_of_place(root.absolute()):
        return

    def names() -> list[str]:
        paths = (as_text(listing.name(index)) for index in range(len(listing)))
        # Without classes, train_1.jpg beside test_1.jpg can only be told apart by what is joined to them.
        return [*map(below_class, paths)] if has_classes else [path.rpartition("/")[0] + "/" for path in paths]

    if pair := merged_splits(names, len(listing), [as_text(listing.root), has_classes], listing.fingerprint(), context):
        advice = "list the `classes:`, or set `classes: []` if there are none" if has_classes else "use `type: mix`"
        raise PipelineError(
            f'{root}: "{pair[0]}" and "{pair[1]}" look like different splits, and would be merged. Give each split a '
            f"folder of its own, and a pipeline with that `path`; or, to serve them together, {advice}"
        )


def merged_splits(
    names: Callable[[], list[str]], count: int, owner: object, stamp: object, context: Context
) -> Sequence[str] | None:
    """Returns two of the samples' paths if one is held out and the other is not of its split, or else None.

    For many samples the answer is cached, so that a restart with the same `stamp` need not go through the `names`.
    """
    if count < _CACHED_FROM:
        return _merged(names())
    what = "the check of a source's names for splits"
    return context.remember(["merged splits", owner], stamp, what, lambda: {"pair": _merged(names())})["pair"]


def _merged(names: Sequence[str]) -> tuple[str, str] | None:
    """Does the work of `merged_splits`. A stray `test.jpg` among photos does not count as a split."""
    if not any_held_out(names):
        return None
    series = [name.translate(_DIGITS_AS_ZEROS) for name in names]  # This leaves far fewer distinct names.
    members = splits_of_files(set(series))
    splits = [members[name].split if name in members else "" for name in series]
    counts = Counter(splits)
    for split, size in counts.items():
        is_a_split = counts["train"] > counts[""] or size >= max(2, _LEAST_SHARE * len(names))
        if split not in ("", "train") and is_a_split and len(counts) > 1:
            return names[splits.index(split)], next(n for n, other in zip(names, splits, strict=True) if other != split)
    return None


def below_class(path: str) -> str:
    """Returns a file's relative path without its top-level folder, which is the class."""
    return path.partition("/")[2] or path
