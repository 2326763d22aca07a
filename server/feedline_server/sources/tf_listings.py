"""The part of a tf.data dataset that lists its samples, as a source whose samples have numbers."""

import heapq
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.core.nesting import BYTES, Array
from feedline_server.core.samples import Field, Ids, Slice
from feedline_server.host.progress import Advance
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader, ReaderWrapper, RenamedReader, SubsetReader
from feedline_server.sources.records.raw import RECORD, RawRecords
from feedline_server.sources.tf_dataset import cached_dataset
from feedline_server.storage import is_url
from feedline_server.storage.watch import Watch
from feedline_server.user_code.tf_datasets import Components
from feedline_server.user_code.tf_graphs import Graph
from feedline_server.user_code.tf_stamp import stamp_of_files
from feedline_server.user_code.tf_values import tensor_dtype

Selection = Callable[[int], range | Ids]
"""Gives the ids that an op keeps of so many samples, in their new order."""
_LONGEST_KEY = 1024
_COUNTLESS = 2**61


class Listing(ABC):
    """Samples in the order in which a dataset gives them."""

    @property
    def may_be_endless(self) -> bool:
        """Whether they come from a Python generator that nothing in the dataset has ended so far."""
        return False

    def cut(self, count: int) -> "Listing":
        """Has no more than `count` elements read into the cache, if that is where the samples are."""
        return self

    @abstractmethod
    def open(self, context: Context, components: Components) -> Reader: ...

    def selected(self, selection: Selection) -> "Listing":
        return Selected(self, selection)

    def in_any_order(self) -> "Listing":
        """Returns the same samples for a shuffle, in an order that does not depend on the process or the machine."""
        return self


@definition
class DatasetSource(Source):
    """The samples of a dataset, before its maps."""

    listing: Any
    components: Any
    graph: Any
    dataset: Any
    """The graph has only tokens for Python functions, and those last as long as this dataset."""
    notes: Sequence[str] = ()

    def open(self, context: Context) -> Reader:
        reader = _DatasetReader(self.listing.open(context, self.components), self.graph, context)
        if reader.unfilled is None and not len(reader):
            raise PipelineError("the dataset has no elements")
        reader.nesting, reader.notes = self.components.nesting, [*self.notes, *reader.notes]
        return reader


class _DatasetReader(ReaderWrapper):
    """Has a cache of the samples follow the files that the dataset's own functions may read."""

    def __init__(self, inner: Reader, graph: Graph, context: Context) -> None:
        super().__init__(inner)
        self._files = cache(partial(stamp_of_files, graph, context.settings.cache_dir))

    def stamps(self, ids: Ids) -> list[str]:
        return [f"{stamp} {self._files()}" for stamp in self.inner.stamps(ids)]


def ids_of(selected: range | Ids) -> Ids:
    return np.arange(selected.start, selected.stop, selected.step) if isinstance(selected, range) else selected


@dataclass(frozen=True, eq=False)
class Slices(Listing):
    """The rows of some arrays. A `range` stands for its numbers, which may be countless."""

    columns: Sequence[Array | range]

    def __len__(self) -> int:
        return min(map(len, self.columns))

    @property
    def is_endless(self) -> bool:
        return len(self) >= _COUNTLESS

    def row(self, number: int) -> list[tuple[Any, Any]]:
        """Returns each value of a row with its dtype, as `tf.constant` takes them."""
        values = (_rows(column, np.array([number])) for column in self.columns)
        return [(value[0], tensor_dtype(BYTES if value.dtype == object else value.dtype)) for value in values]

    def selected(self, selection: Selection) -> "Slices":
        if isinstance(ids := selection(len(self)), range):
            return Slices([column[ids.start : ids.stop : ids.step] for column in self.columns])
        return Slices([_rows(column, ids) for column in self.columns])

    def in_any_order(self) -> "Slices":
        # Keras shuffles its list of files in Python, differently in each process.
        if (names := _names_among(self.columns)) is None:
            return self
        return self.selected(lambda count: np.argsort(names[:count], kind="stable"))

    def open(self, context: Context, components: Components) -> Reader:
        columns = self.selected(range).columns
        reader = _SlicesReader(dict(zip(components.names, columns, strict=True)))
        if paths := [path for column in columns for path in _paths_in(column)]:
            with context.progress("Looking at the dataset's files", "files", len(paths)) as advance:
                sizes = np.array([_size_of(path, advance) for path in paths], np.int64)
            reader.fingerprint = {**reader.fingerprint, "sizes": digest(sizes)}
        return reader


