"""The base of every format's source."""

import dataclasses
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from feedline_server.cache.entries import obtain
from feedline_server.definition import Locations, definition
from feedline_server.fingerprint import digest_of_value
from feedline_server.shortening import elided
from feedline_server.sources.base import Context, Source
from feedline_server.sources.tabular.chunks import Chunks, DataFile, Scan
from feedline_server.sources.tabular.finding import find_files
from feedline_server.sources.tabular.indexing import index_files
from feedline_server.sources.tabular.layout import LAYOUT_VERSION, Layout
from feedline_server.sources.tabular.reader import TableReader
from feedline_server.sources.tabular.settings import DtypeNames, Settings, digest_of_options
from feedline_server.storage import ObjectPath, Place, place_of

_NOT_IN_INDEX = {"path", *(field.name for field in dataclasses.fields(Source))}


@definition
class FileSource(Source):
    """Samples in files of one format. `path` is a file, a folder, a pattern, or a list of them.

    Attributes:
        dtypes: The type of a field, by name or pattern, where the inferred one is not wanted.
        defaults: What stands for a missing value, by field name or pattern.
    """

    parser_version: ClassVar[int] = 1
    """Indexes are rebuilt when this changes."""
    typed: ClassVar[bool] = True
    """Whether the format stores its numbers' types. If not, fractions are served as float32."""
    sparse: ClassVar[bool] = False
    """Whether a record may lack fields that others have. If not, files with different columns are an error."""

    aliases: ClassVar[Mapping[str, str]] = {}
    """What users may call a field, unless another field has that name."""

    path: Locations
    _: KW_ONLY
    dtypes: DtypeNames | None = None
    defaults: Mapping[str, Any] | None = None

    @classmethod
    @abstractmethod
    def recognizes(cls, path: Place) -> bool:
        """Whether a file found in a folder is of this format. Quick, and never raises."""

    @abstractmethod
    def parse(self, files: Sequence[DataFile], scan: Scan) -> Chunks:
        """Read all files in order. Raises a PipelineError that names the file and the cause if that cannot be done."""

    @property
    def paths(self) -> list[Place]:
        given = [self.path] if isinstance(self.path, str | os.PathLike | ObjectPath) else self.path
        return [place_of(path) for path in given]

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        """What `dtypes:` says about a field, by its name or a pattern."""
        return self._settings.dtype_of(name)

    def open(self, context: Context) -> TableReader:
        paths = self.paths
        where = elided([*map(str, paths)], 3)
        kind = next((name for name, cls in Source.types.items() if cls is type(self)), type(self).__name__)
        files, notes = find_files(paths, kind, self.recognizes, context)
        options = digest_of_options(self, _NOT_IN_INDEX)
        places = [(str(file.path), file.name) for file in files]
        key = digest_of_value([kind, self.parser_version, LAYOUT_VERSION, options, places])
        entry = obtain(
            context.cache_dir / "tables" / key,
            digest_of_value([(file.size, file.modified) for file in files]),
            partial(index_files, files, self.parse, self._settings, where, context.progress),
            context.progress,
            f"the index of {where}",
        )
        if entry.built_because:
            context.note_built(f"the index of {where}", entry.built_because)
        reader = TableReader(Layout.from_plain(entry.contents["layout"]), entry.files, files, context.object_reader())
        reader.notes = [*notes, *entry.contents["notes"]]
        reader.fingerprint = {"names": digest_of_value(reader.files), "content": entry.contents["digest"]}
        reader.options, reader.aliases = options, self.aliases
        reader.root = files[0].path.parents[files[0].name.count("/")]
        return reader

    @cached_property
    def _settings(self) -> Settings:
        return Settings(self.dtypes or {}, self.defaults or {}, self.typed, self.sparse)
