"""Sources side by side, matched by a key."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np

from feedline._arguments import unknown
from feedline_server.definition import definition
from feedline_server.errors import PipelineError
from feedline_server.sources.base import Context, Reader
from feedline_server.sources.image_files import without_image_extension
from feedline_server.sources.scanning import scan_as_text
from feedline_server.sources.views import Picked, Renamed, open_source
from feedline_server.sources.zip import SideBySide, Zip


@definition
class Join(Zip, name="join"):
    """Each sample of the first source gets the fields of the one sample with the same key in each other source.

    Attributes:
        key: The field that holds the key. Image folders need none: their key is the file's stem.
    """

    _: KW_ONLY
    key: str | None = None

    def open(self, context: Context) -> Reader:
        readers = [open_source(source, context) for source in self.sources]
        keys = [self._keys(number, reader, context) for number, reader in enumerate(readers)]
        if any(self.key not in reader.schema for reader in readers):
            keys = _as_stems(keys)
        places = [_places(number, readers[number], side) for number, side in enumerate(keys)]

        matched, has_key = [readers[0]], self.key in readers[0].schema
        for number, reader in enumerate(readers[1:], 1):
            _refuse_unmatched(places, number)
            reader = Picked(reader, np.array([places[number][key] for key in keys[0]], np.int64))
            if self.key in reader.schema:
                if has_key:
                    reader = Renamed(reader, {name: name for name in reader.schema if name != self.key})
                has_key = True
            matched.append(reader)
        return SideBySide(matched)

    def _keys(self, number: int, reader: Reader, context: Context) -> Sequence[str]:
        where = f"join: sources[{number}]"
        if self.key is None or self.key not in reader.schema:
            if stems := reader.stems():
                return stems
            if self.key is None:
                raise PipelineError(f"{where} is not a folder of files, so name the column to match under `key:`")
            raise PipelineError(f"{where}: key: {unknown('field', self.key, reader.schema)}")
        keys = [key for block in scan_as_text(reader, self.key, context.progress, where) for key in block]
        if None in keys:
            (sample,) = reader.keys(np.array([keys.index(None)]))
            raise PipelineError(f"{where}: {sample} is a bad sample, so its key is unknown; mend or remove it")
        return [key for key in keys if key is not None]


def _as_stems(sides: list[Sequence[str]]) -> list[Sequence[str]]:
    """Tables often name files with their extension or folder. Folders count only where stems alone repeat."""
    paths = [[without_image_extension(key.replace("\\", "/").removeprefix("./")) for key in side] for side in sides]
    stems = [[posixpath.basename(path) for path in side] for side in paths]
    return [*stems] if all(len(set(side)) == len(side) for side in stems) else [*paths]


def _places(number: int, reader: Reader, keys: Sequence[str]) -> dict[str, int]:
    places = {key: index for index, key in enumerate(keys)}
    if len(places) < len(keys):
        repeated = [key for key, count in Counter(keys).items() if count > 1]
        one, other = reader.keys(np.array([keys.index(repeated[0]), places[repeated[0]]]))
        raise PipelineError(
            f"join: sources[{number}] repeats the keys {_listed(repeated)}, the first of them in {one} and {other}"
        )
    return places


def _refuse_unmatched(places: Sequence[dict[str, int]], number: int) -> None:
    faults = [
        f"sources[{lacks}] lacks the keys {_listed(absent)}, which sources[{has}] has"
        for has, lacks in ((0, number), (number, 0))
        if (absent := [key for key in places[has] if key not in places[lacks]])
    ]
    if faults:
        hint = ". If one side's names have an ending such as _mask, set `strip_suffix:` there" * (len(faults) == 2)
        raise PipelineError(f"join: {'; and '.join(faults)}{hint}")


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(f'"{key}"' for key in keys[:5]) + (f" and {len(keys) - 5:,} more" if len(keys) > 5 else "")