def _paths_in(column: Array | range) -> list[bytes]:
    names = _names_among([column])
    return list(names) if names is not None and any(map(os.path.isfile, names[:16])) else []


def _size_of(path: bytes, advance: Advance) -> int:
    advance(1)
    try:
        return os.stat(path).st_size
    except (OSError, ValueError):
        return -1


def _rows(column: Array | range, ids: Ids) -> Array:
    return column.start + column.step * ids if isinstance(column, range) else column[ids]


def _names_among(columns: Collection[Array | range]) -> Array | None:
    """Returns the first column that has one text for each sample, such as a file's name."""
    return next((c for c in columns if not isinstance(c, range) and c.dtype == object and c.ndim == 1), None)


def _digest_of(column: Array | range) -> str:
    if isinstance(column, range):
        return repr(column)
    return digest(f"{column.dtype} {column.shape}".encode(), *(column.flat if column.dtype == object else [column]))


class _SlicesReader(Reader):
    def __init__(self, columns: Mapping[str, Array | range]) -> None:
        self._columns, self._names = columns, _names_among(columns.values())
        some = {name: _rows(column, np.arange(min(len(column), 16))) for name, column in columns.items()}
        self.schema = {name: Field(BYTES if c.dtype == object else c.dtype, c.shape[1:]) for name, c in some.items()}
        self.fingerprint = {"content": digest_of_value([*map(_digest_of, columns.values())])}
        self.lineage = self.fingerprint["content"]
        self.sample_bytes = max(replace(self.slice(np.arange(0)), fields=some).nbytes // max(min(len(self), 16), 1), 1)

    def __len__(self) -> int:
        return min(map(len, self._columns.values()))

    def keys(self, ids: Ids) -> list[str]:
        names = [b""] * len(ids) if self._names is None else self._names[ids]
        texts = (name.decode(errors="replace") if len(name) <= _LONGEST_KEY else "" for name in names)
        return [text if text and text.isprintable() else f"element {n}" for text, n in zip(texts, ids, strict=True)]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        samples.fields.update((name, _rows(self._columns[name], samples.ids)) for name in fields)


@dataclass(frozen=True, eq=False)
class Selected(Listing):
    inner: Listing
    selection: Selection

    @property
    def may_be_endless(self) -> bool:
        return self.inner.may_be_endless

    def cut(self, count: int) -> "Selected":
        return replace(self, inner=self.inner.cut(count))

    def open(self, context: Context, components: Components) -> Reader:
        return subset_of(self.inner.open(context, components), self.selection)


def subset_of(reader: Reader, selection: Selection) -> Reader:
    reader.require_whole()
    return SubsetReader(reader, ids_of(selection(len(reader))))


@dataclass(frozen=True, eq=False)
class Zipped(Listing):
    """Joins the samples that have the same number, as far as the shortest listing goes."""

    listings: Sequence[Listing]
    widths: Sequence[int]

    def open(self, context: Context, components: Components) -> Reader:
        names, readers = iter(components.names), list[Reader]()
        for listing, width in zip(self.listings, self.widths, strict=True):
            reader = listing.open(context, own := Components.flat(width))
            reader.require_whole()
            readers.append(RenamedReader(reader, dict(zip(own.names, names, strict=False))))
        return _ZippedReader(readers)


class _ZippedReader(Reader):
    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers, self._named = readers, next((reader for reader in readers if reader.root), readers[0])
        self.schema = {name: field for reader in readers for name, field in reader.schema.items()}
        self.fingerprint = {"content": digest_of_value([dict(reader.fingerprint) for reader in readers])}
        self.lineage, self.sample_bytes = self.fingerprint["content"], sum(reader.sample_bytes for reader in readers)
        self.notes = [note for reader in readers for note in reader.notes]

    def __len__(self) -> int:
        return min(map(len, self._readers))

    def keys(self, ids: Ids) -> list[str]:
        return self._named.keys(ids)

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        for reader in self._readers:
            reader.read(samples, reader.schema.keys() & fields, watch)


@dataclass(frozen=True, eq=False)
class Cached(Listing):
    """The elements of a dataset that cannot be taken apart, which are read once, into the cache."""

    what: str
    dataset: Any
    python_functions: Sequence[Callable[..., Any]]
    may_be_endless: bool = False

    def cut(self, count: int) -> "Cached":
        return replace(self, dataset=self.dataset.take(min(count, _COUNTLESS)), may_be_endless=False)

    def open(self, context: Context, components: Components) -> Reader:
        return cached_dataset(context, self.what, self.dataset, components, self.python_functions)


@dataclass(frozen=True)
class RecordFormat:
    lines: bool
    compression: Literal["gzip", "zlib"] | None


@dataclass(frozen=True, eq=False)
class Records(Listing):
    """The records or lines of some files, which are read where they lie."""

    format: RecordFormat
    paths: Sequence[str]
    order: Callable[[Mapping[str, range]], Ids]
    """Gives the dataset's records by their ids in the files' index, given the ids that each path has there."""

    @classmethod
    def of_files(cls, format: RecordFormat, paths: Sequence[str]) -> "Records":
        paths = [path if is_url(path) else os.path.abspath(path) for path in paths]
        return cls(format, paths, lambda ranges: np.concatenate([ids_of(ranges[path]) for path in paths]))

    @classmethod
    def interleaved(cls, parts: Sequence["Records"], cycle: int, block: int) -> "Records":
        paths = [path for part in parts for path in part.paths]
        return cls(parts[0].format, paths, lambda ranges: interleave([p.order(ranges) for p in parts], cycle, block))

    def selected(self, selection: Selection) -> "Records":
        return replace(self, order=lambda ranges: (ids := self.order(ranges))[ids_of(selection(len(ids)))])

    def in_any_order(self) -> "Records":
        # By default, an interleave reads as many files at once as the machine has cores.
        return replace(self, order=lambda ranges: np.sort(self.order(ranges)))

    def open(self, context: Context, components: Components) -> Reader:
        paths = sorted(set(self.paths))
        source = RawRecords(paths, lines=self.format.lines, compression=self.format.compression)
        reader = open_source(source, context)
        if others := (ranges := dict(_ranges(reader))).keys() - paths:
            raise PipelineError(f"{min(others)} is not among the dataset's files. For a pattern, use list_files")
        ids = self.order(dict.fromkeys(paths, range(0)) | ranges)  # Empty files have no range.
        if not np.array_equal(ids, np.arange(len(reader))):
            reader = SubsetReader(reader, ids)
        return RenamedReader(_Lines(reader) if self.format.lines else reader, {RECORD: components.names[0]})


def _ranges(reader: Reader) -> Iterator[tuple[str, range]]:
    assert reader.root is not None
    start = 0
    for name, count in reader.files:
        yield str(reader.root / name), range(start, start := start + count)


def interleave(parts: Sequence[Ids], cycle: int, block: int) -> Ids:
    """Joins some runs of ids in the order of `Dataset.interleave`.

    Each of `cycle` places gives up to `block` items in each round. A place finds its run at an end only by asking for
    another item, and takes the next run in the round after that.
    """
    if cycle == 1:
        return np.concatenate(parts)
    free, turns = list(range(cycle)), []  # A turn is `round * cycle + place`.
    for part in parts:
        first = heapq.heapreplace(free, free[0] + (len(part) // block + 1) * cycle)
        turns.append(first + np.arange(len(part)) // block * cycle)
    return np.concatenate(parts)[np.argsort(np.concatenate(turns), kind="stable")]


class _Lines(ReaderWrapper):
    """Removes carriage returns, as TensorFlow does wherever in a line they are."""

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(samples, fields, watch)
        for name in fields:
            samples.fields[name] = np.array([line.replace(b"\r", b"") for line in samples.fields[name]], object)
