"""Finds a dataset's configurations, and the files of their splits.

These are given by the files that `save_to_disk` writes, or else by the `configs` of a README, or else by the names of
the Parquet and Arrow files.
"""

import functools
import json
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import yaml

from feedline_server.core.errors import PipelineError
from feedline_server.sources.arrow import Arrow
from feedline_server.sources.folders.folder_reader import METADATA_NAMES
from feedline_server.sources.folders.image_files import is_image_file
from feedline_server.sources.folders.listing import IgnoredFiles, is_litter, subfolders
from feedline_server.sources.folders.splits import pipeline_names, role_of, split_of_place, splits_of_files
from feedline_server.sources.hub.features import Features, features_of_json, features_of_yaml
from feedline_server.sources.media.folder import is_sound_file, is_video_file
from feedline_server.sources.parquet import Parquet
from feedline_server.sources.records.webdataset import WebDataset
from feedline_server.sources.tabular.finding import files_under
from feedline_server.sources.tabular.source import FileSource
from feedline_server.sources.text.csv import Csv
from feedline_server.sources.text.files import suffix_of
from feedline_server.sources.text.jsonl import Jsonl
from feedline_server.sources.text.plain import Text
from feedline_server.storage import Place
from feedline_server.storage.folders import matches
from feedline_server.storage.paths import encoded, is_file, is_folder

DEFAULT = "default"
Splits: TypeAlias = dict[str, list[Place]]

_FORMATS: dict[str, type[FileSource]] = {".parquet": Parquet, ".arrow": Arrow, ".tar": WebDataset}
_FORMATS |= {".jsonl": Jsonl, ".ndjson": Jsonl, ".json": Jsonl, ".csv": Csv, ".tsv": Csv, ".txt": Text}
_NOT_DATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-[0-9]{5}-of-([0-9]{5})[^/]*")
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_DESCRIBES_DATA = re.compile(r"^(configs|dataset_info):", re.MULTILINE)
_MAX_DESCRIPTION_BYTES = 32 << 20
_SAVED_TRIED = 8  # Only this many subfolders are tried, since they may be a thousand classes in a bucket.


@dataclass(frozen=True)
class Configuration:
    """One variant of a dataset, such as a language or a task. Its files are only looked for when they are needed."""

    find: Callable[[], Splits]
    features: Callable[[str], Features | None] = lambda split: None
    """Gives a split's features, if they are stated outside its files."""
    is_default: bool = False

    @functools.cached_property
    def splits(self) -> Splits:
        """The files of each split, with those for training first. A split that has not been downloaded is left out."""
        found = [(name, files) for name, files in self.find().items() if files]
        return dict(sorted(found, key=lambda split: (role_of(split[0]) != "training", split[0] != "train")))


def stated_configurations(folder: Place) -> dict[str, Configuration]:
    """Returns the configurations that a folder's own descriptions give, whether or not their files are there."""
    return (_saved(folder) or _in_card(folder)) if is_folder(folder) else {}


def named_configurations(path: Place) -> dict[str, Configuration]:
    """Returns a configuration for each folder whose Parquet or Arrow files are named as splits."""
    _, files = files_under(path, _is_columnar, IgnoredFiles())
    groups: dict[str, dict[str, Place]] = {}
    named = splits_of_files(files)
    for name, file in files.items():
        if name in named or _SHARD.fullmatch(posixpath.basename(name)):
            above = posixpath.dirname(named[name].by if name in named else name).split("/")
            folders = [folder for folder in above if folder not in ("", "data") and "=" not in folder]
            groups.setdefault("_".join(folders) or DEFAULT, {})[name] = file
    if len(groups) < 2:
        groups = {next(iter(groups), DEFAULT): files}
    return {
        name: Configuration(partial(_by_names, group, path), _stated_features(path, name), name == DEFAULT)
        for name, group in groups.items()
    }


def are_shards(files: Collection[str]) -> bool:
    """Returns whether files are named as `push_to_hub` names them, which allows any name for a split."""
    found = [_SHARD.fullmatch(posixpath.basename(name)) for name in files]
    names = {shard[1] for shard in found if shard}
    are_pushed = len(names) > 1 and all(posixpath.dirname(name) == "data" for name in files)
    return all(found) and (are_pushed or any(map(role_of, names)))


