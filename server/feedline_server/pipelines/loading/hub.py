"""Divides a Hugging Face dataset into a source for each split of each configuration."""

import logging
from collections.abc import Collection, Mapping
from typing import NamedTuple

from feedline_server.core.errors import PipelineError, few
from feedline_server.pipelines.loading.dividing import warn_left_out
from feedline_server.sources.columnar.source import ColumnarSource
from feedline_server.sources.folders.listing import IgnoredFiles
from feedline_server.sources.hub.features import features_in_file
from feedline_server.sources.hub.layout import (
    Configuration,
    are_shards,
    named_configurations,
    splits_in_card,
    stated_configurations,
)
from feedline_server.sources.hub.source import HuggingFace
from feedline_server.sources.tabular.finding import files_under
from feedline_server.storage import Place

_log = logging.getLogger("feedline")


class HubSource(NamedTuple):
    """One split's source, and the name that the dataset has for that split."""

    source: HuggingFace
    split: str


HubGroups = list[dict[str, HubSource]]
"""For each configuration, its splits by the names of their pipelines, with the one for training first."""


def stated_groups(path: Place) -> HubGroups:
    """Returns the splits that a README or `save_to_disk` lists, if they are tables and have been downloaded."""
    return _groups(path, stated_configurations(path))


def refuse_configurations(path: Place) -> None:
    """Refuses a folder whose README lists several configurations that `stated_groups` could not tell apart."""
    if len(found := stated_configurations(path)) > 1:
        raise PipelineError(
            f"{path}: its README.md lists several configurations ({few(found)}), which would be merged. Serve the "
            "folder of one of them; or, in a pipeline file, give each pipeline its `path`"
        )


def refuse_lost_splits(path: Place, found: Collection[str]) -> None:
    """Refuses a folder whose README lists more splits than were `found` by the names of its folders and files."""
    if len(stated := splits_in_card(path)) > len(found):
        raise PipelineError(
            f"{path}: its README.md lists the splits {few(stated)}, which would not be kept apart. Name their folders "
            "as the splits; or, in a pipeline file, give each pipeline its `path`"
        )


def named_groups(path: Place, format: type[ColumnarSource]) -> HubGroups | None:
    """Divides files by Hugging Face's ways to name them, or returns None if they are not of such a dataset.

    The list is empty if their names follow no such way, so that the rules for all tables apply.
    """
    _, files = files_under(path, format.recognizes, IgnoredFiles())
    if not files:
        return None
    found = {} if path.is_file() else named_configurations(path)
    is_stated = any(each.features("") for each in found.values())
    if not is_stated and features_in_file(format, next(iter(files.values()))) is None:
        return None
    if not (len(found) > 1 or (found and are_shards(files)) or is_stated):
        return []
    served = {str(file) for each in found.values() for split in each.splits.values() for file in split}
    warn_left_out(path, [name for name, file in files.items() if str(file) not in served])
    return _groups(path, found)


def _groups(path: Place, found: Mapping[str, Configuration]) -> HubGroups:
    present = {name: each for name, each in found.items() if each.splits}
    if present and (absent := [name for name in found if name not in present]):
        _log.warning("%s: not served, since none of their tables is here: the configurations %s.", path, few(absent))
    only = next(iter(present)) if len(present) == 1 else None
    default = next((name for name, each in found.items() if each.is_default), only)
    groups: HubGroups = []
    for name in sorted(present, key=lambda name: name != default):
        start = "" if name == default else f"{name}_"
        sources = {split: HuggingFace(path, config=name, split=split) for split in present[name].splits}
        groups.append({start + split: HubSource(source, split) for split, source in sources.items()})
    names = [name for group in groups for name in group]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise PipelineError(
            f'{path}: two splits would both be served as "{twice}". In a pipeline file, give each pipeline a source '
            "of `type: huggingface` with its `config` and `split`"
        )
    return groups
