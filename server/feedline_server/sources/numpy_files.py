"""The source for NumPy's .npy and .npz files."""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TypeVar

import numpy as np

from feedline._protocol.arguments import unknown
from feedline_server.cache.entries import CacheEntry
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, few
from feedline_server.sources.array_files import ArrayFile
from feedline_server.sources.context import Context
from feedline_server.sources.folders.splits import named_as_splits, role_of, words_of
from feedline_server.sources.reader import Reader
from feedline_server.sources.tabular.chunks import (
    MAX_RECORD_BYTES,
    MAX_RECORD_SIZE,
    Chunks,
    DataFile,
    TableChunk,
    TableScan,
)
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage import Place

_CHUNK_BYTES = 16 << 20
_SHARD_NUMBER = re.compile(r"[-_. ]*\d+(-of-\d+)?")
_FIELD_WORD = re.compile(
    r"(x|y|input|output|target|label|feature|feat|mask|gt|truth|annotation|seg|segmentation|response|prediction)s?"
)
_T = TypeVar("_T")


@definition
class Numpy(FileSource, name="numpy"):
    """Serves the rows of NumPy arrays in `.npy` and `.npz` files. An array's first axis counts the samples.

    Each array in an `.npz` file is a field. `.npy` files whose names differ only in numbers are shards of one field,
    `data`. Otherwise each name is a field (`x.npy`, `y.npy`), or each folder is (`x/0.npy`, `y/0.npy`).

    Attributes:
        field: Joins all `.npy` files end to end, as one field with this name.
        arrays: The arrays to serve, by the names of `.npz` members, `.npy` files or their folders. A mapping renames
            them, as in `{image: x_train}`.
    """

    _: KW_ONLY
    field: str | None = None
    arrays: Sequence[str] | Mapping[str, str] | None = None

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        return path.suffix.lower() in (".npy", ".npz")

    def open(self, context: Context) -> Reader:
        reader = FileSource.open(self, context)
        splits = {split: name for name, split in named_as_splits(reader.schema).items()}
        if self.arrays is None and len(splits) > 1 and reader.files[0][0].lower().endswith(".npz"):
            one, other, *_ = splits.values()
            raise PipelineError(
                f'{reader.files[0][0]}: "{one}" and "{other}" look like different splits, and would be fields of the '
                "same samples. Give each split a pipeline, and choose its `arrays:`"
            )
        return reader

    def _is_outdated(self, released: CacheEntry) -> bool:
        """Also rejects an index that has joined folders end to end, since they may be fields."""
        folders = {_SHARD_NUMBER.sub("", name.rpartition("/")[0]) for name in released.contents["layout"]["rows"]}
        return (self.field is None and len(folders) > 1) or FileSource._is_outdated(self, released)

    def parse(self, files: Sequence[DataFile], scan: TableScan) -> Chunks:
        archives = [file for file in files if _is_archive(file)]
        if archives and len(archives) < len(files):
            plain = next(file for file in files if not _is_archive(file))
            raise PipelineError(
                f"{archives[0].name} is an .npz file and {plain.name} is not. Narrow `path` to one kind"
            )
        if archives and self.field is not None:
            raise PipelineError("`field:` is for .npy files. Name the fields of an .npz file under `arrays:`")
        if self.field is not None and self.arrays is not None:
            raise PipelineError("give `field:` or `arrays:`, not both")
        for file in archives:
            with tempfile.TemporaryDirectory(dir=scan.scratch) as folder:
                arrays = self._unpack(file, Path(folder))
                _refuse_unequal(arrays, f"{file.name}: its arrays", "Choose those that belong together with `arrays:`")
                yield from _chunks(file, arrays, file.size, scan)
        for shard in () if archives else self._shards(files, scan):
            with tempfile.TemporaryDirectory(dir=scan.scratch) as folder:
                arrays = {name: ArrayFile(_local(file, folder), file.name) for name, file in shard.items()}
                by_file = {file.name: arrays[name] for name, file in shard.items()}
                _refuse_unequal(by_file, "the files", "Narrow `path`; or, if they are parts of one array, set `field:`")
                first, *others = shard.values()
                scan.companions.update(others)
                yield from _chunks(first, arrays, sum(file.size for file in shard.values()), scan)

    def _shards(self, files: Sequence[DataFile], scan: TableScan) -> list[dict[str, DataFile]]:
        """Returns the shards in order, each as the file of every field."""
        by_name, by_folder = _grouped(files, [_name_of(file.name) for file in files]), _by_folder(files)
        asked = [*(self.arrays.values() if isinstance(self.arrays, Mapping) else self.arrays or ())]
        if asked:
            in_folders = asked[0] in by_folder and len(by_folder) > 1
        else:
            in_folders = self.field is None and _are_fields(by_folder, len(by_name), scan)
        if self.field is not None or not (asked or in_folders or len(by_name) > 1):
            if len(files) > 1:
                scan.notes.append(f"the {len(files):,} files are shards of one array, along its first axis")
            return [{self.field or "data": file} for file in files]

        groups = self._chosen(by_folder if in_folders else by_name, "path")
        scan.companions.update(set(files).difference(*groups.values()))
        if in_folders:
            # x/1.npy goes with y/1.npy, and x/x_1.npy with y/y_1.npy.
            named = any(len({_name_of(file.name) for file in group}) > 1 for group in groups.values())
            places = [[(_numbers(f.name), named and _name_of(f.name)) for f in group] for group in groups.values()]
            pair_up = all(sorted(place) == sorted(places[0]) for place in places)
            for group in groups.values():
                group.sort(key=lambda file: (_numbers(file.name), _name_of(file.name)))
        else:
            spots = [[(Path(f.name).parent, _numbers(f.name)) for f in group] for group in groups.values()]
            pair_up = all(len(spot) == 1 for spot in spots) or all(spot == spots[0] for spot in spots)
        if not pair_up:
            counts = few([f'{len(group):,} for "{name}"' for name, group in groups.items()])
            raise PipelineError(
                f"the files look like several fields, but their folders and numbers do not pair up: {counts}. Narrow "
                "`path`; or, if they are parts of one array, set `field:`"
            )
        what = "folder" if in_folders else "file name"
        scan.notes.append(f"each {what} is a field ({few(list(groups))}); `field:` would join them end to end")
        return [dict(zip(groups, shard, strict=True)) for shard in zip(*groups.values(), strict=True)]

    def _chosen(self, arrays: Mapping[str, _T], where: str) -> dict[str, _T]:
        """Returns the arrays that `arrays:` asks for, by field name."""
        names = arrays if self.arrays is None else self.arrays
        fields = self.arrays if isinstance(self.arrays, Mapping) else {name: name for name in names}
        for name in fields.values():
            if name not in arrays:
                raise PipelineError(f"{where}: {unknown('array', name, arrays)}")
        return {field: arrays[name] for field, name in fields.items()}

    def _unpack(self, file: DataFile, folder: Path) -> dict[str, ArrayFile]:
        """Extracts an archive's arrays to `folder`, so that they may be larger than memory."""
        arrays = {}
        try:
            with file.path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
                for number, (field, name) in enumerate(self._chosen(_members(archive), file.name).items()):
                    with archive.open(name) as member, (folder / str(number)).open("wb") as copy:
                        shutil.copyfileobj(member, copy)
                    arrays[field] = ArrayFile(folder / str(number), f'{file.name}: "{name.removesuffix(".npy")}"')
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise PipelineError(f"{file.name}: cannot be read as an .npz file: {error}. Replace the file") from None
        if not arrays:
            raise PipelineError(f"{file.name}: there are no arrays to serve in this archive")
        return arrays


