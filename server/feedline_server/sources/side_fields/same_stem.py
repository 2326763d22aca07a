"""Makes a table of the `.txt` or `.json` files that have the stems of a folder's files, with a row for each."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline_server.cache.entries import obtain
from feedline_server.cache.repair import RepairedEntry
from feedline_server.core.errors import BadSampleError, PipelineError, StorageError
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.core.samples import Ids
from feedline_server.host.progress import ProgressView
from feedline_server.sources.classes import normalized
from feedline_server.sources.context import Context
from feedline_server.sources.folders.folder_reader import FolderReader
from feedline_server.sources.folders.image_files import read_image_files
from feedline_server.sources.folders.listing import Listing, as_text, extension_of, list_folder
from feedline_server.sources.reader import Reader
from feedline_server.sources.scanning import spread
from feedline_server.sources.side_fields.matching import NO_ROW, MatchedRows, refuse_gaps, rows_of
from feedline_server.sources.tabular.chunks import CHUNK_BYTES, MAX_NESTING, Chunks, DataFile, TableChunk
from feedline_server.sources.tabular.layout import LAYOUT_VERSION, IndexLayout
from feedline_server.sources.tabular.settings import FieldSettings
from feedline_server.sources.text.files import detect_encoding
from feedline_server.sources.text.json_syntax import TOO_DEEP, parse_line
from feedline_server.storage import ObjectReader, Place, place_of
from feedline_server.storage.paths import canonical, is_file
from feedline_server.storage.watch import retrying

if TYPE_CHECKING:
    from feedline_server.sources.tabular.stored import StoredIndex

TEXT = "text"
MAX_BYTES = 8 << 20
_VERSION = 1  # Tables are made again when this changes.
_CHUNK_FILES = 1024
_DOCUMENTS_TRIED = 16
_LINE_END = re.compile(r"\r\n?")


def open_texts(folder: FolderReader, is_wanted: Callable[[str], bool], context: Context) -> Reader | None:
    return _open(folder, "txt", context) if is_wanted(TEXT) and _are_common(folder, "txt") else None


def open_documents(folder: FolderReader, is_wanted: Callable[[str], bool], context: Context) -> Reader | None:
    """Reads all the `.json` files only if a few of them have a wanted key."""
    if not _are_common(folder, "json"):
        return None
    root, names = place_of(folder.listing.root), folder.families(spread(len(folder), _DOCUMENTS_TRIED))
    paths = (root / f"{os.path.splitext(name)[0]}.{ending}" for name in names for ending in ("json", "JSON"))
    tried = [_keys_of(path) for path in paths if is_file(path)]
    if tried and all(isinstance(each, str) for each in tried):
        raise PipelineError(f"none of the .json files that were tried can be read: {tried[0]}")
    keys = (key for each in tried if isinstance(each, list) for key in each)
    return _open(folder, "json", context) if any(map(is_wanted, keys)) else None


def _are_common(folder: FolderReader, extension: str) -> bool:
    """Returns whether there are enough such files for most samples, since a few are notes or licences."""
    return 2 * folder.listing.ignored.kinds[f".{extension}"] > len(folder.listing)


def _keys_of(path: Place) -> list[str] | str:
    """Returns the names of a document's fields, or else what is wrong with it."""
    try:
        with path.open("rb") as file:
            return [*_dotted_keys(_record(file.read(MAX_BYTES), "json", str(path)), "", 0)]
    except (OSError, BadSampleError) as error:
        return str(error)
    except RecursionError:
        return f"{path}: {TOO_DEEP}"


def _dotted_keys(value: object, name: str, depth: int) -> Iterator[str]:
    if isinstance(value, dict) and depth <= MAX_NESTING:
        for key, inner in value.items():
            yield from _dotted_keys(inner, f"{name}.{key}" if name else key, depth + 1)
    elif isinstance(value, list) and value and depth <= MAX_NESTING:
        yield from _dotted_keys(value[0], name, depth + 1)
    else:
        yield name


def _open(folder: FolderReader, extension: str, context: Context) -> Reader | None:
    root, wanted = place_of(folder.listing.root), extension.encode()
    task = f"Listing the .{extension} files of {root}"
    listing = list_folder(root, lambda _, name: extension_of(name) == wanted, context.progress, task)
    numbers = {_stem(as_text(listing.name(number))): number for number in range(len(listing))}
    files = rows_of(folder, lambda name: numbers.get(_stem(name), NO_ROW), context)
    if not len(used := np.unique(files[files != NO_ROW])):
        return None
    rows, lack = np.where(files == NO_ROW, NO_ROW, used.searchsorted(files)), f"no .{extension} file of the same stem"
    refuse_gaps(folder, rows, lack, context)
    return MatchedRows(_SideFiles(listing, used, extension, context.object_reader()).table(context), rows, lack)


def _stem(name: str) -> str:
    return normalized(os.path.splitext(name)[0])


