"""Remembers where `split` has placed each sample, and refuses a start at which some would be in another part.

A sample is placed by its key, which changes with its row number or its folder. It is recognized by its mark, which is a
hash of a row's values, or of a file's name and size. A row has a second mark without its first column of whole numbers,
which may be a counter that was renumbered.
"""

import contextlib
import functools
import logging
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline._display.terminal import counted
from feedline_server.cache import entries
from feedline_server.cache.checked_files import UnusableError
from feedline_server.cache.entries import MANIFEST, CacheEntry
from feedline_server.core.columns import value_at
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value, short_hashes
from feedline_server.core.samples import Column, Ids, Slice
from feedline_server.pipelines.split_overlap import PipelineSplit, are_nested
from feedline_server.pipelines.split_records import BLOCK_SAMPLES, PLACED, PlacedSamples, count_moved, gone
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.combined.mix import Mix
from feedline_server.sources.context import Context
from feedline_server.sources.folders.image_folder import ImageFolder, ImageFolderReader
from feedline_server.sources.generated import Generated
from feedline_server.sources.media.audio import AudioFolder
from feedline_server.sources.media.video import VideoFolder
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.sources.scanning import id_blocks, scan
from feedline_server.sources.subsets import Split

Marks: TypeAlias = NDArray[np.uint64]
_log = logging.getLogger("feedline")
_PURPOSE = "Noting the samples' parts"
_FILE = "placed"
_BAD = 0  # This marks a row that has no values.


class SplitHistory:
    """Keeps an entry in the cache for each pipeline and the folders that it reads."""

    def __init__(self, cache_dir: Path) -> None:
        self._folder = cache_dir / "splits"

    def check(self, splitting: PipelineSplit, whole: Reader, context: Context) -> None:
        split = splitting.definition.split
        if split is None or split.by is not None:
            return
        roots = sorted({data.root or str(context.shared.folder.resolve()) for data in splitting.data})
        stamp = digest_of_value([whole.fingerprint, whole.options, roots])
        with contextlib.suppress(UnusableError):
            entries.use(self._entry(splitting, roots), stamp, context.progress)
            return
        note = functools.partial(self._note, splitting, split, whole, context, roots, stamp)
        try:
            note(self._folder.parent)
        except OSError:  # The disk has no room for what is set aside.
            note(None)

    def _note(
        self,
        splitting: PipelineSplit,
        split: Split,
        whole: Reader,
        context: Context,
        roots: Sequence[str],
        stamp: str,
        scratch: Path | None,
    ) -> None:
        """Compares the samples' places with the earlier ones, and stores them."""
        own, earlier = self._entry(splitting, roots), dict(self._near(roots, context))
        blocks = _placed(split, splitting.definition.source, whole, context)
        # The parts of one source are opened one after another, so another pipeline may have noted these samples.
        same = [entry for entry in earlier.values() if entry.contents.get("stamp") == stamp]
        try:
            now = PlacedSamples(_Noted(same[0], same[0].contents["count"]) if same else blocks, scratch)
        except UnusableError:
            now = PlacedSamples(blocks, scratch)

        def write(folder: Path) -> dict[str, Any]:
            with (folder / _FILE).open("wb") as file:
                file.writelines(map(np.ndarray.tobytes, now))
                with contextlib.suppress(UnusableError):  # Samples that are gone stay known, since they may come back.
                    file.writelines(map(np.ndarray.tobytes, gone(_Noted(earlier[own]), now) if own in earlier else ()))
            return {"pipeline": splitting.name, "roots": roots, "stamp": stamp, "count": now.count}

        with contextlib.closing(now):
            self._refuse_moves(splitting.name, split, roots, earlier, now)
            with contextlib.suppress(entries.UnwritableError):  # A finished cache may be read-only.
                entries.obtain(own, stamp, write, context.progress, f"the split of {splitting.name}, in {roots[0]}")

    def _refuse_moves(
        self, name: str, split: Split, roots: Sequence[str], earlier: Mapping[Path, CacheEntry], now: PlacedSamples
    ) -> None:
        @functools.cache
        def moved(folder: Path) -> int:
            try:
                return count_moved(split, _Noted(earlier[folder]), now)
            except UnusableError as error:
                _warn_of_damage(folder, error)
                return 0

        mine = [folder for folder, entry in earlier.items() if entry.contents["pipeline"] == name]
        if count := max(map(moved, mine), default=0):
            ids = " ".join(folder.name for folder in earlier if moved(folder))
            raise PipelineError(
                f"split: {counted(count, 'sample')} of {', '.join(roots)} would be in another part than at an earlier "
                "start, so a model could be tested on what it was trained on. Samples are placed by their file's path "
                "and their row number, and those have changed. Put the data and `path` back as they were; or, to "
                "start afresh, split `by` a field such as an id, or accept the new parts with "
                f"`feedline cache prune {ids} --cache-dir {self._folder.parent}`"
            )

    def _entry(self, splitting: PipelineSplit, roots: Sequence[str]) -> Path:
        return self._folder / digest_of_value([splitting.name, roots])

    def _near(self, roots: Sequence[str], context: Context) -> Iterator[tuple[Path, CacheEntry]]:
        """Yields the entries of all pipelines that have read these folders, or folders above or below them."""
        for path in sorted(self._folder.glob(f"*/{MANIFEST}")):
            try:
                manifest = entries.manifest_of(path.parent)
                if any(are_nested(root, other) for root in roots for other in manifest["contents"]["roots"]):
                    yield path.parent, entries.use(path.parent, manifest["stamp"], context.progress)
            except UnusableError as error:
                if path.exists():
                    _warn_of_damage(path.parent, error)


