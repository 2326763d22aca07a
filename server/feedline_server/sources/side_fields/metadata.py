"""Reads the `metadata.jsonl`, `.csv` or `.parquet` whose column `file_name` names a folder's files."""

import posixpath
from collections.abc import Callable, Sequence
from itertools import chain, repeat

import numpy as np

from feedline._protocol.arguments import unknown
from feedline_server.core.errors import PipelineError
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.classes import normalized
from feedline_server.sources.context import Context
from feedline_server.sources.folders.folder_reader import (
    FILE_NAME,
    FolderReader,
    metadata_above,
    metadata_of,
    normal_root,
)
from feedline_server.sources.parquet import Parquet
from feedline_server.sources.reader import Reader, RenamedReader
from feedline_server.sources.scanning import scan_as_text
from feedline_server.sources.side_fields.matching import NO_ROW, MatchedRows, refuse_gaps, rows_of
from feedline_server.sources.text.csv import Csv
from feedline_server.sources.text.jsonl import Jsonl
from feedline_server.storage import Place


def open_metadata(folder: FolderReader, is_wanted: Callable[[str], bool], context: Context) -> Reader | None:
    """Returns a row for each sample, or None if no table has a wanted field.

    A folder without a table of its own may have its rows in one that lies above it, as the folders of splits do.
    """
    own = metadata_of(folder.listing)
    if not (paths := own or [*filter(None, [metadata_above(folder.listing)])]):
        return None
    source = _source_of(paths)
    try:
        table = open_source(source, context)
    except PipelineError as error:
        advice = ". To set the table's options, make it a source of its own, and `join` the folder with it"
        raise PipelineError(str(error) + advice * ("`" in str(error))) from None
    names = {name: name for name in table.schema if name != FILE_NAME}
    if not any(map(is_wanted, names)):
        return None
    if FILE_NAME not in table.schema:
        raise PipelineError(f"{paths[0]}: {unknown('field', FILE_NAME, table.schema)}")

    start, lack = _comparable(str(normal_root(folder.listing)), "") + "/", f"no row in {paths[0].name}"
    numbers = _rows_by_file(table, start, context)
    if not own and not numbers:
        return None
    rows = rows_of(folder, lambda name: numbers.get(normalized(name), NO_ROW), context)
    none_match = numbers and (rows == NO_ROW).all()
    refuse_gaps(folder, rows, lack, context, f', while its rows name files like "{min(numbers)}"' if none_match else "")
    matched = MatchedRows(RenamedReader(table, names), rows, lack)
    if unused := len(numbers) - len(np.unique(rows[rows != NO_ROW])):
        matched.notes = [*matched.notes, f"{unused:,} of the rows of {paths[0].name} name a file that is not here"]
    return matched


def _source_of(paths: Sequence[Place]) -> Source:
    if odd := next((path for path in paths if path.name != paths[0].name), None):
        raise PipelineError(f"{paths[0]} and {odd} describe one folder in different formats. Keep to one")
    if paths[0].suffix == ".csv":
        return Csv(paths, header=True, dtypes={FILE_NAME + "*": "str"})
    return Jsonl(paths) if paths[0].suffix == ".jsonl" else Parquet(paths)


def _rows_by_file(table: Reader, start: str, context: Context) -> dict[str, int]:
    """Returns the row of each file whose path begins with `start`, by the rest of its path."""
    assert table.root is not None
    folders = (repeat(str((table.root / name).parent), count) for name, count in table.files)
    names = chain.from_iterable(scan_as_text(table, FILE_NAME, context.progress, FILE_NAME))
    numbers: dict[str, int] = {}
    for row, (folder, name) in enumerate(zip(chain.from_iterable(folders), names, strict=True)):
        if not name or not (path := _comparable(folder, name)).startswith(start):
            continue
        if (first := numbers.setdefault(path.removeprefix(start), row)) != row:
            one, other = table.keys(np.array([first, row]))
            raise PipelineError(
                f'{table.root}: {one} and {other} both describe "{name}". Keep one row for each file; or, for a sample '
                f"from each row, serve the table itself with a step such as `decode_image: {FILE_NAME}`"
            )
    return numbers


def _comparable(folder: str, name: str) -> str:
    """Returns one spelling of a path, whichever system has written it."""
    return normalized(posixpath.normpath(posixpath.join(folder, name.strip().replace("\\", "/"))))
