"""From a source's `path` to its files, in order, with names that are the same wherever the data is mounted."""

import functools
import glob
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from feedline_server.errors import PipelineError
from feedline_server.sources.base import Context
from feedline_server.sources.listing import Ignored, as_text, is_litter, walk
from feedline_server.sources.tabular.chunks import DataFile

# What Spark and Hadoop write beside their output. Some of it is in the data's own format.
_JOB_LITTER = re.compile(rb"(\A|/)_(SUCCESS|temporary|(common_|spark_)?metadata|(started|committed)_\w+)(/|\Z)")
_DIGITS = re.compile(rb"[0-9]+")
_MAGIC = re.compile(r"[*?[]")


def find_files(
    paths: Sequence[Path], kind: str, recognizes: Callable[[Path], bool], context: Context
) -> tuple[list[DataFile], list[str]]:
    """The files, and notes on what was passed over. One that is named or matched need not be recognized."""
    if not paths:
        raise PipelineError("path: the list is empty; name at least one file")
    ignored = Ignored()
    roots, found = [], {}
    with context.progress(f"Listing {paths[0]}", "files") as advance:
        for given in paths:
            path = context.resolve(given).absolute()
            root, matches = _expand(path, ignored)
            roots.append(os.path.abspath(root))
            count = 0
            for match in matches:
                for file in _within(match, recognizes, ignored) if os.path.isdir(match) else [match]:
                    found[os.path.abspath(file)] = file
                    count += 1
                    advance(1)
            if not count:
                others = f"only other files: {ignored}" if ignored.kinds else "no files at all"
                raise PipelineError(f"{path}: there are no {kind} files here. Found {others}")
    start = len(os.path.commonpath(roots).rstrip("/")) + 1
    files = [_describe(found[path], as_text(os.fsencode(path[start:]))) for path in sorted(found, key=os.fsencode)]
    return files, [f"ignored: {ignored}"] if ignored.kinds else []


def _expand(path: Path, ignored: Ignored) -> tuple[Path, list[Path]]:
    """The folder that names start from, and the files and folders that `path` stands for."""
    if os.path.lexists(path):
        return path if os.path.isdir(path) else path.parent, [path]
    root = next(parent for parent in path.parents if os.path.isdir(parent))
    pattern = str(path.relative_to(root))
    if not _MAGIC.search(pattern):
        raise PipelineError(f"{path}: no such file or folder. {_contents(root)}")
    if pattern == "**":
        return root, [root]
    matches = []
    for name in glob.glob(pattern.removesuffix("/**"), root_dir=root, recursive=True):
        encoded = os.fsencode(name)
        if _JOB_LITTER.search(encoded) or any(map(is_litter, encoded.split(b"/"))):
            ignored.kinds["hidden or system"] += 1
        else:
            matches.append(root / name)
    if not matches:
        raise PipelineError(f"{path}: no file matches this pattern. {_contents(root)}")
    return root, matches


def _within(folder: Path, recognizes: Callable[[Path], bool], ignored: Ignored) -> Iterator[Path]:
    if os.path.isdir(folder / "_delta_log"):
        raise PipelineError(
            f"{folder}: this is a Delta table, whose files also hold rows that were deleted or replaced. Export it as "
            "plain Parquet; or, to serve all the files as they are, name them with a pattern"
        )
    start = len(os.fsencode(folder))

    @functools.cache
    def is_recognized(parent: bytes, name: bytes) -> bool:
        path = Path(os.fsdecode(parent + name))
        # Opening a pipe to look at its content would hang.
        special = os.path.exists(path) and not os.path.isfile(path)
        return not special and not _JOB_LITTER.search(parent[start:] + name) and recognizes(path)

    # A shard that is too damaged to recognize is still named like the others, and must be reported with them.
    series = {_DIGITS.sub(b"0", name) for _, name, _ in walk(folder, is_recognized, Ignored())}

    def wanted(parent: bytes, name: bytes) -> bool:
        in_series = _DIGITS.search(name) and _DIGITS.sub(b"0", name) in series
        return is_recognized(parent, name) or bool(in_series and not _JOB_LITTER.search(parent[start:] + name))

    for prefix, name, _ in walk(folder, wanted, ignored):
        yield folder / os.fsdecode(prefix + name)


def _contents(folder: Path) -> str:
    names = sorted(as_text(os.fsencode(name)) for name in glob.glob("*", root_dir=folder))
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return f"{folder} holds {', '.join(names[:5]) or 'nothing'}{more}"


def _describe(path: Path, name: str) -> DataFile:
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
