"""The base class of the sources whose files hold many samples each."""

import contextlib
import dataclasses
import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from feedline._protocol.schema import DTYPE_NAMES
from feedline_server.cache.entries import CacheEntry, obtain
from feedline_server.cache.repair import RepairedEntry
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, StorageError, elided, few
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.nesting import STR
from feedline_server.core.samples import Field
from feedline_server.host.progress import ProgressView
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader
from feedline_server.sources.tabular.chunks import NANOSECONDS, Chunks, DataFile, TableScan
from feedline_server.sources.tabular.finding import find_files
from feedline_server.sources.tabular.layout import LAYOUT_VERSION, IndexLayout
from feedline_server.sources.tabular.settings import DtypeNames, FieldSettings, digest_of_options
from feedline_server.storage import Locations, ObjectPath, Place, place_of
from feedline_server.storage.paths import state_of

if TYPE_CHECKING:
    from feedline_server.sources.tabular.stored import StoredIndex

_NOT_IN_INDEX = {"path", *(field.name for field in dataclasses.fields(Source))}


@dataclass(frozen=True)
class _FieldType:
    """The type that one source gives a field, before it is made to agree with other sources."""

    field: Field
    unit: str | None
    typed: bool
    """Whether the format stores types."""
    chosen: bool
    """Whether `dtypes:` sets the type."""
    wide: bool
    """Whether the values need more than the usual type, as in `ColumnPlan.wide`."""


class _OpenIndex(NamedTuple):
    entry: CacheEntry
    files: Sequence[DataFile]
    notes: Sequence[str]
    what: str
    obtain: Callable[..., CacheEntry]
    """Obtains the entry again, given a view of the progress."""

    def stored(self) -> "StoredIndex":
        from feedline_server.sources.tabular.stored import StoredIndex

        return StoredIndex(IndexLayout.from_plain(self.entry.contents["layout"]), self.entry.files)

    def repaired(self, progress: ProgressView) -> "StoredIndex":
        """Opens a sound index of the same samples, in place of one that is damaged."""
        for file in self.files:
            if isinstance(file.path, Path) and state_of(file.path) != file.state:
                raise StorageError(f"{file.name!r} has changed since the server indexed it; restart the server")
        entry = self.obtain(progress, suspect=True)
        if _samples_in(entry) != _samples_in(self.entry):
            raise StorageError("its files no longer give the same samples; restart the server")
        return self._replace(entry=entry).stored()


def _samples_in(entry: CacheEntry) -> object:
    """Returns what decides an index's samples. Two versions of Feedline may store the same samples differently."""
    layout = IndexLayout.from_plain(entry.contents["layout"])
    corrected = entry.contents.get("corrected") or []
    return entry.contents["digest"], corrected, layout.schema, [*layout.rows.items()]