@dataclass(frozen=True)
class _Noted:
    """The samples in an entry, or its first `count`, in blocks."""

    entry: CacheEntry
    count: int | None = None

    def __iter__(self) -> Iterator[Column]:
        file, step = self.entry.files[_FILE], BLOCK_SAMPLES * PLACED.itemsize
        end = len(file) if self.count is None else self.count * PLACED.itemsize
        return (file.read(start, min(start + step, end)).view(PLACED) for start in range(0, end, step))


def _warn_of_damage(folder: Path, error: UnusableError) -> None:
    _log.warning("The earlier split in %s cannot be compared with this one, because %s.", folder, error)


def _placed(split: Split, source: Source, whole: Reader, context: Context) -> Iterator[Column]:
    """Yields the marks and the place of each sample that has values, block by block."""
    places, start = split.places(source, whole, context), 0
    for marks in _marks(source, context):
        block = np.empty(marks.shape[1], PLACED)
        block["mark"], block["uncounted"] = marks
        block["place"] = places[start : start + len(block)]
        start += len(block)
        yield block[block["mark"] != _BAD]


def _marks(source: Source, context: Context) -> Iterator[Marks]:
    """Yields both marks of each sample, block by block."""
    if isinstance(source, Mix):
        for part in source.sources:
            yield from _marks(part, context)
        return
    reader = open_source(source, context)
    fields = [name for name, field in reader.schema.items() if field.kind in ("data", "boxes") and not field.classes]
    first = next(part for part in source.parts() if len(part.parts()) == 1)
    if not fields or isinstance(first, Generated | ImageFolder | AudioFolder | VideoFolder):
        for ids in id_blocks(len(reader), BLOCK_SAMPLES, context.progress, _PURPOSE):
            yield np.tile(_hashed(_names(first, reader, ids)), (2, 1))
        return
    counter = next((n for n in fields if reader.schema[n].dtype.kind in "iu" and not reader.schema[n].shape), None)
    for samples in scan(reader, fields, context.progress, _PURPOSE):
        marks = np.zeros((2, len(samples)), np.uint64)
        for name in fields:
            own = _of_field(samples, name, is_text=reader.schema[name].is_text)
            marks[: 1 if name == counter else 2] += _mixed(own ^ _hashed([name]))
        marks[:, ~samples.good()] = _BAD
        yield marks


def _names(first: Source, reader: Reader, ids: Ids) -> Iterable[str]:
    """Returns names to use as marks, where each sample has a file or an input that is costly to read."""
    if isinstance(first, Generated):  # Only an input that names a file is placed by anything but its own values.
        return (key if name in key else name for key, name in zip(reader.keys(ids), reader.families(ids), strict=True))
    names, folder = map(posixpath.basename, reader.keys(ids)), reader
    while isinstance(folder, ReaderWrapper):
        folder = folder.inner
    if isinstance(folder, ImageFolderReader):
        return map("{} {}".format, names, folder.file_sizes(ids).tolist())
    return names


def _of_field(samples: Slice, name: str, *, is_text: bool) -> Marks:
    column = samples.fields[name]
    if column.ndim == 1 and is_text:  # Text often has few different values.
        texts = column.tolist()
        numbers = {value: number for number, value in enumerate(dict.fromkeys(texts))}
        return _hashed(numbers)[np.fromiter(map(numbers.__getitem__, texts), np.intp, len(texts))]
    if column.ndim > 1 or column.dtype.kind not in "biuf":
        values = (b"" if row in samples.bad else value_at(samples, name, row) for row in range(len(samples)))
        return _hashed(column.tolist() if column.ndim == 1 else values)
    # One row more or less can change a column's type, and that must not change the marks of the others.
    with np.errstate(invalid="ignore", over="ignore"):
        whole, rounded = column.astype(np.int64), np.nan_to_num(column.astype(np.float32), nan=np.inf)
        return np.where(whole == column, whole.view(np.uint64), ~rounded.view(np.uint32).astype(np.uint64))


def _hashed(values: Iterable[object]) -> Marks:
    return short_hashes(map(_as_bytes, values))


def _as_bytes(value: object) -> bytes:
    if isinstance(value, np.ndarray):
        return b"\0".join(map(_as_bytes, value.flat)) if value.dtype == object else value.tobytes()
    return value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")


def _mixed(marks: Marks) -> Marks:
    """Spreads each bit over all, so that the sum of a row's fields tells rows apart."""
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        marks = (marks ^ (marks >> np.uint64(32))) * np.uint64(factor)
    return marks ^ (marks >> np.uint64(32))
