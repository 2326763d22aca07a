"""Recognizes the names of files, folders and pipelines that stand for splits, such as train and validation."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from feedline_server.core.errors import PipelineError, StorageError
from feedline_server.sources.folders.listing import FileFilter, as_text, holds, names_in, subfolders
from feedline_server.storage import Place

_NAMES = {name: name for name in ("train", "val", "valid", "validation", "eval", "dev", "test", "holdout")}
_NAMES |= {"training": "train", "evaluation": "eval", "testing": "test", "heldout": "holdout"}
_NAMES |= {"trn": "train", "tst": "test"}
_EMPTY_WORDS = {"split", "set", "data", "dataset", "images", "imgs", "img", "photos", "files", "shard", "part", "of"}
_QUALIFIERS = {"final", "public", "private", "new", "my", "small"}
_SPLIT = "|".join(sorted(_NAMES, key=len, reverse=True))
_RUN_TOGETHER = re.compile(rf"([xy]?)({_SPLIT})(set|data|dataset|images|[xy])?")
_BEFORE_TRAIN = re.compile(r"(?<![a-z])([a-z]+)train(?:ing)?(?:set|data)?(?![a-z])", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_HASH = re.compile(r"(?<![a-z0-9])(?=[a-f]*[0-9])[0-9a-f]{6,}(?![a-z0-9])")
_MAY_NAME_A_SPLIT = re.compile(rf"{_SPLIT}|h[eo]ld.out", re.IGNORECASE)


class _SplitName(NamedTuple):
    split: str
    rest: tuple[str, ...]
    """The name's other words, sorted, without words such as "data" that say nothing."""


class FileSplit(NamedTuple):
    """The split that a file belongs to."""

    split: str
    rest: tuple[str, ...]
    by: str
    """The file's path, up to the part that names the split."""


def role_of(name: str) -> Literal["training", "held out"] | None:
    """Returns what a pipeline is for, going by a name such as `train_small` or `val2017`.

    The result is None if the name's words do not say, as in `latest`, or say both, as in `train_eval`.
    """
    if not _MAY_NAME_A_SPLIT.search(name):
        return None
    is_training = {_NAMES[word] == "train" for word in words_of(name) if word in _NAMES}
    return None if len(is_training) != 1 else "training" if is_training.pop() else "held out"


def any_held_out(names: Iterable[str]) -> bool:
    """Is a quick test, which returns False only if none of the names can stand for a held-out split."""
    joined = "\0".join(names).lower()
    return any(word in joined for word in ("val", "dev", "test", "tst", "hold", "held"))


def words_of(name: str) -> list[str]:
    """Returns a name's words in lower case, without numbers and hashes."""
    words = [word.lower() for word in _WORD.findall(_HASH.sub("", name))]
    words = re.sub(r"\b(h[eo]ld) out\b", r"\1out", " ".join(words)).split()
    parts = (found.groups() if (found := _RUN_TOGETHER.fullmatch(word)) else [word] for word in words)
    return [word for each in parts for word in each if word]


def without_split(name: str) -> str:
    """Removes the split from a name. `x_train` becomes `x`, and `train` becomes `data`."""
    places = re.finditer(rf"[-_. ]*(?:{_SPLIT})", name, re.IGNORECASE) if role_of(name) else ()
    rests = (name[: place.start()] + name[place.end() :] for place in places)
    return next((rest.strip("-_. ") or "data" for rest in rests if not role_of(rest)), name)


def in_order(splits: Iterable[str]) -> list[str]:
    """Sorts the names of splits, from `train` to `test`."""
    return sorted(set(splits), key=lambda name: (list(_NAMES).index(name.partition("_")[0]), name))


def named_as_splits(names: Iterable[str]) -> dict[str, str]:
    """Takes the names in one folder, and maps those that stand for a split to that split."""
    spelled = _spelled_out([*filter(_MAY_NAME_A_SPLIT.search, names)])
    mentions = {name: mention for name, words in spelled.items() if (mention := _split_name(words))}
    # seg_train beside seg_test are splits; bullet_train beside test_tube are not.
    alike = Counter(rest for _, rest in set(mentions.values()))
    return {name: split for name, (split, rest) in mentions.items() if not rest or alike[rest] > 1}


