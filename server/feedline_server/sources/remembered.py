"""Keeps what a pass over all samples has found, such as their split or a step's statistics, for later starts.

Only sources whose fingerprints cover every value take part. The fingerprints of pictures and recordings go by their
sizes and a sample of their bytes, and users' code may read anything, so what depends on those is found anew.
A pass that opens every file is the exception, and goes by the files' stamps as a cache does.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from feedline_server.cache import entries
from feedline_server.core.fingerprint import PICTURES, digest_of_value
from feedline_server.core.samples import Column
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.context import Context
from feedline_server.sources.folders.image_folder import ImageFolder
from feedline_server.sources.hub.source import HuggingFace
from feedline_server.sources.reader import Reader
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage.paths import canonical

VERSION = 1
"""Raise this when any pass would find something else in the same samples."""
LEAST_SAMPLES = 100_000  # A pass over fewer is quick enough.
LEAST_COSTLY_SAMPLES = 1000
_STAMPS_AT_ONCE = 1 << 16
_T = TypeVar("_T")
Findings: TypeAlias = tuple[Any, Mapping[str, Column]]
"""A JSON value, and flat arrays of numbers by name."""


@dataclass(frozen=True)
class Remembered:
    """Answers questions about the samples of `reader`, which is the reader of `source` or wraps it."""

    source: Source
    reader: Reader
    context: Context
    circumstances: object = None
    """A JSON value with all else that the answers depend on."""
    possible: bool = True
    is_costly: bool = False
    """Whether the pass may open each sample's file, which makes it worth keeping for any source of files."""

    def value(self, what: str, question: object, find: Callable[[], _T]) -> _T:
        """Returns the JSON value that `find` gives. `what` names it for users, and is part of the question."""
        return cast(_T, self.findings(what, question, lambda: (find(), {}))[0])

    def findings(self, what: str, question: object, find: Callable[[], Findings]) -> Findings:
        reader, parts = self.reader, self.source.parts()
        leaves = [part for part in parts if len(part.parts()) == 1]
        is_exact = self.is_costly or all(isinstance(leaf, FileSource | HuggingFace | ImageFolder) for leaf in leaves)
        least = LEAST_COSTLY_SAMPLES if self.is_costly else LEAST_SAMPLES
        if not (self.possible and is_exact) or reader.unfilled is not None or len(reader) < least:
            return find()
        readers = [open_source(part, self.context) for part in parts]
        places = [[canonical(each.root), each.files[:1] and each.files[0][0]] for each in readers if each.root]
        if not places:
            return find()
        options = [[_how_combined(part), each.options] for part, each in zip(parts, readers, strict=True)]
        # The key leaves out what changes with the data, so that new data replaces the entry and adds no other.
        key = digest_of_value([VERSION, what, question, places, options])
        data = [[each.fingerprint, each.options, repr(each.schema)] for each in (reader, *readers)]
        parsers = [leaf.parser_version for leaf in leaves if isinstance(leaf, FileSource)]
        stamp = digest_of_value([data, len(reader), parsers, self.circumstances])
        if self.is_costly and (len(parsers) < len(leaves) or PICTURES in reader.fingerprint):
            blocks = np.array_split(np.arange(len(reader)), -(-len(reader) // _STAMPS_AT_ONCE))
            stamp = digest_of_value([stamp, *(digest_of_value(reader.stamps(ids)) for ids in blocks)])

        found = functools.cache(find)

        def write(folder: Path) -> object:
            value, arrays = found()
            for name, array in arrays.items():
                (folder / name).write_bytes(np.ascontiguousarray(array).data)
            return {"value": value, "dtypes": {name: array.dtype.str for name, array in arrays.items()}}

        folder, title = self.context.settings.cache_dir / "tables" / key, f"{what}, in {places[0][0]}"
        try:
            entry = entries.obtain(folder, stamp, write, self.context.progress, title)
            if entry.built_because:
                return found()
            entry, files = entries.load(folder, stamp, write, self.context.progress, title)
        except entries.UnwritableError:  # A finished cache may be read-only.
            return found()
        dtypes = entry.contents["dtypes"]
        return entry.contents["value"], {name: file.view(dtypes[name]) for name, file in files.items()}


def _how_combined(source: Source) -> str:
    """Describes how a source pairs or joins its parts, which its fingerprint does not say."""
    if len(source.parts()) == 1:
        return type(source).__name__
    others = "sources", "classes", "classes_from", "schedule"
    own = {name: value for name, value in vars(source).items() if name not in others}
    return f"{type(source).__name__} {len(source.parts())} {own}"
