"""Builds an index in two passes: one surveys the parsed chunks, and one writes them in their final types."""

import errno
import hashlib
import io
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from feedline_server.cache.checked_files import MemoryFile
from feedline_server.cache.repair import RepairedEntry
from feedline_server.core.errors import PipelineError, few
from feedline_server.core.fingerprint import digest
from feedline_server.host.progress import ProgressView
from feedline_server.sources.tabular.chunks import (
    CHUNK_BYTES,
    MAX_COLUMNS,
    MAX_EMPTY_PLACES,
    MAX_PLACES_PER_VALUE,
    MAX_RECORD_BYTES,
    MAX_RECORD_SIZE,
    WRITE_FAULTS,
    Chunks,
    DataFile,
    TableChunk,
    TableScan,
)
from feedline_server.sources.tabular.columns import ColumnPlan, plan_column, summarize
from feedline_server.sources.tabular.expansion import decoded_bytes, spans
from feedline_server.sources.tabular.layout import PARTS, IndexLayout
from feedline_server.sources.tabular.leaves import flatten
from feedline_server.sources.tabular.profile import FieldProfile
from feedline_server.sources.tabular.reader import TableReader
from feedline_server.sources.tabular.settings import FieldSettings
from feedline_server.sources.tabular.stored import StoredIndex
from feedline_server.sources.tabular.writer import IndexWriter, TableRun
from feedline_server.storage.paths import open_raw, state_of

_BLOCK_BYTES = 4 << 20
_USUAL_BYTES = 6 * CHUNK_BYTES  # What it takes to index chunks of the usual size.


def index_files(
    files: Sequence[DataFile],
    parse: Callable[[Sequence[DataFile], TableScan], Chunks],
    settings: FieldSettings,
    where: str,
    free_memory: Callable[[], int | None],
    progress: ProgressView,
    folder: Path,
) -> dict[str, Any]:
    """Writes the parts of an index to `folder`, and returns its layout, its notes and a digest of the files."""
    with ExitStack() as stack:
        parts = {name: stack.enter_context((folder / name).open("wb")) for name in PARTS}
        survey = _TableSurvey(settings, stack.enter_context(tempfile.TemporaryFile(dir=folder)), parts)
        # Hashing runs beside the parser, so the two mostly share one read of the disk.
        hashing, stopped = stack.enter_context(ThreadPoolExecutor(1, "feedline-digest")), threading.Event()
        stack.callback(stopped.set)
        content = hashing.submit(_digest, files, stopped)
        try:
            with (
                tempfile.TemporaryDirectory(dir=folder) as scratch,
                progress(f"Reading {where}", "bytes", sum(file.size for file in files)) as advance,
            ):
                scan = TableScan(advance, Path(scratch), room=_room(free_memory()))
                for chunk in parse(files, scan):
                    survey.add(chunk)
                    del chunk  # It may be one huge row, and so may the next.
                pa.default_memory_pool().release_unused()  # The second pass takes its memory from another allocator.
                content.result()
        except (PipelineError, OSError) as error:
            _refuse_changed(files)  # A file that has changed is the likelier cause.
            if isinstance(error, OSError) and error.errno not in WRITE_FAULTS:
                raise PipelineError(f"{where}: cannot be read: {error}") from None
            raise
        _refuse_changed(files)

        columns = survey.columns(where)
        writer = IndexWriter(columns, parts)
        if (needed := writer.row_bytes * survey.total) > (free := shutil.disk_usage(folder).free):
            raise OSError(errno.ENOSPC, f"it needs at least {needed:,} bytes, and {free:,} are free")
        with progress(f"Indexing {where}", "rows", survey.total) as advance:
            rows = {file.name: survey.rows[file.name] for file in files if file not in scan.companions}
            layout = writer.write(survey.runs(), rows, advance)
    return {
        "layout": layout.to_plain(),
        "notes": [*scan.summary(), *summarize(columns)],
        "digest": content.result(),
        "corrected": sorted(scan.corrected.union(*(column.corrected for column in columns))),
        "wide": [column.name for column in columns if column.wide],
        "units": {column.name: column.time[1] for column in columns if column.time},
    }