def array_names(files: Sequence[Place]) -> list[str]:
    """Returns the names that `arrays:` may choose from. A damaged archive has none, and is refused when opened."""
    if files[0].suffix.lower() != ".npz":
        names = [*dict.fromkeys(_name_of(file.name) for file in files)]
        folders = [*dict.fromkeys(_name_of(file.parent.name) for file in files)]
        return folders if len(names) == 1 and len(folders) > 1 and all(map(role_of, folders)) else names
    try:
        with files[0].open("rb") as stream, zipfile.ZipFile(stream) as archive:
            return [*_members(archive)]
    except (zipfile.BadZipFile, OSError):
        return []


def _members(archive: zipfile.ZipFile) -> dict[str, str]:
    return {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}


def _name_of(path: str) -> str:
    return _SHARD_NUMBER.sub("", Path(path).stem).strip("-_. ") or "data"


def _numbers(path: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", path))]


def _grouped(files: Sequence[DataFile], names: Sequence[str]) -> dict[str, list[DataFile]]:
    groups: dict[str, list[DataFile]] = {}
    for file, name in zip(files, names, strict=True):
        groups.setdefault(name, []).append(file)
    return groups


def _by_folder(files: Sequence[DataFile]) -> dict[str, list[DataFile]]:
    """Groups files by the parts of their folders' names that differ, numbers aside."""
    folders = [[_SHARD_NUMBER.sub("", part) for part in file.name.split("/")[:-1]] for file in files]
    shared = set(folders[0]).intersection(*folders) | {""}
    return _grouped(files, ["/".join(part for part in parts if part not in shared) or "data" for parts in folders])


def _are_fields(folders: Mapping[str, Sequence[DataFile]], names: int, scan: TableScan) -> bool:
    """Returns whether each folder holds a field, and not further rows. `names` counts the files' distinct names."""
    if len(folders) == 1:
        return False
    if any(_FIELD_WORD.fullmatch(word) for folder in folders for word in words_of(folder)):
        return True
    (one, firsts), (other, seconds), *_ = folders.items()
    if names > 1 or {Path(file.name).name for file in firsts}.isdisjoint(Path(file.name).name for file in seconds):
        return False
    with tempfile.TemporaryDirectory(dir=scan.scratch) as scratch:
        arrays = [ArrayFile(_local(group[0], scratch), group[0].name) for group in folders.values()]
    if len({(array.dtype.kind, len(array.shape)) for array in arrays}) > 1:
        return True
    raise PipelineError(
        f'cannot tell whether the folders "{one}" and "{other}" hold fields of the same samples, or different samples. '
        f"In a pipeline file, pair their files with `arrays: [{one}, {other}]`, or join them end to end with `field:`"
    )


def _is_archive(file: DataFile) -> bool:
    try:
        with file.path.open("rb") as stream:
            if stream.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                return False
            return file.path.suffix.lower() == ".npz" or zipfile.is_zipfile(stream)
    except OSError as error:
        raise PipelineError(f"{file.name}: cannot read the file: {error.strerror}") from None


def _local(file: DataFile, folder: str) -> Path:
    """Returns a local path. An object in a bucket is copied to `folder` for that."""
    if isinstance(file.path, Path):
        return file.path
    with file.path.open("rb") as stream, tempfile.NamedTemporaryFile(dir=folder, delete=False) as copy:
        shutil.copyfileobj(stream, copy)
    return Path(copy.name)


def _refuse_unequal(arrays: Mapping[str, ArrayFile], subject: str, advice: str) -> None:
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = few([f"{name} has {len(array):,}" for name, array in arrays.items()], shown=10)
        raise PipelineError(f"{subject} would be fields of the same samples, but differ in rows: {lengths}. {advice}")


def _chunks(file: DataFile, arrays: Mapping[str, ArrayFile], size: int, scan: TableScan) -> Iterator[TableChunk]:
    import pyarrow as pa

    from feedline_server.sources.tabular.conversion import from_numpy

    rows = len(next(iter(arrays.values())))
    row_bytes = sum(array.row_bytes for array in arrays.values()) if rows else 0
    if row_bytes > MAX_RECORD_BYTES:
        raise PipelineError(f"{file.name}: a row takes {row_bytes:,} bytes; the limit is {MAX_RECORD_SIZE}")
    # Narrow rows cost more in bookkeeping than in data.
    step = max(1, _CHUNK_BYTES // max(row_bytes, 64))
    for start in range(0, rows, step):
        stop = min(rows, start + step)
        columns = {n: from_numpy(array.rows(start, stop), f'{file.name}: "{n}"') for n, array in arrays.items()}
        yield TableChunk(file, stop - start, pa.table(columns))
        scan.advance(size * stop // rows - size * start // rows)
    if not rows:
        scan.advance(size)
