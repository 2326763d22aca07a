"""Remembers where `split` has placed each sample, and refuses a start at which some would be in another part.

A sample is placed by its key, which changes with its row number or its folder. It is recognized by its mark, which is a
hash of a row's values, or of a file's name and size. A row has a second mark without its first column of whole numbers,
which may be a counter that was renumbered.
"""

import contextlib
import hashlib
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline._display.terminal import counted
from feedline_server.cache import entries
from feedline_server.cache.entries import MANIFEST, CacheEntry, UnusableError, parse
from feedline_server.core.columns import value_at
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Column, Slice
from feedline_server.pipelines.split_overlap import PipelineSplit, are_nested
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.combined.mix import Mix
from feedline_server.sources.context import Context
from feedline_server.sources.folders.image_folder import ImageFolder, ImageFolderReader
from feedline_server.sources.generated import Generated
from feedline_server.sources.media.audio import AudioFolder
from feedline_server.sources.media.video import VideoFolder
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.sources.scanning import scan
from feedline_server.sources.subsets import Split

Marks: TypeAlias = NDArray[np.uint64]
_PLACED = np.dtype([("mark", "<u8"), ("uncounted", "<u8"), ("place", "<f8")])
_FILE = "placed"
_BAD = 0  # This marks a row that has no values.


class SplitHistory:
    """Keeps an entry in the cache for each pipeline and the folders that it reads."""

    def __init__(self, cache_dir: Path) -> None:
        self._folder = cache_dir / "splits"
        self._latest: tuple[str, Column] | None = None  # The parts of one source are opened one after another.

    def check(self, splitting: PipelineSplit, whole: Reader, context: Context) -> None:
        split = splitting.definition.split
        if split is None or split.by is not None:
            return
        roots = sorted({data.root or str(context.shared.folder.resolve()) for data in splitting.data})
        own = self._folder / digest_of_value([splitting.name, roots])
        stamp = digest_of_value([whole.fingerprint, whole.options, roots])
        with contextlib.suppress(UnusableError):
            entries.use(own, stamp)
            return
        if self._latest is None or self._latest[0] != stamp:
            placed = np.empty(len(whole), _PLACED)
            marks = [*_marks(splitting.definition.source, context)]
            placed["mark"], placed["uncounted"] = np.concatenate(marks, axis=1)
            placed["place"] = split.places(whole, context.progress)
            self._latest = stamp, placed[placed["mark"] != _BAD]
        now, earlier = self._latest[1], dict(self._near(roots))

        mine = [folder for folder, entry in earlier.items() if entry.contents["pipeline"] == splitting.name]
        if count := max((_count_moved(split, earlier[folder], now) for folder in mine), default=0):
            ids = " ".join(folder.name for folder, entry in earlier.items() if _count_moved(split, entry, now))
            raise PipelineError(
                f"split: {counted(count, 'sample')} of {', '.join(roots)} would be in another part than at an earlier "
                "start, so a model could be tested on what it was trained on. Samples are placed by their file's path "
                "and their row number, and those have changed. Put the data and `path` back as they were; or, to "
                "start afresh, split `by` a field such as an id, or accept the new parts with "
                f"`feedline cache prune {ids} --cache-dir {self._folder.parent}`"
            )

        def write(folder: Path) -> dict[str, Any]:
            before = _placed(earlier[own]) if own in earlier else now[:0]
            # Samples that are gone stay known, since they may come back.
            np.concatenate([now, before[~np.isin(before["mark"], now["mark"])]]).tofile(folder / _FILE)
            return {"pipeline": splitting.name, "roots": roots}

        with contextlib.suppress(entries.UnwritableError):  # A finished cache may be read-only.
            entries.obtain(own, stamp, write, context.progress, f"the split of {splitting.name}, in {roots[0]}")

    def _near(self, roots: Sequence[str]) -> Iterator[tuple[Path, CacheEntry]]:
        """Yields the entries of all pipelines that have read these folders, or folders above or below them."""
        for path in sorted(self._folder.glob(f"*/{MANIFEST}")):
            with contextlib.suppress(OSError, UnusableError):
                manifest = parse(path.read_bytes())
                if any(are_nested(root, other) for root in roots for other in manifest["contents"]["roots"]):
                    yield path.parent, entries.use(path.parent, manifest["stamp"])


def _placed(entry: CacheEntry) -> Column:
    return np.frombuffer(entry.files[_FILE], _PLACED)