def missing_shards(files: Iterable[str]) -> list[str]:
    """Returns a note for each series of shards that has fewer files than their names say."""
    shards = ((posixpath.dirname(file), _SHARD.fullmatch(posixpath.basename(file))) for file in files)
    counts = Counter((folder, shard[1], int(shard[2])) for folder, shard in shards if shard)
    return [
        f'only {count:,} of the {total:,} files of "{name}" are served'
        for (_, name, total), count in counts.items()
        if count < total
    ]


def series_of(file: Place) -> str:
    """Returns what the shards of one split have in common."""
    shard = _SHARD.fullmatch(file.name)
    return f"{file.parent}/{shard[1] if shard else re.sub('[0-9]+', '0', file.name)}"


def splits_in_card(folder: Place) -> list[str]:
    """Returns the splits that a README lists and that have files of any kind."""
    return [
        split
        for config in _configs(folder)
        for split, patterns in _patterns(folder, config).items()
        if _matched(folder, str(config.get("data_dir", "")), patterns)
    ]


def table_format(path: Place) -> type[FileSource] | None:
    return _FORMATS.get(suffix_of(path)) or (Parquet if Parquet.recognizes(path) else None)


def _is_columnar(path: Place) -> bool:
    return Arrow.recognizes(path) or Parquet.recognizes(path)


def _by_names(files: Mapping[str, Place], where: Place) -> Splits:
    if are_shards(files):
        names = {name: posixpath.basename(name).partition("-")[0] for name in files}
    else:
        names = pipeline_names(splits_of_files(files, where), where)
    if len(set(names.values())) < 2:
        if names and len(names) < len(files) and not split_of_place(where.absolute()):
            raise PipelineError(
                f'{where}: "{min(names)}" is named as a split, and "{min(files.keys() - names)}" is not. Rename one; '
                "or, in a pipeline file, list the files of each pipeline under its `path`"
            )
        return {next(iter(names.values()), "train"): [*files.values()]}
    splits: Splits = {}
    for name, split in names.items():
        splits.setdefault(split, []).append(files[name])
    return splits


# What `save_to_disk` writes


def _saved(folder: Place) -> dict[str, Configuration]:
    if splits := _saved_splits(folder):
        return {DEFAULT: _saved_configuration(splits)}
    names = subfolders(folder)
    if not any(_saved_splits(folder / name) for name in names[:_SAVED_TRIED]):
        return {}
    found = {name: splits for name in names if (splits := _saved_splits(folder / name))}
    if all(role_of(name) and [*splits.values()] == [folder / name] for name, splits in found.items()):
        return {DEFAULT: _saved_configuration({name: folder / name for name in found})}
    return {name: _saved_configuration(splits) for name, splits in found.items()}


def _saved_splits(folder: Place) -> dict[str, Place]:
    """Returns the folder of each split of a saved `DatasetDict`, or that of a saved `Dataset`."""
    if is_file(listed := folder / "dataset_dict.json"):
        return {str(name): folder / str(name) for name in _entry(listed, "splits", list)}
    if not (is_file(folder / "dataset_info.json") and is_file(folder / "state.json")):
        return {}
    # The state's own name for its split stays `train` in both parts of a `train_test_split`.
    return {(split_of_place(folder.absolute()) or ["train"])[0]: folder}


def _saved_configuration(folders: Mapping[str, Place]) -> Configuration:
    def files_in(folder: Place) -> list[Place]:
        # Other Arrow files there are what `map` has cached.
        listed = _entry(state := folder / "state.json", "_data_files", list)
        if not all(isinstance(file, dict) and "filename" in file for file in listed):
            raise PipelineError(f"{state}: its `_data_files` are not as `save_to_disk` writes them")
        return [folder / str(file["filename"]) for file in listed]

    def features(split: str) -> Features:
        info = folders[split] / "dataset_info.json"
        return features_of_json(_entry(info, "features", dict), info)

    return Configuration(lambda: {name: files_in(folder) for name, folder in folders.items()}, features)


def _entry(path: Place, key: str, kind: type) -> Any:
    try:
        value = json.loads(_read(path))[key]
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"{path}: this is not JSON: {error}") from None
    except (KeyError, TypeError):
        value = None
    if not isinstance(value, kind):
        raise PipelineError(f"{path}: it has no `{key}`, as `save_to_disk` writes them")
    return value


