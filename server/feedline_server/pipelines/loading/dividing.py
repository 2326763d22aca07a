"""Divides data that comes without a pipeline file into its splits, each with a source."""

import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, few
from feedline_server.pipelines.loading.formats import CLASS_FOLDERS, DataFormat
from feedline_server.sources.base import AnySource, Source, open_source
from feedline_server.sources.classes import as_in_training
from feedline_server.sources.context import Context
from feedline_server.sources.folders.class_folders import below_class, classes_under, refuse_masks
from feedline_server.sources.folders.listing import FileFilter, IgnoredFiles, as_text, holds, names_in, subfolders, walk
from feedline_server.sources.folders.splits import (
    FileSplit,
    find_splits,
    in_order,
    named_as_splits,
    pipeline_names,
    role_of,
    split_of_place,
    splits_of_files,
    without_split,
    words_of,
)
from feedline_server.sources.numpy_files import Numpy, array_names
from feedline_server.sources.reader import Reader, SubsetReader
from feedline_server.sources.tabular.finding import files_under
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage import Place, place_of
from feedline_server.storage.paths import encoded, is_file

# Data with these names may look like the training split's, but is known to be no part of it.
_NOT_TRAINING = {"all", "full", "raw", "original", "submission", "unlabeled", "unlabelled", "unsupervised"}
_FILES_GLANCED_AT = 200
_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class FoundSplits:
    """The splits that some data was found to have."""

    sources: dict[str, Source]
    """The source of each split, by the name of its pipeline, with `train` first."""
    strays: Sequence[Source] = field(default_factory=list)
    """The files whose names give no split. If they have the training split's fields, they may belong to it."""
    training: Source | None = None
    """The training split that lies beside a held-out split which is served on its own."""


def divide(path: Place, format: DataFormat, labels: str | None) -> FoundSplits:
    if issubclass(format, FileSource):
        return _divide_files(path, format, labels)
    sources: dict[str, Source] = _divide_folder(path, format) if path.is_dir() else {"train": format(path)}
    own_name, beside = split_of_place(path.absolute()) or ("train", [])
    is_alone = [*sources] == [own_name] != ["train"]
    training = next((place for place in beside if place.is_dir()), None) if is_alone else None
    return FoundSplits(sources, training=None if training is None else format(training))


def _divide_files(path: Place, format: type[FileSource], labels: str | None) -> FoundSplits:
    root, files = files_under(path, format.recognizes, IgnoredFiles())
    members = splits_of_files(files, path) if not path.is_file() else {}
    splits, strays = {one.split for one in members.values()}, [name for name in files if name not in members]
    series = {re.sub("[0-9]+", "0", name): name for name in reversed(strays)}
    own_name, beside = split_of_place(path.absolute()) or ("train", [])
    # Beside bus.csv and car.csv, train.csv is a vehicle.
    is_vehicle = splits == {"train"} and len(series) > 1 and all(one.by == name for name, one in members.items())
    if not members or is_vehicle or splits == {own_name} != {"train"}:
        training = None if own_name == "train" else _source_among(beside, format)
        return FoundSplits(_by_arrays(format(path), [*files.values()], own_name), training=training)
    if strays and "train" not in splits:
        raise PipelineError(
            f'{path}: "{min(members)}" is named as a split, and "{strays[0]}" is not. Name the training files as '
            "`train`; or, in a pipeline file, list the files of each pipeline under its `path`"
        )

    names, groups = pipeline_names(members, path), {}
    for name in in_order(names.values()):
        groups[name] = {file: members[file] for file in files if names.get(file) == name}
    sources: dict[str, Source] = {}
    folders = {name: _folder_of(group, files) for name, group in groups.items()}
    for name, group in groups.items():
        listed = path if len(group) == len(files) else [files[file] for file in group]
        sources[name] = format(listed if (folder := folders[name]) is None else root / folder)
    if format is Numpy and len(groups) > 1:
        arrays = {name: array_names([files[file] for file in group]) for name, group in groups.items()}
        if labels is not None or None in folders.values():
            sources = _with_common_fields(sources, arrays)
    warn_left_out(path, strays)
    suspects = [format(files[name]) for name in series.values() if _NOT_TRAINING.isdisjoint(words_of(name))]
    return FoundSplits(sources, suspects)


def _source_among(places: Sequence[Place], format: type[FileSource]) -> Source | None:
    """Returns a source of those places that have the format, since a train.py may lie beside train.csv."""
    found = [place for place in places if place.is_file() and format.recognizes(place)] or [
        place
        for place in places
        if place.is_dir() and holds(place, lambda folder, name: format.recognizes(place_of(folder + name)))
    ]
    return format(found[0] if len(found) == 1 else found) if found else None


def _folder_of(group: Mapping[str, FileSplit], files: Collection[str]) -> str | None:
    """Returns the folder that has just these files and is named as their split, if there is one."""
    folder, *others = {one.by for one in group.values()}
    return folder if not others and sum(name.startswith(folder + "/") for name in files) == len(group) else None


def _by_arrays(source: Source, files: Sequence[Place], name: str) -> dict[str, Source]:
    """Divides an .npz file that holds arrays such as x_train and x_test."""
    names = array_names(files) if isinstance(source, Numpy) and files and files[0].suffix.lower() == ".npz" else []
    splits = named_as_splits(names)
    if len(set(splits.values())) < 2:
        return {name: source}
    warn_left_out(files[0], [name for name in names if name not in splits])
    arrays = {split: [name for name in splits if splits[name] == split] for split in in_order(splits.values())}
    return {
        split: replace(source, arrays={without_split(name): name for name in names})  # type: ignore[call-arg]
        for split, names in arrays.items()
    }


