"""Finds the files of a source's `path`, in order, and gives them names that do not depend on where they are mounted."""

import functools
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from feedline_server.core.errors import PipelineError, few
from feedline_server.sources.context import Context
from feedline_server.sources.folders.listing import IgnoredFiles, as_text, is_litter, walk
from feedline_server.sources.folders.splits import refuse_merged_splits
from feedline_server.sources.tabular.chunks import DataFile
from feedline_server.storage import ObjectPath, Place, is_url, place_of
from feedline_server.storage.folders import matches, split_pattern
from feedline_server.storage.paths import encoded, exists, is_file, is_folder

# What Spark and Hadoop write beside their output. Some of it is in the data's own format.
_JOB_LITTER = re.compile(rb"(\A|/)_(SUCCESS|temporary|(common_|spark_)?metadata|(started|committed)_\w+)(/|\Z)")
_DIGITS = re.compile(rb"[0-9]+")
_MAGIC = re.compile(r"[*?[]")
_WORTH_LISTING = 16  # With so many named objects in a folder, one listing is cheaper than a request for each.
_HOW_TO_KEEP_APART = (
    'Give each split a pipeline, with a `path` such as "data/train*"; or, to serve them together, list one for each: '
    '`path: ["data/train*", "data/test*"]`'
)


def find_files(
    paths: Sequence[Place], kind: str, recognizes: Callable[[Place], bool], context: Context
) -> tuple[list[DataFile], list[str]]:
    """Returns the files, and notes on what was ignored. Only files that are found in folders must be recognized."""
    if not paths:
        raise PipelineError("path: the list is empty; name at least one file")
    if len({tuple(str(path).split("/")[:3]) if is_url(str(path)) else () for path in paths}) > 1:
        raise PipelineError("path: the files of one source must all be local, or all lie in one bucket")
    for folder, count in Counter(path.parent for path in paths if isinstance(path, ObjectPath)).items():
        if count >= _WORTH_LISTING:
            folder.is_dir()  # This lists the folder, and the remembered listing answers for all its objects.
    ignored = IgnoredFiles()
    roots = []
    found: dict[str, Place] = {}
    with context.progress(f"Listing {paths[0]}", "files") as advance:
        for given in paths:
            path = context.resolve(given).absolute()
            root, files = files_under(path, recognizes, ignored, advance)
            roots.append(_normal(root).rstrip("/").split("/"))
            if not files:
                others = f"only other files: {ignored}" if ignored.kinds else "no files at all"
                raise PipelineError(f"{path}: there are no {kind} files here. Found {others}")
            if len(files) > 1:
                refuse_merged_splits(files, path, _HOW_TO_KEEP_APART)
            found |= {_normal(file): file for file in files.values()}
    start = len("/".join(os.path.commonprefix(roots))) + 1  # noqa: RUF071 - These are lists of parts.
    order = sorted(found, key=os.fsencode)
    described = [_describe(found[path], as_text(os.fsencode(path[start:]))) for path in order]
    return described, [f"ignored: {ignored}"] if ignored.kinds else []


def files_under(
    path: Place,
    recognizes: Callable[[Place], bool],
    ignored: IgnoredFiles,
    advance: Callable[[int], None] = lambda count: None,
) -> tuple[Place, dict[str, Place]]:
    """Returns the folder that names start from, and the files that a file, folder or pattern stands for, by name."""
    root, matched = _expand(path, ignored)
    start, files = len(_normal(root).rstrip("/")) + 1, {}
    for match in matched:
        for file in _within(match, recognizes, ignored) if is_folder(match) else [match]:
            files[as_text(os.fsencode(_normal(file)[start:]))] = file
            advance(1)
    return root, files


def _normal(path: Place) -> str:
    return os.path.abspath(path) if isinstance(path, Path) else path.url


def _expand(path: Place, ignored: IgnoredFiles) -> tuple[Place, list[Place]]:
    """Returns the folder that names start from, and the files and folders that `path` matches."""
    if exists(path):
        return path if is_folder(path) else path.parent, [path]
    root, pattern = split_pattern(path)
    if not _MAGIC.search(pattern):
        raise PipelineError(f"{path}: no such file or folder. {_contents(root)}")
    if pattern == "**":
        return root, [root]
    matched = []
    for name in matches(root, pattern.removesuffix("/**")):
        relative = os.fsencode(name)
        if _JOB_LITTER.search(relative) or any(map(is_litter, relative.split(b"/"))):
            ignored.kinds["hidden or system"] += 1
        else:
            matched.append(root / name)
    if not matched:
        raise PipelineError(f"{path}: no file matches this pattern. {_contents(root)}")
    return root, matched


def _within(folder: Place, recognizes: Callable[[Place], bool], ignored: IgnoredFiles) -> Iterator[Place]:
    if is_folder(folder / "_delta_log"):
        raise PipelineError(
            f"{folder}: this is a Delta table, whose files also hold rows that were deleted or replaced. Export it as "
            "plain Parquet; or, to serve all the files as they are, name them with a pattern"
        )
    start = len(encoded(folder))

    @functools.cache
    def is_recognized(parent: bytes, name: bytes) -> bool:
        path = place_of(parent + name)
        # Opening a pipe to look at its content would hang.
        special = isinstance(path, Path) and os.path.exists(path) and not is_file(path)
        return not special and not _JOB_LITTER.search(parent[start:] + name) and recognizes(path)

    # A shard that is too damaged to recognize is still named like the others, and must be reported with them.
    series = {_DIGITS.sub(b"0", name) for _, name, _ in walk(folder, is_recognized, IgnoredFiles())}

    def wanted(parent: bytes, name: bytes) -> bool:
        in_series = _DIGITS.search(name) and _DIGITS.sub(b"0", name) in series
        return is_recognized(parent, name) or bool(in_series and not _JOB_LITTER.search(parent[start:] + name))

    for prefix, name, _ in walk(folder, wanted, ignored):
        yield folder / os.fsdecode(prefix + name)


def _contents(folder: Place) -> str:
    names = sorted(as_text(os.fsencode(name)) for name in matches(folder, "*"))
    return f"{folder} holds {few(names) or 'nothing'}"


def _describe(path: Place, name: str) -> DataFile:
    if isinstance(path, ObjectPath):
        state = path.state()
        return DataFile(replace(path, listed=state), name, *state)
    try:
        status = path.stat()
    except OSError as error:
        cause = "it is a link to a file that does not exist" if os.path.islink(path) else error.strerror
        raise PipelineError(f"{path}: {cause}") from None
    if not stat.S_ISREG(status.st_mode):
        raise PipelineError(f"{path}: this is a pipe or a device. Save its data to a file first")
    if not os.access(path, os.R_OK):
        raise PipelineError(f"{path}: the server's user may not read this file")
    return DataFile(path, name, status.st_size, status.st_mtime_ns)
