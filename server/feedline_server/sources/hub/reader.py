"""Gives a table's fields the meaning that its Hugging Face features state."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import repeat

import numpy as np

from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import ENCODED_IMAGE, Column, Field, Ids, Slice
from feedline_server.sources.context import Context
from feedline_server.sources.hub.features import Features
from feedline_server.sources.manifest import Manifest
from feedline_server.sources.reader import Reader, ReaderWrapper, RenamedReader
from feedline_server.sources.scanning import probes
from feedline_server.storage import Place
from feedline_server.storage.watch import Watch

NO_LABEL = -1
_NO_CLASS = -2
_ROWS_TRIED = 8


def with_files(table: Reader, features: Features, root: Place, context: Context) -> Reader:
    """Makes one field of the `bytes` and the `path` of each image and sound. `root` is where paths start from."""
    names: dict[str, str | None] = {name: name for name in table.schema}
    kinds = {}
    for name in (*features.images, *features.sounds):
        content, path = f"{name}.bytes", f"{name}.path"
        if content not in table.schema or table.schema[content].shape:  # A list of them stays as it is stored.
            continue
        sound = Field(np.dtype(bytes), sample_rate=features.sounds.get(name))
        kinds[name], step = (ENCODED_IMAGE, "decode_image") if name in features.images else (sound, "decode_audio")
        # `to_parquet` keeps only the paths of files that lie on disk.
        if path in table.schema and table.schema[content].missing and not _has_values(table, content):
            table, content, path = Manifest(table, path, root, context, step, kinds[name]), path, content
        names[content], names[path] = name, None
    if not kinds:
        return table
    reader = RenamedReader(table, {old: new for old, new in names.items() if new is not None})
    reader.schema |= kinds
    reader.options = digest_of_value([reader.options, features.sounds])
    # Files that were made in memory have no paths, which is no news.
    paths = "|".join(re.escape(f"{name}.path") for name in kinds)
    reader.notes = [note for note in reader.notes if not re.fullmatch(rf"missing values: [\d,]+ in ({paths})", note)]
    return reader


def _has_values(table: Reader, name: str) -> bool:
    return table.schema[name].is_text and any(samples.fields[name][0] for samples in probes(table, [name], _ROWS_TRIED))


class ClassReader(ReaderWrapper):
    """Gives fields of labels their class names. A label that is missing is -1, as it is in `datasets`.

    Args:
        stored: The names that each field's numbers stand for.
        served: The classes to number them by, for the fields where those are others.
    """

    def __init__(self, inner: Reader, stored: Mapping[str, Sequence[str]], served: Mapping[str, Sequence[str]]) -> None:
        super().__init__(inner)
        self.schema, self._stored = dict(inner.schema), stored
        self._numbers: dict[str, Column] = {}
        self._places = {name: {"": NO_LABEL, **_places(names)} for name, names in stored.items()}
        for name, names in stored.items():
            field, classes = inner.schema[name], tuple(served.get(name, names))
            self._numbers[name] = np.array([*map(_places(classes).get, names), _NO_CLASS, NO_LABEL], np.int64)
            missing = not field.shape  # Any of them may be -1.
            self.schema[name] = replace(field, dtype=np.dtype(np.int64), classes=classes, missing=missing, whole=None)
        self.options = digest_of_value([inner.options, stored, served])

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(samples, fields, watch)
        for name in self._stored.keys() & set(fields):
            stored = self._as_numbers(name, samples.fields[name])
            is_class = (stored >= NO_LABEL) & (stored < len(self._stored[name]))
            numbers = self._numbers[name][np.where(is_class, stored, _NO_CLASS)]
            numbers[~samples.present(name)] = 0
            for place in np.argwhere(numbers == _NO_CLASS).tolist():
                value = samples.fields[name][tuple(place)]
                samples.mark_bad(place[0], "corrupt", f'its "{name}" is {value}, which stands for none of the classes')
            samples.fields[name] = numbers

    def stamp_of(self, ids: Ids) -> str:
        return self.inner.stamp_of(ids)

    def _as_numbers(self, name: str, column: Column) -> Column:
        if column.dtype == object:  # Text files may have the names in place of the numbers.
            numbers = map(self._places[name].get, column.flat, repeat(_NO_CLASS))
            return np.fromiter(numbers, np.int64, column.size).reshape(column.shape)
        return np.nan_to_num(column, nan=NO_LABEL).astype(np.int64)


def _places(names: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}