def index_in_memory(name: str, chunks: Chunks, settings: FieldSettings) -> TableReader:
    """Indexes chunks that come from no file. `name` stands for the file in keys and messages."""
    parts = {part: io.BytesIO() for part in PARTS}
    layout, notes = _index_chunks(name, chunks, _TableSurvey(settings, io.BytesIO(), parts), parts)
    stored = StoredIndex(layout, {part: MemoryFile(data.getvalue()) for part, data in parts.items()})
    reader = TableReader(RepairedEntry(stored))
    reader.notes = notes
    return reader


def index_in_folder(name: str, chunks: Chunks, settings: FieldSettings, folder: Path) -> dict[str, Any]:
    """Writes the index of chunks that come from no one file to `folder`, and returns its layout and its notes."""
    with ExitStack() as stack:
        parts = {part: stack.enter_context((folder / part).open("wb")) for part in PARTS}
        survey = _TableSurvey(settings, stack.enter_context(tempfile.TemporaryFile(dir=folder)), parts)
        layout, notes = _index_chunks(name, chunks, survey, parts)
    return {"layout": layout.to_plain(), "notes": notes}


def _index_chunks(
    name: str, chunks: Chunks, survey: "_TableSurvey", parts: Mapping[str, IO[bytes]]
) -> tuple[IndexLayout, list[str]]:
    for chunk in chunks:
        survey.add(chunk)
    columns = survey.columns(name)
    return IndexWriter(columns, parts).write(survey.runs(), survey.rows, lambda count: None), summarize(columns)


def _room(free: int | None) -> int | None:
    """Returns the memory for large pages and batches. Those that are no larger than a chunk are never refused."""
    return None if free is None else max(free - _USUAL_BYTES, _USUAL_BYTES)


def _digest(files: Sequence[DataFile], stopped: threading.Event) -> str:
    digests = bytearray()
    for file in files:
        hasher = hashlib.sha256()  # SHA-256 is twice as fast as BLAKE2 where the processor supports it.
        try:
            with open_raw(file.path) as stream:
                while not stopped.is_set() and (block := stream.read(_BLOCK_BYTES)):
                    hasher.update(block)
        except OSError as error:
            raise PipelineError(f"{file.name}: cannot read the file: {error.strerror}") from None
        digests += hasher.digest()
        if stopped.is_set():
            break
    return digest(digests)


def _refuse_changed(files: Sequence[DataFile]) -> None:
    """Raises if a local file has changed during indexing. For objects, each read has compared the ETag."""
    for file in files:
        try:
            state = state_of(file.path)
        except OSError as error:
            raise PipelineError(f"{file.name}: cannot read the file: {error.strerror}") from None
        if state != file.state:
            raise PipelineError(
                f"{file.name}: the file changed while it was being indexed. Start again once it is fully written"
            ) from None