@definition
class FileSource(Source):
    """Serves the samples in files of one format. `path` is a file, a folder, a pattern, or a list of them.

    Attributes:
        dtypes: Types to use in place of the inferred ones, by field name or pattern.
        defaults: Values that replace missing ones, by field name or pattern.
    """

    parser_version: ClassVar[int] = 1
    """Indexes are rebuilt when this changes."""
    typed: ClassVar[bool] = True
    """Whether the format stores its numbers' types. If not, fractions are served as float32."""
    sparse: ClassVar[bool] = False
    """Whether a record may lack fields that others have. If not, files with different columns are an error."""

    aliases: ClassVar[Mapping[str, str]] = {}
    """Other names that users may give a field, unless another field has that name."""

    path: Locations
    _: KW_ONLY
    dtypes: DtypeNames | None = None
    defaults: Mapping[str, Any] | None = None

    @classmethod
    @abstractmethod
    def recognizes(cls, path: Place) -> bool:
        """Returns whether a file in a folder is of this format. It must be quick, and never raise."""

    @abstractmethod
    def parse(self, files: Sequence[DataFile], scan: TableScan) -> Chunks:
        """Yields the rows of all files in order, or raises a PipelineError that names the file and the cause."""

    @property
    def paths(self) -> list[Place]:
        given = [self.path] if isinstance(self.path, str | os.PathLike | ObjectPath) else self.path
        return [place_of(path) for path in given]

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        return self._settings.dtype_of(name)

    def open(self, context: Context) -> Reader:
        from feedline_server.sources.tabular.reader import TableReader

        index = own = self._index(context)
        agreed = {name.removeprefix(self.prefix): kind for name, kind in self._agreed(own, context).items()}
        units = {name: kind.unit for name, kind in agreed.items() if kind.unit}
        dtypes = {name: DTYPE_NAMES[kind.field.dtype] for name, kind in agreed.items() if not kind.unit}
        if agreed:
            index = dataclasses.replace(self, dtypes={**dtypes, **(self.dtypes or {})})._index(context, units)
        contents, files = index.entry.contents, index.files
        # The repair keeps no file of the entry, so that a damaged one frees its space once it has been replaced.
        repaired = index._replace(entry=replace(index.entry, files={})).repaired
        reader = TableReader(RepairedEntry(index.stored(), index.what, repaired), files, context.object_reader())
        for name in dtypes:
            reader.schema[name] = dataclasses.replace(reader.schema[name], whole=agreed[name].field.whole)
        reader.notes = [*index.notes, *contents["notes"]]
        if agreed:
            reader.notes.append(f"given one type for training and held-out data: {few(list(agreed))}")
        reader.fingerprint = {"names": digest_of_value(reader.files), "content": contents["digest"]}
        reader.options, reader.aliases = digest_of_options(self, _NOT_IN_INDEX), self.aliases
        if any(changes := [own.entry.contents.get("corrected"), dtypes, units]):
            reader.fingerprint["values"] = digest_of_value(changes)
            reader.options = digest_of_value([reader.options, changes])
        reader.root = files[0].path.parents[files[0].name.count("/")]
        return reader

    def _index(self, context: Context, units: Mapping[str, str] | None = None) -> _OpenIndex:
        """Finds the files and opens their index, which is built if the cache has no current one."""
        from feedline_server.sources.tabular.indexing import index_files

        paths = self.paths
        where = elided([*map(str, paths)], 3)
        kind = next((name for name, cls in Source.types.items() if cls is type(self)), type(self).__name__)
        files, notes = find_files(paths, kind, self.recognizes, context)
        places = [(str(file.path), file.name) for file in files]
        key = [kind, self.parser_version, LAYOUT_VERSION, digest_of_options(self, _NOT_IN_INDEX), places]
        settings, cache_dir = dataclasses.replace(self._settings, units=units or {}), context.settings.cache_dir
        what, stamp = f"the index of {where}", digest_of_value([(file.size, file.modified) for file in files])

        def entry_for(more: Sequence[object], progress: ProgressView, *, suspect: bool = False) -> CacheEntry:
            build = partial(index_files, files, self.parse, settings, where, context.settings.free_memory, progress)
            folder = cache_dir / "tables" / digest_of_value([*key, *more])
            return obtain(folder, stamp, build, progress, what, suspect=suspect)

        variant: list[object] = [units] if units else []
        entry = entry_for(variant, context.progress)
        if "corrected" not in entry.contents and self._is_outdated(entry):
            entry = entry_for(variant := ["typed anew"], context.progress)
        if entry.built_because:
            context.note_built(what, entry.built_because)
        return _OpenIndex(entry, files, notes, what, partial(entry_for, variant))

    def _is_outdated(self, released: CacheEntry) -> bool:
        """Returns whether an index of release 0.1.0, which lacks "corrected", may hold other samples than a new one."""
        chose = any(note.startswith(("missing values", "times")) for note in released.contents["notes"])
        return chose or not self.typed or bool(self.defaults)

    def _field_types(self, index: _OpenIndex) -> dict[str, _FieldType]:
        contents = index.entry.contents
        units, wide = contents.get("units", {}), set(contents.get("wide", ()))
        return {
            self.prefix + name: _FieldType(
                field, units.get(name), self.typed, self.dtype_of(name) is not None, name in wide
            )
            for name, field in IndexLayout.from_plain(contents["layout"]).schema.items()
        }

    def _agreed(self, index: _OpenIndex, context: Context) -> dict[str, _FieldType]:
        """Returns the fields that need another type to agree between training and held-out pipelines."""
        training = next((pair[0] for pair in context.shared.held_out if any(map(self._is_in, pair))), None)
        if training is None:
            return {}
        own, is_training = self._field_types(index), self._is_in(training)
        if is_training and not any(t.unit or (t.field.dtype == np.float32 and not t.typed) for t in own.values()):
            return {}
        held_out = [other for source, other in context.shared.held_out if source == training]
        theirs = self._other_tables([training], context)
        others = [*theirs, *self._other_tables(held_out, context)]
        agreed = _types_to_change(own, [own] if is_training else theirs, others)
        # Labels that are text or whole numbers agree by their classes, for which a number may stand.
        by_class = {name for name, kind in agreed.items() if kind.field.is_text or kind.field.whole}
        return {name: kind for name, kind in agreed.items() if name not in by_class & {*context.pipeline.label_names}}

    def _is_in(self, source: Source) -> bool:
        """Returns whether this source is part of `source`, but for the classes that held-out sources are given."""
        alike = (part for part in source.parts() if type(part) is type(self))
        return any(dataclasses.replace(p, classes=self.classes, classes_from=self.classes_from) == self for p in alike)

    def _other_tables(self, sources: Sequence[Source], context: Context) -> list[dict[str, _FieldType]]:
        tables = []
        for part in (part for source in sources for part in source.parts()):
            if isinstance(part, FileSource) and not self._is_in(part):
                with contextlib.suppress(PipelineError):  # It is reported when its own pipeline is opened.
                    tables.append(part._field_types(part._index(context)))
        return tables

    @cached_property
    def _settings(self) -> FieldSettings:
        return FieldSettings(self.dtypes or {}, self.defaults or {}, self.typed, self.sparse)


