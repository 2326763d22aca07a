"""The `join` source, which matches samples by a key."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np

from feedline._protocol.arguments import unknown
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, few, quoted
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.combined.zip import Zip, ZipReader, as_stem, stems_of
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader, RenamedReader, SubsetReader
from feedline_server.sources.scanning import scan_as_text


@definition
class Join(Zip, name="join"):
    """Gives each sample of the first source the fields of the sample with the same key in each other source.

    Attributes:
        key: The field that holds the key. Folders of images, videos or sounds need none, since their key is the file's
            stem.
    """

    _: KW_ONLY
    key: str | None = None

    def __post_init__(self) -> None:
        Zip.__post_init__(self)
        if self.order is not None:
            raise ValueError("`order` is for zip. A join matches by key, in the order of its first source")

    def open(self, context: Context) -> Reader:
        readers = [open_source(source, context) for source in self.sources]
        fields = [self._key_field(source, reader) for source, reader in zip(self.sources, readers, strict=True)]
        keys = [self._keys(number, readers[number], field, context) for number, field in enumerate(fields)]
        paths = None
        if None in fields:
            # Tables often name files with their extension or folder. Folders count only where stems alone repeat.
            paths = [[*map(as_stem, side)] for side in keys]
            stems = [[posixpath.basename(path) for path in side] for side in paths]
            keys = stems if all(len(set(side)) == len(side) for side in stems) else paths
        places = [_places(number, readers[number], side) for number, side in enumerate(keys)]

        matched = [readers[0]]
        for number, reader in enumerate(readers[1:], 1):
            _refuse_unmatched(places, number)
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
            if stems := stems_of(self.sources[number], reader):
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


def _places(number: int, reader: Reader, keys: Sequence[str]) -> dict[str, int]:
    places = {key: index for index, key in enumerate(keys)}
    if len(places) < len(keys):
        repeated = [key for key, count in Counter(keys).items() if count > 1]
        one, other = reader.keys(np.array([keys.index(repeated[0]), places[repeated[0]]]))
        raise PipelineError(
            f"join: sources[{number}] repeats the keys {few(quoted(repeated))}, the first of them in {one} and {other}"
        )
    return places


def _refuse_unmatched(places: Sequence[dict[str, int]], number: int) -> None:
    faults = [
        f"sources[{lacks}] lacks the keys {few(quoted(absent))}, which sources[{has}] has"
        for has, lacks in ((0, number), (number, 0))
        if (absent := [key for key in places[has] if key not in places[lacks]])
    ]
    if faults:
        hint = ". If one side's names have an ending such as _mask, set `strip_suffix:` there" * (len(faults) == 2)
        raise PipelineError(f"join: {'; and '.join(faults)}{hint}")
