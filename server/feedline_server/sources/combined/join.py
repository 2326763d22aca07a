"""The `join` source, which matches samples by a key."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np

from feedline._protocol.arguments import unknown
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, few, quoted
from feedline_server.sources.base import Source
from feedline_server.sources.combined.zip import Zip, ZipReader, as_stem, stems_of
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader, RenamedReader, SubsetReader
from feedline_server.sources.scanning import scan_as_text


@definition
class Join(Zip, name="join"):
    """Gives each sample of the first source the fields of the sample with the same key in each other source.

    Attributes:
        key: The field that holds the key. Folders of images, videos or sounds need none, since their key is the file's
            stem. If the first source cuts a file into clips or pieces, each of them gets the file's match.
    """

    _: KW_ONLY
    key: str | None = None

    def __post_init__(self) -> None:
        Zip.__post_init__(self)
        if self.order is not None:
            raise ValueError("`order` is for zip. A join matches by key, in the order of its first source")

    def open(self, context: Context) -> Reader:
        readers = self.open_whole(context)
        fields = [self._key_field(source, reader) for source, reader in zip(self.sources, readers, strict=True)]
        keys = [self._keys(number, readers[number], field, context) for number, field in enumerate(fields)]
        paths = None
        if None in fields:
            # Tables often name files with their extension or folder. Folders count only where stems alone repeat.
            paths = [[*map(as_stem, side)] for side in keys]
            stems = [[posixpath.basename(path) for path in side] for side in paths]
            are_distinct = all(len(set(side)) == len(set(full)) for side, full in zip(stems, paths, strict=True))
            keys = stems if are_distinct else paths
        # The clips or pieces of one file share its key, and all get the same match.
        first = _first_of_each_file(readers[0]) if fields[0] is None else range(len(keys[0]))
        places = [
            _places(number, readers[number], side, range(len(side)) if number else first)
            for number, side in enumerate(keys)
        ]

        matched = [readers[0]]
        for number, reader in enumerate(readers[1:], 1):
            _refuse_unmatched(places, number, fields)
            ids = [places[number][key] for key in keys[0]]
            if paths is not None:
                _refuse_other_folders(paths[0], [paths[number][index] for index in ids])
            matched.append(SubsetReader(reader, np.array(ids, np.int64)))
        # The key's field is served only once, and not at all if an image has the same name.
        for number, field in enumerate(fields):
            others = [other for other, reader in enumerate(matched) if other != number and field in reader.schema]
            if any(other < number or fields[other] != field for other in others):
                kept = {name: name for name in matched[number].schema if name != field}
                matched[number] = RenamedReader(matched[number], kept)
        return ZipReader(matched)

    def _key_field(self, source: Source, reader: Reader) -> str | None:
        names = () if self.key is None else (source.prefix + self.key, self.key)
        return next((name for name in names if name in reader.schema and reader.schema[name].kind == "data"), None)

    def _keys(self, number: int, reader: Reader, field: str | None, context: Context) -> list[str]:
        where = f"join: sources[{number}]"
        if field is None:
            if stems := stems_of(reader):
                return stems
            if self.key is None:
                raise PipelineError(f"{where} is not a folder of files, so name the column to match under `key:`")
            raise PipelineError(f"{where}: key: {unknown('field', self.key, reader.schema)}")
        keys = [key or "" for block in scan_as_text(reader, field, context.progress, where) for key in block]
        if "" in keys:
            (sample,) = reader.keys(np.array([keys.index("")]))
            raise PipelineError(f'{where}: {sample} has no "{field}", or is a bad sample; mend or remove it')
        return keys


def _refuse_other_folders(paths: Sequence[str], other_paths: Sequence[str]) -> None:
    for one, other in zip(paths, other_paths, strict=True):
        if not f"/{one}".endswith(f"/{other}") and not f"/{other}".endswith(f"/{one}"):
            raise PipelineError(
                f'join: "{one}" and "{other}" have one stem but different folders, so they do not match'
            )


def _first_of_each_file(reader: Reader) -> list[int]:
    files = reader.families(np.arange(len(reader)))
    return [index for index, file in enumerate(files) if not index or file != files[index - 1]]


def _places(number: int, reader: Reader, keys: Sequence[str], ids: Sequence[int]) -> dict[str, int]:
    """Returns the sample that has each key, among the `ids`."""
    places = {keys[index]: index for index in ids}
    if len(places) < len(ids):
        repeated = [key for key, count in Counter(keys[index] for index in ids).items() if count > 1]
        pair = np.array([keys.index(repeated[0]), places[repeated[0]]])
        one, other = reader.keys(pair)
        is_cut = len(set(reader.families(pair))) == 1 and reader.stems()
        raise PipelineError(
            f"join: sources[{number}] repeats the keys {few(quoted(repeated))}, the first of them in {one} and {other}"
            + ". A folder whose files have several samples must be the first source" * bool(is_cut)
        )
    return places


def _refuse_unmatched(places: Sequence[dict[str, int]], number: int, fields: Sequence[str | None]) -> None:
    faults = [
        f"sources[{lacks}] lacks the keys {few(quoted(absent))}, which sources[{has}] has"
        for has, lacks in ((0, number), (number, 0))
        if (absent := [key for key in places[has] if key not in places[lacks]])
    ]
    if faults:
        hint = ". If one side's names have an ending such as _mask, set `strip_suffix:` there" * (len(faults) == 2)
        folder, table = (0, number) if fields[0] is None else (number, 0)
        if fields[folder] is None and fields[table] is not None and places[table].keys() < places[folder].keys():
            hint = (
                ". For only the files that the table names, make it the source, with the step `decode_audio` or "
                f"`decode_image` and its options `field: {fields[table]}` and `root`"
            )
        raise PipelineError(f"join: {'; and '.join(faults)}{hint}")