def _agreed_type(own: _FieldType, training: _FieldType, everyone: Sequence[_FieldType]) -> _FieldType:
    """Returns the type that a field must have in one source.

    Held-out files take the training files' type where that changes none of their values. The training files change only
    to make room for values that their own float type or unit of time could not hold.
    """
    if own.unit or training.unit:
        units = [training.unit, *(other.unit for other in everyone if other.wide)]
        unit = max(filter(None, units), key=NANOSECONDS.__getitem__, default=None)
        return replace(own, unit=unit) if own.unit and training.unit else own
    dtype, ours = training.field.dtype, own.field
    if dtype == np.float32 and not (training.typed or training.chosen) and any(other.wide for other in everyone):
        dtype = np.dtype(np.float64)
    if own.chosen or ours.is_text or (own.wide and dtype == np.float32):
        return own
    if dtype == STR and not own.typed:
        return replace(own, field=Field(dtype))
    widens = ours.dtype.kind != "f" or (not own.typed and ours.dtype == np.float32 and dtype == np.float64)
    if dtype.kind == "f" and dtype.itemsize > 2 and widens and (not training.typed or training.field.whole):
        whole = training.field.whole and (ours.whole if ours.dtype.kind == "f" else ours.dtype)
        return replace(own, field=Field(dtype, whole=whole))
    return own


def _types_to_change(
    own: Mapping[str, _FieldType],
    training: Sequence[Mapping[str, _FieldType]],
    others: Sequence[Mapping[str, _FieldType]],
) -> dict[str, _FieldType]:
    """Returns the fields of `own` that must change, with their new types. `training` has the training tables."""
    changes = {}
    for name, kind in own.items():
        if lead := next((table[name] for table in training if name in table), None):
            agreed = _agreed_type(kind, lead, [table[name] for table in (own, *others) if name in table])
            if agreed != kind:
                changes[name] = agreed
    return changes