class _TableSurvey:
    """Profiles every field, lists the bad rows, and sets the chunks aside until their types are known."""

    def __init__(self, settings: FieldSettings, spool: IO[bytes], parts: Mapping[str, IO[bytes]]) -> None:
        self.rows: Counter[str] = Counter()
        self.total = 0
        self._settings, self._spool, self._parts = settings, spool, parts
        self._profiles: dict[str, FieldProfile] = {}
        self._spooled: list[tuple[str, int, int, int]] = []
        self._first_columns: tuple[str, list[str]] | None = None
        self._bad = self._values = 0
        self._first_cause = ""
        parts["cause_ends"].write(bytes(8))

    def add(self, chunk: TableChunk) -> None:
        if not chunk.rows:
            return
        file, table = chunk.file.name, chunk.table
        good = np.ones(chunk.rows, bool)
        if chunk.bad:
            good[list(chunk.bad)] = False
            self._list_bad(chunk)
            table = table.filter(pa.array(good)) if table.num_columns else table
        if not self._settings.sparse and good.any():
            self._compare_columns(file, table.column_names)
        self._check_width(table.num_columns, file)
        for run in _decodable(TableRun(file, self.rows[file], good, table)):
            for name, leaves in flatten(run.table, file).items():
                if name not in self._profiles:
                    self._profiles[name] = FieldProfile(name)
                self._profiles[name].add(leaves, run.table.num_rows, file, self._settings.typed)
                self._values += len(leaves.values) - leaves.values.null_count
        self._check_width(len(self._profiles), file)
        self._check_density(self.total + chunk.rows - self._bad, file)

        self._spool.write(np.packbits(good).data)
        start = self._spool.tell()
        with pa.ipc.new_stream(self._spool, table.schema) as stream:
            stream.write_table(table)
        self._spooled.append((file, self.rows[file], chunk.rows, self._spool.tell() - start))
        self.rows[file] += chunk.rows
        self.total += chunk.rows

    def columns(self, where: str) -> list[ColumnPlan]:
        if not self.total:
            raise PipelineError(f"{where}: there are no rows here")
        if not self._profiles:
            cause = f"no row can be read; the first is {self._first_cause}" if self._bad else "the rows have no fields"
            raise PipelineError(f"{where}: {cause}")
        # A struct that is null throughout a chunk looks like a field of its own there.
        structs = {name[:end] for name in self._profiles for end, letter in enumerate(name) if letter == "."}
        profiles = {name: profile for name, profile in self._profiles.items() if profile.dtypes or name not in structs}
        self._settings.check_names(profiles)
        return [plan_column(profile, self.total - self._bad, self._settings) for profile in profiles.values()]

    def runs(self) -> Iterator[TableRun]:
        self._spool.seek(0)
        for file, first_row, rows, size in self._spooled:
            good = np.unpackbits(np.frombuffer(self._spool.read((rows + 7) // 8), np.uint8), count=rows).view(bool)
            table = pa.ipc.open_stream(self._spool.read(size)).read_all()
            yield from _decodable(TableRun(file, first_row, good, table))

    def _list_bad(self, chunk: TableChunk) -> None:
        rows = sorted(chunk.bad)
        causes = [f"{chunk.bad[row].reason} {chunk.bad[row].cause}".encode(errors="backslashreplace") for row in rows]
        ends = self._parts["causes"].tell() + np.cumsum([len(cause) for cause in causes], dtype=np.int64)
        self._parts["bad_ids"].write((self.total + np.array(rows, np.int64)).data)
        self._parts["cause_ends"].write(ends.data)
        self._parts["causes"].write(b"".join(causes))
        self._first_cause = self._first_cause or f"in {chunk.file.name}: {chunk.bad[rows[0]].cause}"
        self._bad += len(rows)

    def _compare_columns(self, file: str, names: list[str]) -> None:
        first, expected = self._first_columns = self._first_columns or (file, names)
        if differing := set(names) ^ set(expected):
            sides = [
                (side, [f'"{n}"' for n in has if n in differing]) for side, has in [(first, expected), (file, names)]
            ]
            differences = "; ".join(f"only {side} has {few(own)}" for side, own in sides if own)
            raise PipelineError(
                f"{first} and {file} have different columns: {differences}. Narrow `path` to files that belong together"
            )

    def _check_width(self, fields: int, file: str) -> None:
        if fields > MAX_COLUMNS:
            raise PipelineError(f"{file}: there are {fields:,} fields, and the limit is {MAX_COLUMNS:,}")

    def _check_density(self, rows: int, file: str) -> None:
        places = rows * len(self._profiles)
        if self._settings.sparse and places > max(MAX_EMPTY_PLACES, MAX_PLACES_PER_VALUE * self._values):
            raise PipelineError(
                f"{file}: the first {rows:,} rows have {len(self._profiles):,} different fields, such as "
                f'"{next(reversed(self._profiles))}", and fill less than 1 in {MAX_PLACES_PER_VALUE:,} of them, which '
                "is the limit. If the names are data, store them as values, as in a list of names and a list of numbers"
            )


def _decodable(run: TableRun) -> Iterator[TableRun]:
    """Cuts a run whose rows share long values into runs that fit in memory with a copy for each row."""
    sizes = decoded_bytes(run.table)
    if not sizes.any():
        yield run
        return
    if sizes.max() > MAX_RECORD_BYTES:
        raise PipelineError(
            f"{run.key(int(sizes.argmax()))}: the row takes {sizes.max():,} bytes, and the limit is "
            f"{MAX_RECORD_SIZE}. Divide it into several rows"
        )
    edges = [0, *np.flatnonzero(run.good)[1:].tolist(), len(run.good)]
    for start, stop in spans(sizes):
        yield TableRun(
            run.file, run.first_row + edges[start], run.good[edges[start] : edges[stop]], run.table[start:stop]
        )
