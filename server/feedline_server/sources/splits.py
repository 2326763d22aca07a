"""Tells folders that are splits (train, validation ...) from folders that are classes."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from feedline_server.errors import PipelineError
from feedline_server.shortening import few
from feedline_server.sources.listing import Wanted, holds, names_in, subfolders
from feedline_server.storage import Place
from feedline_server.storage.paths import encoded, is_file

_log = logging.getLogger("feedline")

_NAMES = {name: name for name in ("train", "val", "valid", "validation", "eval", "dev", "test")}
_NAMES |= {"training": "train", "evaluation": "eval", "testing": "test"}
_EMPTY_WORDS = {"split", "set", "data", "dataset", "images", "imgs", "img"}


def role_of(name: str) -> Literal["training", "held out"] | None:
    """What a pipeline is for, going by the words of its name, as in `train_small` or `val2017`. None if they do not
    say, as in `latest`, or say both, as in `train_eval`."""
    is_training = {_NAMES[word] == "train" for word in _words(name) if word in _NAMES}
    return None if len(is_training) != 1 else "training" if is_training.pop() else "held out"


def find_splits(root: Place, wanted: Wanted, *, has_classes: bool = True) -> dict[str, str]:
    """The subfolder of each split of `root`, with `train` first. Empty if `root` is not divided into splits."""
    folders = subfolders(root)
    found = {folder: name for folder, name in named_as_splits(folders).items() if holds(root / folder, wanted)}
    if not found:
        return {}
    others = [folder for folder in folders if folder not in found and holds(root / folder, wanted)]
    first = next(iter(found))
    alone_and_flat = has_classes and len(found) == 1 and not subfolders(root / first)
    if alone_and_flat and found[first] == "train" and len(others) > 1:
        return {}  # Beside bus and car, a train is a vehicle.
    if others and has_classes and (alone_and_flat or "train" not in found.values()):
        raise _unclear(root, first, f'cannot tell whether "{first}" is a split, or a class like "{others[0]}"')

    splits: dict[str, str] = {}
    for folder, name in sorted(found.items(), key=lambda item: list(_NAMES).index(item[1])):
        if name in splits:
            raise _unclear(root, folder, f'both "{splits[name]}" and "{folder}" look like the split "{name}"')
        splits[name] = folder
    return splits


def warn_of_strays(root: Place, splits: dict[str, str], wanted: Wanted) -> None:
    """Say which data beside the splits is served by no pipeline."""
    strays = [folder for folder in subfolders(root) if folder not in splits.values() and holds(root / folder, wanted)]
    names = [name for name in names_in(root) if not name.startswith(b".") and not name.endswith(b"/")]
    files = [name for name in names if is_file(root / os.fsdecode(name))]
    strays += [os.fsdecode(name) for name in files if wanted(encoded(root) + b"/", name)]
    if strays:
        listed = few(strays)
        _log.warning("%s: not served, since they belong to no split: %s. A pipeline file can name them.", root, listed)


def named_as_splits(folders: Iterable[str]) -> dict[str, str]:
    """Those of some names that stand for a split, and which."""
    candidates = {}
    for folder in folders:
        words = _words(folder)
        names = [_NAMES[word] for word in words if word in _NAMES]
        rest = frozenset(words).difference(_NAMES, _EMPTY_WORDS)
        if len(names) == 1:
            candidates[folder] = names[0], rest
    # seg_train beside seg_test are splits; bullet_train beside test_tube are not.
    alike = Counter(rest for _, rest in set(candidates.values()))
    return {folder: name for folder, (name, rest) in candidates.items() if not rest or alike[rest] > 1}


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)]


def _unclear(root: Place, folder: str, why: str) -> PipelineError:
    return PipelineError(
        f"{root}: {why}. Write a pipeline file that gives each split its own source, such as "
        f'`path: "{root / folder}"`, or that lists the classes under `classes:`'
    )
