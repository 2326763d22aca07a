"""Gives a reader the side fields that are asked for."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.nesting import STR
from feedline_server.core.samples import Field, Ids, Slice
from feedline_server.sources.classes import names_by_value
from feedline_server.sources.context import Context
from feedline_server.sources.folders.folder_reader import FILE_NAME, METADATA_NAMES, FolderReader, metadata_of
from feedline_server.sources.folders.listing import IgnoredFiles
from feedline_server.sources.reader import ExtendedReader, Reader, RenamedReader
from feedline_server.sources.scanning import column_as_text, scan
from feedline_server.sources.side_fields.metadata import open_metadata
from feedline_server.sources.side_fields.same_stem import open_documents, open_texts
from feedline_server.storage import place_of, remembering
from feedline_server.storage.paths import is_file
from feedline_server.storage.watch import Watch

_NAME_BYTES = 100
_log = logging.getLogger("feedline")


def with_side_fields(reader: Reader, names: Collection[str], context: Context) -> Reader:
    """Adds the side fields that some names or patterns stand for, where they stand for none of the reader's own.

    A name may be meant for a field that a step makes. So side files that cannot be used give only a warning.
    """
    own = reader.schema.keys() | reader.aliases.keys()
    patterns = [name for name in names if "*" in name and not any(fnmatchcase(field, name) for field in own)]
    plain = set(names) - (own - {"label"} if isinstance(reader, FolderReader) else own)

    def is_wanted(name: str) -> bool:
        return name in plain or any(fnmatchcase(name, pattern) for pattern in patterns)

    return _extended(reader, _Request(is_wanted, context), context) if plain or patterns else reader


def with_all_side_fields(reader: Reader, context: Context) -> Reader:
    """Adds every side field that most files have, but not the file's name."""
    request = _Request(lambda name: name == "label" or name not in (FILE_NAME, *reader.schema), context, is_broad=True)
    return _extended(reader, request, context)


def _extended(reader: Reader, request: "_Request", context: Context) -> Reader:
    with remembering():
        side = reader.side_reader(request.open)
    if side is None:
        return reader
    extended = ExtendedReader(reader, side)
    if isinstance(reader, FolderReader):
        ignored = IgnoredFiles(reader.listing.ignored.kinds - request.used)
        others = [note for note in extended.notes if note not in reader.listing.notes]
        extended.notes = [f"ignored: {ignored}", *others] if ignored.kinds else others
    if not side.schema.keys().isdisjoint(context.pipeline.label_names):
        labels = digest_of_value([reader.fingerprint.get("labels"), side.fingerprint])
        extended.fingerprint = {**reader.fingerprint, "labels": labels}
    return extended


@dataclass(frozen=True)
class _Request:
    """The side fields that a pipeline wants."""

    is_wanted: Callable[[str], bool]
    context: Context
    is_broad: bool = False
    """Whether they are all wanted, and not asked for by name."""
    used: Counter[str] = field(default_factory=Counter)
    """The number of side files that have been opened, by their extension."""

    def open(self, folder: Reader, prefix: str) -> Reader | None:
        assert isinstance(folder, FolderReader)
        side: Reader | None = None
        for table in self._tables(folder, lambda name: self.is_wanted(prefix + name)):
            if names := [name for name in table.schema if side is None or prefix + name not in side.schema]:
                part = RenamedReader(table, {name: prefix + name for name in names})
                side = part if side is None else ExtendedReader(side, part, with_fingerprint=True)
        return side

    def _tables(self, folder: FolderReader, is_wanted: Callable[[str], bool]) -> Iterator[Reader]:
        if is_wanted(FILE_NAME):
            yield _FileNames(folder)
        for open_table, extension in ((open_metadata, None), (open_texts, ".txt"), (open_documents, ".json")):
            is_metadata = extension is None
            try:
                # Class folders take no label from small files, which would all have to be read to compare it.
                wanted = is_wanted if is_metadata else lambda name: name not in folder.schema and is_wanted(name)
                if table := open_table(folder, wanted, self.context):
                    kinds = folder.listing.ignored.kinds
                    tables = (path.suffix for path in metadata_of(folder.listing)) if is_metadata else ()
                    self.used.update({extension: kinds[extension]} if extension else tables)
                    names = {name: name for name in table.schema if wanted(name)}
                    has_two = "label" in names and "label" in folder.schema
                    if has_two and _same_classes(folder, table, self.context) is not None:
                        del names["label"]
                    yield RenamedReader(table, names)
                elif is_metadata and self.is_broad:
                    _warn_of_other_table(folder)
            except PipelineError as error:
                if self.is_broad and is_metadata:
                    raise
                _log.warning("%s: some fields beside its files are left out: %s", self.context.pipeline.name, error)


def _warn_of_other_table(folder: FolderReader) -> None:
    for path in () if metadata_of(folder.listing) else (place_of(folder.listing.root) / n for n in METADATA_NAMES):
        if folder.listing.ignored.kinds[path.suffix] and is_file(path):
            _log.warning("%s is not served, since it has no column `%s`. Rename one, or use `join`.", path, FILE_NAME)


def refuse_other_numbers(folder: Reader, context: Context) -> None:
    """Refuses class folders whose table numbers them differently, since another split has only such numbers."""
    if not isinstance(folder, FolderReader) or "label" not in folder.schema:
        return
    table, classes = open_metadata(folder, "label".__eq__, context), folder.schema["label"].classes or ()
    for number, text in ((table and _same_classes(folder, table, context)) or {}).items():
        if names_by_value(Field(np.dtype(np.int64)), classes).get(text) != classes[number]:
            raise PipelineError(
                f'{folder.root}: the folder "{classes[number]}" is label {number}, but its table calls it {text}, so '
                "the numbers in this split's table would mean other classes. In a pipeline file, give every source "
                "`classes: []` and `labels: label` for the tables' numbers, or list the `classes:` in their order"
            )


def _same_classes(folder: Reader, table: Reader, context: Context) -> dict[int, str] | None:
    """Returns a table's label for each of the folder's, or None if it cuts across them, so they are no classes."""
    if not table.schema["label"].is_scalar:
        return None
    pairs: set[tuple[int, str]] = set()
    for samples in scan(table, ["label"], context.progress, "Comparing the labels with the folders"):
        good = samples.good()
        numbers = folder.fetch(samples.ids[good], ["label"]).fields["label"].tolist()
        pairs.update(pair for pair in zip(numbers, column_as_text(samples.fields["label"][good]), strict=True))
    pairs = {(number, text) for number, text in pairs if text}
    return dict(pairs) if len(pairs) == len(dict(pairs)) == len({text for _, text in pairs}) else None


class _FileNames(Reader):
    def __init__(self, folder: Reader) -> None:
        self._folder = folder
        self.schema, self.fingerprint, self.sample_bytes = {FILE_NAME: Field(STR, missing=False)}, {}, _NAME_BYTES

    def __len__(self) -> int:
        return len(self._folder)

    def keys(self, ids: Ids) -> list[str]:
        return self._folder.families(ids)

    def stamps(self, ids: Ids) -> list[str]:
        return self.keys(ids)

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        samples.fields[FILE_NAME] = np.array(self.keys(samples.ids), object)