def _with_common_fields(sources: dict[str, Source], arrays: Mapping[str, Sequence[str]]) -> dict[str, Source]:
    """Serves both x_train and x_test as the field x. A split's only array is the field `data` in any case."""
    if all(len(names) == 1 for names in arrays.values()) or not any(map(role_of, next(iter(arrays.values())))):
        return sources
    fields = {split: {without_split(name): name for name in names} for split, names in arrays.items()}
    if any(len(fields[split]) < len(names) for split, names in arrays.items()):
        return sources
    return {split: replace(source, arrays=fields[split]) for split, source in sources.items()}  # type: ignore[call-arg]


def _divide_folder(path: Place, format: DataFormat) -> dict[str, Source]:
    wanted = CLASS_FOLDERS[format]
    if splits := find_splits(path, wanted):
        _check_beside(path, splits, wanted)
        labelled = next((name for name, folder in splits.items() if _has_classes(path / folder, wanted)), None)
        return {
            name: format(path / folder, classes_from=None if name == labelled else labelled)
            for name, folder in splits.items()
        }
    files = (as_text(prefix + name) for prefix, name, _ in walk(path, wanted, IgnoredFiles()))
    first = [*islice(files, _FILES_GLANCED_AT)]
    folders = _with_data(path, first, wanted)
    if len(folders) == 1 and len(inner := _divide_folder(path / folders[0], format)) > 1:
        return inner  # The folder that an archive unpacks into is not a class.
    name, beside = split_of_place(path.absolute()) or ("", [])
    may_be_named = not name and all(role_of(below_class(file)) for file in first)
    if may_be_named and (divided := _by_file_names(path, format, [*first, *files])):
        return divided
    name = name or "train"
    training = next((place for place in beside if place.is_dir()), None)
    if name == "train" or training is None or "/" not in first[0]:
        return {name: format(path)}
    own = classes_under(path, wanted)
    classes = as_in_training(own, classes_under(training, wanted), path)
    return {name: format(path, classes=None if classes == own else classes)}


def _with_data(path: Place, first: Sequence[str], wanted: FileFilter) -> list[str]:
    """Returns up to two subfolders that hold data, if the `first` files suggest that there may be just one."""
    if not all(name.count("/") > 1 for name in first):
        return []
    return [*islice((name for name in subfolders(path) if holds(path / name, wanted)), 2)]


def _by_file_names(path: Place, format: DataFormat, files: Sequence[str]) -> dict[str, Source]:
    """Divides a folder whose splits are named inside each class's folder, or in the files' own names."""
    tops = {name.partition("/")[0] if "/" in name else "" for name in files}
    members = splits_of_files({*map(below_class, files)})
    splits = in_order(one.split for one in members.values())
    # Folders below a split's would be its classes, and not those above it.
    fit = all((one := members.get(own)) and "/" not in own.removeprefix(one.by)[1:] for own in map(below_class, files))
    if len(splits) < 2 or not fit or ("" in tops and len(tops) > 1):
        return {}
    refuse_masks(path, sorted(tops))
    whole = format(path, classes=[] if "" in tops else classes_under(path, CLASS_FOLDERS[format]))
    return {split: SplitByFileName(whole, split) for split in splits}


@definition
class SplitByFileName(Source):
    """Serves those files of a folder of images, videos or sounds whose names give one split."""

    source: AnySource
    split: str

    def parts(self) -> Sequence[Source]:
        return [self, *self.source.parts()]

    @property
    def drawn_fields(self) -> Sequence[str]:
        return [self.source.prefix + name for name in self.source.drawn_fields]

    def open(self, context: Context) -> Reader:
        (reader := open_source(self.source, context)).require_whole()
        files = [*map(below_class, reader.families(np.arange(len(reader))))]
        members = splits_of_files(set(files))
        return SubsetReader(reader, np.flatnonzero([members[name].split == self.split for name in files]))


def _has_classes(folder: Place, wanted: FileFilter) -> bool:
    return any(holds(folder / name, wanted) for name in subfolders(folder))


def _check_beside(root: Place, splits: Mapping[str, str], wanted: FileFilter) -> None:
    strays = [folder for folder in subfolders(root) if folder not in splits.values() and holds(root / folder, wanted)]
    classes = subfolders(root / splits["train"]) if strays else []
    for folder in strays:
        if _NOT_TRAINING.isdisjoint(words_of(folder)) and not set(subfolders(root / folder)).isdisjoint(classes):
            raise PipelineError(
                f'{root}: "{folder}" has classes of "{splits["train"]}", and is named as no split. Rename it or move '
                "it away; or write a pipeline file that gives each pipeline its `path`"
            )
    names = [name for name in names_in(root) if not name.startswith(b".") and not name.endswith(b"/")]
    files = [name for name in names if is_file(root / os.fsdecode(name))]
    warn_left_out(root, [*strays, *(os.fsdecode(name) for name in files if wanted(encoded(root) + b"/", name))])


def warn_left_out(root: Place, strays: Sequence[str]) -> None:
    if strays:
        listed = few(strays)
        _log.warning("%s: not served, since they belong to no split: %s. A pipeline file can name them.", root, listed)