def _count_moved(split: Split, earlier: CacheEntry, now: Column) -> int:
    """Counts the samples that would change their part, by today's shares: whoever changes those expects moves."""
    before = _placed(earlier)
    return max(
        _moved_by_mark(split, before, now, "mark"),
        _moved_by_mark(split, _with_unique_marks(before), _with_unique_marks(now), "uncounted"),
    )


def _with_unique_marks(placed: Column) -> Column:
    """Returns the samples whose second mark is unique."""
    _, firsts, counts = np.unique(placed["uncounted"], return_index=True, return_counts=True)
    return np.asarray(placed[firsts[counts == 1]])


def _moved_by_mark(split: Split, before: Column, now: Column, mark: str) -> int:
    """Counts the samples that are in another part than before. Samples with equal marks are interchangeable."""
    both = np.concatenate([before, now])
    marks, numbers = np.unique(both[mark], return_inverse=True)
    parts, change = split.parts_at(both["place"]), np.where(np.arange(len(both)) < len(before), -1, 1)
    lost, gained = np.zeros(len(marks)), np.zeros(len(marks))
    for part in range(len(split.parts)):
        net = np.bincount(numbers, change * (parts == part), len(marks))
        lost, gained = lost - net.clip(max=0), gained + net.clip(min=0)
    return int(np.minimum(lost, gained).sum())


def _marks(source: Source, context: Context) -> Iterator[Marks]:
    """Yields both marks of each sample, block by block."""
    if isinstance(source, Mix):
        for part in source.sources:
            yield from _marks(part, context)
        return
    reader = open_source(source, context)
    fields = [name for name, field in reader.schema.items() if not field.is_picture and not field.classes]
    if (names := _names(source, reader, context, has_values=bool(fields))) is not None:
        yield np.tile(_hashed(names), (2, 1))
        return
    counter = next((n for n in fields if reader.schema[n].dtype.kind in "iu" and not reader.schema[n].shape), None)
    for samples in scan(reader, fields, context.progress, "Noting the samples' parts"):
        marks = np.zeros((2, len(samples)), np.uint64)
        for name in fields:
            marks[: 1 if name == counter else 2] += _mixed(_of_field(samples, name) ^ _hashed([name]))
        marks[:, ~samples.good()] = _BAD
        yield marks


def _names(source: Source, reader: Reader, context: Context, *, has_values: bool) -> Iterable[str] | None:
    """Returns names to use as marks where each sample has a file or an input that is costly to read, or else None."""
    first, ids = next(part for part in source.parts() if len(part.parts()) == 1), np.arange(len(reader))
    if isinstance(first, Generated):  # Only an input that names a file is placed by anything but its own values.
        return (key if name in key else name for key, name in zip(reader.keys(ids), reader.families(ids), strict=True))
    if has_values and not isinstance(first, ImageFolder | AudioFolder | VideoFolder):
        return None
    names, folder = map(posixpath.basename, reader.keys(ids)), reader
    while isinstance(folder, ReaderWrapper):
        folder = folder.inner
    if isinstance(folder, ImageFolderReader):
        return map("{} {}".format, names, folder.file_sizes.tolist())
    return names


def _of_field(samples: Slice, name: str) -> Marks:
    column = samples.fields[name]
    if column.ndim > 1 or column.dtype.kind not in "biuf":
        values = (b"" if row in samples.bad else value_at(samples, name, row) for row in range(len(samples)))
        return _hashed(column.tolist() if column.ndim == 1 else values)
    # One row more or less can change a column's type, and that must not change the marks of the others.
    with np.errstate(invalid="ignore", over="ignore"):
        whole, rounded = column.astype(np.int64), np.nan_to_num(column.astype(np.float32), nan=np.inf)
        return np.where(whole == column, whole.view(np.uint64), ~rounded.view(np.uint32).astype(np.uint64))


def _hashed(values: Iterable[object]) -> Marks:
    digests = b"".join(hashlib.blake2b(_as_bytes(value), digest_size=8).digest() for value in values)
    return np.frombuffer(digests, np.uint64)


def _as_bytes(value: object) -> bytes:
    if isinstance(value, np.ndarray):
        return b"\0".join(map(_as_bytes, value.flat)) if value.dtype == object else value.tobytes()
    return value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")


def _mixed(marks: Marks) -> Marks:
    """Spreads each bit over all, so that the sum of a row's fields tells rows apart."""
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        marks = (marks ^ (marks >> np.uint64(32))) * np.uint64(factor)
    return marks ^ (marks >> np.uint64(32))
