"""The first pass: profiles every field, lists the bad rows, and sets the chunks aside until their types are known."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.core.shortening import few
from feedline_server.sources.tabular.chunks import MAX_COLUMNS, Chunk
from feedline_server.sources.tabular.columns import Column, decide
from feedline_server.sources.tabular.leaves import flatten
from feedline_server.sources.tabular.profile import Profile
from feedline_server.sources.tabular.settings import Settings


@dataclass(frozen=True)
class Run:
    """Consecutive rows of one file."""

    file: str
    first_row: int
    good: NDArray[np.bool_]
    table: pa.Table
    """The good rows alone."""

    def key(self, good_row: int) -> str:
        return f"{self.file}:{self.first_row + np.flatnonzero(self.good)[good_row]}"

    def split(self, rows: int) -> Iterator["Run"]:
        taken = 0
        for start in range(0, len(self.good), rows):
            good = self.good[start : start + rows]
            count = int(good.sum())
            yield Run(self.file, self.first_row + start, good, self.table.slice(taken, count))
            taken += count


class Survey:
    def __init__(self, settings: Settings, spool: IO[bytes], parts: Mapping[str, IO[bytes]]) -> None:
        self.rows: Counter[str] = Counter()
        self.total = 0
        self._settings, self._spool, self._parts = settings, spool, parts
        self._profiles: dict[str, Profile] = {}
        self._spooled: list[tuple[str, int, int, int]] = []
        self._first_columns: tuple[str, list[str]] | None = None
        self._bad = 0
        self._first_cause = ""
        parts["cause_ends"].write(bytes(8))

    def add(self, chunk: Chunk) -> None:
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
        for name, leaves in flatten(table, file).items():
            if name not in self._profiles:
                self._profiles[name] = Profile(name)
            self._profiles[name].add(leaves, table.num_rows, file, self._settings.typed)
        self._check_width(len(self._profiles), file)

        self._spool.write(np.packbits(good).data)
        start = self._spool.tell()
        with pa.ipc.new_stream(self._spool, table.schema) as stream:
            stream.write_table(table)
        self._spooled.append((file, self.rows[file], chunk.rows, self._spool.tell() - start))
        self.rows[file] += chunk.rows
        self.total += chunk.rows

    def columns(self, where: str) -> list[Column]:
        if not self.total:
            raise PipelineError(f"{where}: there are no rows here")
        if not self._profiles:
            cause = f"no row can be read; the first is {self._first_cause}" if self._bad else "the rows have no fields"
            raise PipelineError(f"{where}: {cause}")
        # A struct that is null throughout a chunk looks like a field of its own there.
        structs = {name[:end] for name in self._profiles for end, letter in enumerate(name) if letter == "."}
        profiles = {name: profile for name, profile in self._profiles.items() if profile.dtypes or name not in structs}
        self._settings.check_names(profiles)
        return [decide(profile, self.total - self._bad, self._settings) for profile in profiles.values()]

    def runs(self) -> Iterator[Run]:
        self._spool.seek(0)
        for file, first_row, rows, size in self._spooled:
            good = np.unpackbits(np.frombuffer(self._spool.read((rows + 7) // 8), np.uint8), count=rows).view(bool)
            yield Run(file, first_row, good, pa.ipc.open_stream(self._spool.read(size)).read_all())

    def _list_bad(self, chunk: Chunk) -> None:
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