def splits_of_files(paths: Collection[str], where: Place | None = None) -> dict[str, FileSplit]:
    """Returns the split of each relative path that names one, in a folder's name or in the file's own.

    An unclear name is refused if there is a `where` for the message, and otherwise counts as no split.
    """
    spelled = _spelled_out([*filter(_MAY_NAME_A_SPLIT.search, paths)])
    found = {path: each for path, words in spelled.items() if (each := [*_memberships(path, words)])}
    if not found:
        return {}
    mentions = {(one.split, one.rest) for each in found.values() for one in each}
    # The rule is that of named_as_splits, but reviews_test.csv is also a split beside reviews.csv.
    alike = Counter(rest for _, rest in mentions)
    alike.update({_rest(words_of(_stem(path.rpartition("/")[2]))) for path in paths if path not in found})

    def is_sure(one: FileSplit) -> bool:
        return alike[one.rest] > 1 or _QUALIFIERS.issuperset(one.rest) or one.split in ("validation", "holdout")

    sure = {path: [*filter(is_sure, each)] for path, each in found.items()}
    if not any(sure.values()):
        by_role = {each[0].split == "train": path for path, each in found.items()}
        if len(by_role) > 1 and where is not None:
            raise _unclear_files(where, f'cannot tell whether "{by_role[True]}" and "{by_role[False]}" are splits')
        return {}
    # Beside test.csv, train_final.csv is a split too.
    memberships = {}
    for path, each in found.items():
        first, *others = sure[path] or each
        if where is not None and (other := next((one for one in others if one.split != first.split), None)):
            raise _unclear_files(where, f'"{path}" is named both as "{first.split}" and as "{other.split}"')
        memberships[path] = first
    return memberships


def refuse_merged_splits(paths: Collection[str], where: Place, advice: str) -> None:
    """Raises if the files that one source has found under `where` belong to different splits."""
    found = splits_of_files(paths, where)
    examples = {one.split: path for path, one in reversed(found.items())}
    if len(examples) == 1 and "train" not in examples and not named_as_splits([where.name]) and len(found) < len(paths):
        examples[""] = next(path for path in paths if path not in found)
    if len(examples) > 1:
        one, other, *_ = sorted(examples.values())
        raise PipelineError(f'{where}: "{one}" and "{other}" look like different splits, and would be merged. {advice}')


def split_of_place(path: Place) -> tuple[str, list[Place]] | None:
    """Returns the split of a whole file or folder, and the matching files or folders of the training split.

    A name such as `test` is enough. A name such as `mnist_test`, or that of a folder above, counts only beside another
    split's, since `blood_test.csv` and `dev/photos` are not splits.
    """
    for depth, place in enumerate([path, *path.parents][:3]):
        if place.parent == place:  # A bucket named `dev` is more likely a stage of some project's.
            break
        if not role_of(place.name) or (mention := _split_name(place.name, not place.is_dir())) is None:
            continue
        try:
            names = [as_text(name) for name in names_in(place.parent)]
        except (PipelineError, StorageError):  # Permission to read a folder need not cover its parent.
            names = []
        neighbours = {name.rstrip("/"): _split_name(name.rstrip("/"), not name.endswith("/")) for name in names}
        splits = {name: one.split for name, one in neighbours.items() if one and one.rest == mention.rest}
        if len(set(splits.values())) > 1 or not (depth or mention.rest):
            below = str(path if path.is_dir() or not depth else path.parent).removeprefix(str(place)).lstrip("/")
            return mention.split, [place.parent / name / below for name, split in splits.items() if split == "train"]
    return None


def find_splits(root: Place, wanted: FileFilter) -> dict[str, str]:
    """Returns the subfolder of each split, with `train` first. The result is empty if the subfolders are classes."""
    folders = subfolders(root)
    named = named_as_splits(folders)
    # train_aug and test_clean are splits if the same classes lie in both.
    likely = {folder: mention.split for folder in folders if (mention := _split_name(folder))}
    if len(set(likely.values())) > 1 and len(named) < 2:
        inner = Counter(name for folder in likely for name in subfolders(root / folder))
        named = likely if max(inner.values(), default=0) == len(likely) else named
    found = {folder: name for folder, name in named.items() if holds(root / folder, wanted)}
    if not found:
        return {}
    others = [folder for folder in folders if folder not in found and holds(root / folder, wanted)]
    first = next(iter(found))
    flat = bool(others) and not any(subfolders(root / folder) for folder in found)
    if flat and [*found.values()] == ["train"] and len(others) > 1 and len(likely) == 1:
        return {}  # Beside bus and car, a train is a vehicle.
    if others and ((flat and (len(found) == 1 or len(others) > 1)) or "train" not in found.values()):
        raise _unclear(root, first, f'cannot tell whether "{first}" is a split, or a class like "{others[0]}"')

    splits: dict[str, str] = {}
    for folder, name in found.items():
        if name in splits:
            raise _unclear(root, folder, f'both "{splits[name]}" and "{folder}" look like the split "{name}"')
        splits[name] = folder
    return {name: splits[name] for name in in_order(splits)}


