"""NumPy's .npy and .npz files. An array's first axis counts the samples."""

import re
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from pathlib import Path

import numpy as np
import pyarrow as pa

from feedline._arguments import unknown
from feedline_server.definition import definition
from feedline_server.errors import PipelineError
from feedline_server.samples import Column
from feedline_server.shortening import few
from feedline_server.sources.tabular.arrays import from_numpy
from feedline_server.sources.tabular.chunks import MAX_RECORD_BYTES, Chunk, Chunks, DataFile, Scan
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage import Place

_CHUNK_BYTES = 16 << 20
_SHARD_NUMBER = re.compile(r"[-_. ]*\d+(-of-\d+)?")


@definition
class Numpy(FileSource, name="numpy"):
    """The rows of NumPy arrays. Each array in an .npz file is a field.

    .npy files whose names differ only in numbers are shards of one field, `data`. Otherwise each name is a field, as
    with x.npy and y.npy.

    Attributes:
        field: Takes all .npy files for shards of one field, with this name.
        arrays: Which arrays of an .npz file to serve. A mapping gives each field's array, as `{image: x_train}`.
    """

    _: KW_ONLY
    field: str | None = None
    arrays: Sequence[str] | Mapping[str, str] | None = None

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        return path.suffix.lower() in (".npy", ".npz")

    def parse(self, files: Sequence[DataFile], scan: Scan) -> Chunks:
        archives = [file for file in files if _is_archive(file)]
        if archives and len(archives) < len(files):
            plain = next(file for file in files if not _is_archive(file))
            raise PipelineError(
                f"{archives[0].name} is an .npz file and {plain.name} is not. Narrow `path` to one kind"
            )
        if archives and self.field is not None:
            raise PipelineError("`field:` is for .npy files. Name the fields of an .npz file under `arrays:`")
        if not archives and self.arrays is not None:
            raise PipelineError("`arrays:` is for .npz files. Choose .npy files with `path`")
        for file in archives:
            with tempfile.TemporaryDirectory(dir=scan.scratch) as folder:
                arrays = self._unpack(file, Path(folder))
                _refuse_unequal(arrays, f"{file.name}: its arrays", "Choose those that belong together with `arrays:`")
                yield from _chunks(file, arrays, file.size, scan)
        for shard in () if archives else self._shards(files, scan):
            with tempfile.TemporaryDirectory(dir=scan.scratch) as folder:
                arrays = {name: _map(_local(file, folder), file.name) for name, file in shard.items()}
                by_file = {file.name: arrays[name] for name, file in shard.items()}
                _refuse_unequal(by_file, "the files", "Narrow `path`; or, if they are parts of one array, set `field:`")
                first, *others = shard.values()
                scan.companions.update(others)
                yield from _chunks(first, arrays, sum(file.size for file in shard.values()), scan)

    def _shards(self, files: Sequence[DataFile], scan: Scan) -> list[dict[str, DataFile]]:
        """For each run of rows, the file of each field."""
        groups: dict[str, list[DataFile]] = {}
        for file in files:
            name = self.field or _SHARD_NUMBER.sub("", Path(file.name).stem).strip("-_. ") or "data"
            groups.setdefault(name, []).append(file)
        if len(groups) == 1:
            if len(files) > 1:
                scan.notes.append(f"the {len(files):,} files are shards of one array, along its first axis")
            return [{self.field or "data": file} for file in files]
        places = [[(Path(f.name).parent, re.findall(r"\d+", f.name)) for f in group] for group in groups.values()]
        if len(files) > len(groups) and any(place != places[0] for place in places):
            counts = few([f'{len(group):,} for "{name}"' for name, group in groups.items()])
            raise PipelineError(
                f"the files look like several fields, but their folders and numbers do not pair up: {counts}. Narrow "
                "`path`; or, if they are parts of one array, set `field:`"
            )
        scan.notes.append(f"each file name is a field ({few(list(groups))}); `field:` would join them end to end")
        return [dict(zip(groups, shard, strict=True)) for shard in zip(*groups.values(), strict=True)]

    def _unpack(self, file: DataFile, folder: Path) -> dict[str, Column]:
        """Arrays in an archive cannot be mapped, and loading them whole would limit their size to memory."""
        arrays = {}
        try:
            with file.path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
                members = {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}
                chosen = members if self.arrays is None else self.arrays
                fields = self.arrays if isinstance(self.arrays, Mapping) else {name: name for name in chosen}
                for number, (field, name) in enumerate(fields.items()):
                    if name not in members:
                        raise PipelineError(f"{file.name}: {unknown('array', name, members)}")
                    with archive.open(members[name]) as member, (folder / str(number)).open("wb") as copy:
                        shutil.copyfileobj(member, copy)
                    arrays[field] = _map(folder / str(number), f'{file.name}: "{name}"')
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise PipelineError(f"{file.name}: cannot be read as an .npz file: {error}. Replace the file") from None
        if not arrays:
            raise PipelineError(f"{file.name}: there are no arrays to serve in this archive")
        return arrays


def _is_archive(file: DataFile) -> bool:
    try:
        with file.path.open("rb") as stream:
            return stream.read(2) == b"PK"
    except OSError as error:
        raise PipelineError(f"{file.name}: cannot read the file: {error.strerror}") from None


def _local(file: DataFile, folder: str) -> Path:
    """An object cannot be mapped, so it is copied to `folder`."""
    if isinstance(file.path, Path):
        return file.path
    with file.path.open("rb") as stream, tempfile.NamedTemporaryFile(dir=folder, delete=False) as copy:
        shutil.copyfileobj(stream, copy)
    return Path(copy.name)


def _map(path: Path, what: str) -> Column:
    try:
        array: Column = np.lib.format.open_memmap(path, "r")
    except (ValueError, OSError, OverflowError, SyntaxError, TypeError, tokenize.TokenError) as error:
        if "Python objects" in str(error):
            raise PipelineError(
                f"{what} holds pickled Python objects, which are never loaded. Save it with a dtype of numbers or text"
            ) from None
        cause = "it is cut short" if "mmap length" in str(error) else error
        raise PipelineError(f"{what} cannot be read as a NumPy array: {cause}. Replace the file") from None
    if not array.ndim:
        raise PipelineError(f"{what} is a single value, with no axis of samples. Leave it out of `path` or `arrays:`")
    return array


def _refuse_unequal(arrays: Mapping[str, Column], subject: str, advice: str) -> None:
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = few([f"{name} has {len(array):,}" for name, array in arrays.items()], shown=10)
        raise PipelineError(f"{subject} would be fields of the same samples, but differ in rows: {lengths}. {advice}")


def _chunks(file: DataFile, arrays: Mapping[str, Column], size: int, scan: Scan) -> Iterator[Chunk]:
    rows = len(next(iter(arrays.values())))
    row_bytes = sum(array[:1].nbytes for array in arrays.values())
    if row_bytes > MAX_RECORD_BYTES:
        raise PipelineError(f"{file.name}: a row takes {row_bytes:,} bytes; the limit is {MAX_RECORD_BYTES >> 20} MiB")
    # Narrow rows cost more in bookkeeping than in data.
    step = max(1, _CHUNK_BYTES // max(row_bytes, 64))
    for start in range(0, rows, step):
        stop = min(rows, start + step)
        columns = {name: from_numpy(array[start:stop], f'{file.name}: "{name}"') for name, array in arrays.items()}
        yield Chunk(file, stop - start, pa.table(columns))
        scan.advance(size * stop // rows - size * start // rows)
    if not rows:
        scan.advance(size)