@dataclass(frozen=True)
class _SideFiles:
    """Some files of a listing, which become the rows of a table in the cache."""

    listing: Listing
    ids: Ids
    extension: str
    objects: ObjectReader

    def table(self, context: Context) -> Reader:
        from feedline_server.sources.tabular.reader import TableReader
        from feedline_server.sources.tabular.stored import StoredIndex

        root = place_of(self.listing.root)
        key = digest_of_value(["side files", _VERSION, LAYOUT_VERSION, canonical(root), self.extension])
        folder, what = (
            context.settings.cache_dir / "tables" / key,
            f"the index of the .{self.extension} files of {root}",
        )
        stamp = digest(digest_of_value(self.listing.fingerprint()).encode(), self.ids, self.listing.times_of(self.ids))
        entry = obtain(folder, stamp, partial(self._write, context.progress), context.progress, what)
        if entry.built_because:
            context.note_built(what, entry.built_because)
        contents = entry.contents
        layout = IndexLayout.from_plain(contents["layout"])

        def repaired(progress: ProgressView) -> "StoredIndex":
            sound = obtain(folder, stamp, partial(self._write, progress), progress, what, suspect=True)
            if sound.contents["digest"] != contents["digest"]:
                raise StorageError("its files no longer give the same samples; restart the server")
            return StoredIndex(IndexLayout.from_plain(sound.contents["layout"]), sound.files)

        reader = TableReader(RepairedEntry(StoredIndex(layout, entry.files), what, repaired))
        reader.notes, reader.fingerprint = contents["notes"], {"content": contents["digest"]}
        return reader

    def _write(self, progress: ProgressView, folder: Path) -> dict[str, Any]:
        from feedline_server.sources.tabular.indexing import index_in_folder

        checksums, name = hashlib.sha256(), f"*.{self.extension}"
        with progress(f"Reading the .{self.extension} files", "files", len(self.ids)) as advance:
            chunks = self._chunks(DataFile(place_of(self.listing.root), name, 0), checksums.update, advance)
            contents = index_in_folder(name, chunks, FieldSettings({}, {}, typed=False, sparse=True), folder)
        return contents | {"digest": checksums.hexdigest()}

    def _chunks(self, whole: DataFile, note: Callable[[bytes], None], advance: Callable[[int], None]) -> Chunks:
        from feedline_server.sources.text.json_rows import JsonTypes

        types = JsonTypes(lambda name: None, frozenset())
        for ids in self._blocks():
            records, bad = [], {}
            for row, (name, content) in enumerate(self._read(ids)):
                note(hashlib.sha256(content if isinstance(content, bytes) else content.cause.encode()).digest())
                try:
                    if isinstance(content, BadSampleError):
                        raise BadSampleError(content.reason, f"{name}: {content.cause}")
                    records.append(types.admit(_record(content, self.extension, name), types.root, name))
                except BadSampleError as error:
                    records.append({})
                    bad[row] = BadSampleError(error.reason, error.cause)
                except RecursionError:
                    raise PipelineError(f"{name}: {TOO_DEEP}") from None
            yield TableChunk(whole, len(records), types.table_of(records, whole.name), bad)
            advance(len(ids))

    def _blocks(self) -> list[Ids]:
        """Divides the files into blocks that are neither too many nor too large."""
        sizes = self.listing.sizes_of(self.ids).clip(CHUNK_BYTES // 4 // _CHUNK_FILES, MAX_BYTES)
        return np.split(self.ids, np.flatnonzero(np.diff((sizes.cumsum() - sizes) // (CHUNK_BYTES // 4))) + 1)

    def _read(self, ids: Ids) -> Iterator[tuple[str, bytes | BadSampleError]]:
        listing = self.listing
        listed = zip(listing.names(ids), listing.sizes_of(ids).tolist(), listing.times_of(ids).tolist(), strict=True)
        files = [(listing.root + name, as_text(name), size, time) for name, size, time in listed]
        contents = iter(read_image_files([file for file in files if 0 != file[2] <= MAX_BYTES], self.objects, retrying))
        too_large = BadSampleError("too_large", f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        for _, name, size, _ in files:
            yield name, too_large if size > MAX_BYTES else next(contents) if size else b""


def _record(content: bytes, extension: str, name: str) -> dict[str, Any]:
    # The detector takes a millisecond, so it is spared the files that can only be UTF-8.
    encoding = "utf-8" if _is_utf8(content) else detect_encoding(iter([content]))
    try:
        text = content.decode(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError:
        raise BadSampleError("corrupt", f"{name}: this is not Unicode or Windows-1252 text") from None
    return parse_line(text.encode(), name) if extension == "json" else {TEXT: _LINE_END.sub("\n", text).strip()}


def _is_utf8(content: bytes) -> bool:
    return b"\0" not in content and (content.isascii() or content.decode(errors="ignore").encode() == content)