def pipeline_names(files: Mapping[str, FileSplit], where: Place) -> dict[str, str]:
    """Returns the name of the pipeline that serves each file.

    `dev-clean` and `dev-other` get a pipeline each. `x_dev` and `y_dev` share one if `x_train` and `y_train` exist.
    """
    _refuse_folds(files, where)
    rests: dict[str, set[tuple[str, ...]]] = {}
    for one in files.values():
        rests.setdefault(one.split, set()).add(one.rest)
    apart = {split for split, own in rests.items() if len(own) > 1 and not own <= rests.get("train", own)}
    return {path: "_".join([one.split, *one.rest * (one.split in apart)]) for path, one in files.items()}


def _refuse_folds(files: Mapping[str, FileSplit], where: Place) -> None:
    """Refuses the folds of a cross-validation, since one fold's training samples are another's test samples."""
    seen: dict[tuple[str, str], tuple[str, str]] = {}
    for path, one in files.items():
        above = "/".join(part for part in one.by.split("/")[:-1] if "=" not in part)
        place = above + "".join(re.findall(r"(?:fold|cv)[-_= ]?[0-9]+", path, re.IGNORECASE))
        other_place, other = seen.setdefault((one.split, re.sub("[0-9]+", "0", place)), (place, path))
        if other_place != place:
            raise _unclear_files(where, f'"{other}" and "{path}" may be folds or versions of the same samples')


def _spelled_out(paths: Sequence[str]) -> dict[str, str]:
    """Maps `mnisttest` to `mnist_test` if there is a `mnisttrain`, and other paths, such as `latest`, to themselves."""
    starts = {start for path in paths for start in _BEFORE_TRAIN.findall(path)}
    if not starts:
        return {path: path for path in paths}
    joined = re.compile(rf"(?<![a-z])({'|'.join(starts)})({_SPLIT})(?=(?:set|data)?(?![a-z]))", re.IGNORECASE)
    is_paired = any(_NAMES[word.lower()] != "train" for path in paths for _, word in joined.findall(path))
    return {path: joined.sub(r"\1_\2", path) if is_paired else path for path in paths}


def _memberships(path: str, spelled_out: str) -> Iterable[FileSplit]:
    parts = path.split("/")
    for depth, part in enumerate(spelled_out.split("/"), 1):
        if mention := _split_name(part, depth == len(parts)):
            yield FileSplit(*mention, "/".join(parts[:depth]))


@functools.lru_cache(1024)
def _split_name(name: str, is_file: bool = False) -> _SplitName | None:
    if not _MAY_NAME_A_SPLIT.search(name):
        return None
    words = words_of(_stem(name) if is_file else name.rpartition("=")[2])
    splits = {_NAMES[word] for word in words if word in _NAMES}
    return _SplitName(splits.pop(), _rest(words)) if len(splits) == 1 else None


def _rest(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(words).difference(_NAMES, _EMPTY_WORDS)))


def _stem(name: str) -> str:
    """Removes what follows a dot, unless that names the split, as in `wiki.train.tsv`."""
    first, *others = name.split(".")
    return ".".join([first, *filter(_MAY_NAME_A_SPLIT.search, others)])


def _unclear(root: Place, folder: str, why: str) -> PipelineError:
    return PipelineError(
        f"{root}: {why}. Write a pipeline file that gives each split its own source, such as "
        f'`path: "{root / folder}"`, or that lists the classes under `classes:`'
    )


def _unclear_files(where: Place, why: str) -> PipelineError:
    return PipelineError(f"{where}: {why}. In a pipeline file, list the files of each pipeline under its `path`")