def _read(path: Place) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_DESCRIPTION_BYTES)
    except OSError as error:
        raise PipelineError(f"{path}: {error.strerror or error}") from None


# The dataset card, which is the YAML at the top of README.md


def _card(folder: Place) -> Mapping[str, Any]:
    if not is_folder(folder) or not is_file(path := folder / "README.md"):
        return {}
    content = _read(path)
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    if not (found := _FRONT_MATTER.match(text)) or not _DESCRIBES_DATA.search(found[1]):
        return {}
    try:
        card = _parsed(found[1])
    except (yaml.YAMLError, RecursionError) as error:
        raise PipelineError(f"{path}: the YAML at its top cannot be read: {' '.join(str(error).split())}") from None
    return card if isinstance(card, dict) else {}


@functools.lru_cache(4)
def _parsed(text: str) -> object:
    """Leaves every value as text, so that a class may be called `no`. Line numbers count the line of dashes."""
    return yaml.load("\n" + text, yaml.BaseLoader)


def _stated_features(folder: Place, name: str) -> Callable[[str], Features | None]:
    def features(split: str) -> Features | None:
        infos = [info for info in _as_list(_card(folder).get("dataset_info")) if isinstance(info, dict)]
        own = (info.get("features") for info in infos if info.get("config_name", name) == name)
        return features_of_yaml(described, folder / "README.md") if (described := next(own, None)) else None

    return features


def _configs(folder: Place) -> list[Mapping[str, Any]]:
    # Datasets with a loading script have listed only names.
    configs = [config for config in _as_list(_card(folder).get("configs")) if not isinstance(config, str)]
    if not all(isinstance(config, dict) and isinstance(config.get("config_name"), str) for config in configs):
        raise PipelineError(f"{folder / 'README.md'}: each of its `configs` needs a `config_name`")
    return configs


def _in_card(folder: Place) -> dict[str, Configuration]:
    found = {}
    for config in _configs(folder):
        name = config["config_name"]
        is_default = name == DEFAULT or config.get("default") in ("true", "True")
        found[name] = Configuration(partial(_listed_splits, folder, config), _stated_features(folder, name), is_default)
    return found


def _listed_splits(folder: Place, config: Mapping[str, Any]) -> Splits:
    start = str(config.get("data_dir", ""))
    if not (patterns := _patterns(folder, config)):
        below = folder / start
        return _by_names({str(file).removeprefix(f"{below}/"): file for file in _tables(folder, start, ["**"])}, below)
    return {split: _tables(folder, start, each) for split, each in patterns.items()}


def _patterns(folder: Place, config: Mapping[str, Any]) -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    for entry in _as_list(config.get("data_files")):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        if not isinstance(split, str) or not paths or not all(isinstance(path, str) for path in _as_list(paths)):
            raise PipelineError(
                f'{folder / "README.md"}: the `data_files` of "{config["config_name"]}" must be patterns, or each have '
                "a `split` and a `path`"
            )
        patterns.setdefault(split, []).extend(_as_list(paths))
    return patterns


def _matched(folder: Place, start: str, patterns: Sequence[str]) -> list[Place]:
    inside = (posixpath.normpath(posixpath.join(start, pattern)) for pattern in patterns)
    names = {name for pattern in inside if not pattern.startswith(("/", "../")) for name in matches(folder, pattern)}
    return [folder / name for name in sorted(names) if not any(map(is_litter, os.fsencode(name).split(b"/")))]


def _tables(folder: Place, start: str, patterns: Sequence[str]) -> list[Place]:
    """Returns the files of the commonest format that match, or none if they only describe images, sounds or videos."""
    files = [file for file in _matched(folder, start, patterns) if file.name not in _NOT_DATA and not is_folder(file)]
    columnar = [file for file in files if suffix_of(file) in (".parquet", ".arrow") and file.name not in METADATA_NAMES]
    if not columnar and any(map(_belongs_to_folder, files)):
        return []
    formats = {file: table_format(file) for file in columnar or files}
    commonest = Counter(filter(None, formats.values())).most_common(1)
    return [file for file, format in formats.items() if format and format is commonest[0][0]]


def _belongs_to_folder(file: Place) -> bool:
    folder, name = encoded(file.parent) + b"/", os.fsencode(file.name)
    tests = (is_image_file, is_sound_file, is_video_file)
    return file.name in METADATA_NAMES or any(test(folder, name) for test in tests)


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
