"""The `zip` source, which matches samples by position.

Equal counts do not show that the sources are in the same order, so their files' names and key columns are compared too.
"""

import contextlib
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from itertools import combinations
from typing import Literal

import numpy as np

from feedline_server.core.allowance import Allowance, NoRoomError
from feedline_server.core.columns import spread_runs
from feedline_server.core.definition import definition
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.base import Source
from feedline_server.sources.combined.compound import Compound, describe_parts
from feedline_server.sources.context import Context
from feedline_server.sources.folders.listing import natural_order
from feedline_server.sources.reader import (
    ExtendedReader,
    Reader,
    ReaderWrapper,
    RenamedReader,
    SideOpener,
    SubsetReader,
)
from feedline_server.sources.scanning import column_as_text, scan_as_text
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage import Piece
from feedline_server.storage.watch import Watch

_EXTENSION = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|bmp|gif|tiff?|avif|p[pgbn]m|hei[cf]|jxl|npy|wav|mp[34]|flac|ogg|opus|m4[av]|aac"
    r"|aiff?|avi|mov|mkv|webm|mpe?g)\Z",
    re.IGNORECASE,
)
_KEY_NAME = re.compile(r"(.*[\W_]|.*[a-z](?=[A-Z]))?(?i:id|uid|uuid|key|index|idx|file|filename|name|path)")
_ROWS_SAMPLED, _KEYS_BYTES = 64, 4 << 20


@definition
class Zip(Compound, name="zip"):
    """Matches sources by position: sample `i` has the fields of sample `i` of each source.

    Attributes:
        order: The order of each source's files, which is asked for where it would change the pairs. `numeric` puts
            `2.csv` before `10.csv`, `alphabetical` puts it after, and `listed` follows the list under `path`.
    """

    _: KW_ONLY
    order: Literal["numeric", "alphabetical", "listed"] | None = None

    def open(self, context: Context) -> Reader:
        opened = enumerate(zip(self.sources, self.open_whole(context), strict=True))
        sides = [_ZipPart(f"sources[{number}]", source, reader, context) for number, (source, reader) in opened]
        return ZipReader(_line_up(sides, self.order))


class ZipReader(ReaderWrapper):
    """Joins the fields of readers of equal length. Samples keep the keys that they have in the first reader."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        super().__init__(readers[0])
        describe_parts(self, readers)
        self._readers = readers
        self.schema, self.main_field, self.cached, self.origin = {}, None, False, ""
        self.nesting = {name: tree for reader in readers for name, tree in reader.nesting.items()}
        for reader in readers:
            if shared := [name for name in reader.schema if name in self.schema]:
                folders = " For an image folder whose subfolders are not wanted as labels, set `classes: []`."
                raise PipelineError(
                    f'two sources have the field "{shared[0]}". Give one of them a `prefix:`, such as `prefix: b_`.'
                    + folders * (reader.schema[shared[0]].classes is not None)
                )
            self.schema |= reader.schema
        self.sample_bytes = sum(reader.sample_bytes for reader in readers)

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        parts = (reader for reader in self._readers if reader.has_pieces)
        return [piece for part in parts for piece in part.pieces(ids, part.schema.keys() & set(fields))]

    def lengths(self, ids: Ids, field: str) -> Ids | None:
        return next(reader for reader in self._readers if field in reader.schema).lengths(ids, field)

    def stamps(self, ids: Ids) -> list[str]:
        parts = [part for reader in self._readers for part in (reader.keys(ids), reader.stamps(ids))]
        return ["\0".join(stamp) for stamp in zip(*parts, strict=True)]

    def side_reader(self, open_side: SideOpener, prefix: str = "") -> Reader | None:
        """Takes each side field from the first folder that has it."""
        whole = None
        for side in (reader.side_reader(open_side, prefix) for reader in self._readers):
            if whole is None:
                whole = side
            elif side is not None and (names := {name: name for name in side.schema if name not in whole.schema}):
                whole = ExtendedReader(whole, RenamedReader(side, names), with_fingerprint=True)
        return whole

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        for reader in self._readers:
            wanted = {name: name for name in fields if name in reader.schema}
            reader.read(part := Slice(samples.ids, samples.keys), wanted, watch)
            if part.bad and reader is not self.inner:  # The sample's key leads only to its first part.
                for row, key in zip(list(part.bad), reader.keys(samples.ids[list(part.bad)]), strict=True):
                    part.bad[row] = BadSampleError(part.bad[row].reason, f"{key}: {part.bad[row].cause}")
            samples.absorb(part, wanted)


def as_stem(name: str) -> str:
    """Returns a file's path without its extension, however a table spells the path."""
    return _EXTENSION.sub("", name.replace("\\", "/").removeprefix("./"))


def stems_of(reader: Reader) -> list[str] | None:
    """Returns the relative path of each sample's file without its extension, or None if the files are tables."""
    if len(reader.files) > 1 and all(count == 1 for _, count in reader.files):
        return [posixpath.splitext(name)[0] for name, _ in reader.files]
    return reader.stems()


class _ZipPart:
    """One of a zip's sources, with the names that may show how its samples pair with another's."""

    def __init__(self, title: str, source: Source, reader: Reader, context: Context) -> None:
        self.title, self.source, self.reader, self._context = title, source, reader, context
        self.stems = stems_of(reader)
        self.files = [*reader.files] or [(stem, 1) for stem in self.stems or ()]
        """Each file's name and its number of samples."""
        self.names = self.stems or [posixpath.splitext(name)[0] for name, _ in self.files]

    @cached_property
    def numeric(self) -> list[int]:
        """The files' indexes in numeric order, with 2 before 10."""
        return sorted(range(len(self.names)), key=lambda place: natural_order(self.names[place]))

    @cached_property
    def listed(self) -> list[int] | None:
        """The files' indexes in the order in which `path` lists them, or None unless it lists each file."""
        if not isinstance(self.source, FileSource) or self.reader.root is None:
            return None
        places = {os.path.normpath(str(self.reader.root / name)): place for place, (name, _) in enumerate(self.files)}
        paths = dict.fromkeys(os.path.normpath(str(self._context.resolve(p).absolute())) for p in self.source.paths)
        listed = [places[path] for path in paths if path in places]
        return listed if len(listed) == len(places) else None

    @cached_property
    def key_columns(self) -> dict[str, list[str]]:
        """A few values of each column that could identify the samples, to choose the columns that are read whole."""
        schema, count, labels = self.reader.schema, len(self.reader), self._context.pipeline.label_names
        names = [name for name, field in schema.items() if field.is_scalar and field.dtype.kind in "iuU"]
        names = [name for name in names if not schema[name].classes and (schema[name].is_text or name not in labels)]
        ids, columns = np.arange(0, count, max(1, count // _ROWS_SAMPLED)), {}
        for name in names:
            with contextlib.suppress(NoRoomError), Allowance(_KEYS_BYTES):  # Such long texts are no keys.
                samples = self.reader.fetch(ids, [name])
                columns[name] = column_as_text(samples.fields[name][samples.good()])
        return {name: values for name, values in columns.items() if 2 * len(set(values)) > len(values)}

    def in_order(self, order: str | None) -> list[int]:
        """Returns the files' indexes in one of the orders that `Zip.order` names."""
        if order == "listed" and self.listed is not None:
            return self.listed
        return self.numeric if order == "numeric" else [*range(len(self.files))]

    def column(self, name: str) -> list[str | None]:
        return [value for block in scan_as_text(self.reader, name, self._context.progress, "zip") for value in block]

    def ids_in(self, places: Sequence[int]) -> Ids:
        """Returns the samples' ids when the files come in the order of these indexes."""
        counts = np.array([count for _, count in self.files], np.int64)
        return spread_runs((np.cumsum(counts) - counts)[places], counts[places])


def _line_up(sides: Sequence[_ZipPart], order: str | None) -> list[Reader]:
    """Returns the readers, with their files in an order that gives the right pairs."""
    first, *others = sides
    # A list that counts upwards leaves no doubt, unless the other sources have files to match.
    several = [side for side in sides if len(side.files) > 1]
    if order is None and several and all(side.listed == side.numeric for side in several):
        order = "numeric"
    places = [side.in_order(order) for side in sides]
    if all(each == places[0] for each in places):
        places = [sorted(each) for each in places]  # The pairs are the same.
    for other, theirs in zip(others, places[1:], strict=True):
        # Equal totals could hide two files that are off in opposite directions.
        if len(first.reader.files) == len(other.reader.files) > 0:
            for place, other_place in zip(places[0], theirs, strict=True):
                (name, count), (other_name, other_count) = first.files[place], other.files[other_place]
                if count != other_count:
                    raise _unequal(f'"{name}"', count, f'"{other_name}"', other_count)
        if len(first.reader) != len(other.reader):
            raise _unequal(first.title, len(first.reader), other.title, len(other.reader))

    ids = [side.ids_in(each) if each != sorted(each) else None for side, each in zip(sides, places, strict=True)]
    for (one, its, its_ids), (other, theirs, their_ids) in combinations(zip(sides, places, ids, strict=True), 2):
        compared = _same_files([one.names[place] for place in its], [other.names[place] for place in theirs])
        for what, names, other_names in _names_of_samples(one, other):
            _refuse_other_pairs(what, _picked(names, its_ids), _picked(other_names, their_ids))
            compared = True
        if not compared and order is None:
            _refuse_unknown_order(one, other)
    return [
        side.reader if each is None else SubsetReader(side.reader, each) for side, each in zip(sides, ids, strict=True)
    ]


def _picked(names: Sequence[str | None], ids: Ids | None) -> Sequence[str | None]:
    return names if ids is None else [names[index] for index in ids.tolist()]


def _same_files(names: list[str], others: list[str]) -> bool:
    """Returns whether the names show that each file meets its partner. Raises if they show the opposite."""
    if len(names) != len(others) or len(names) < 2:
        return False
    for form in (list, _base_names, _without_affixes):
        ours, theirs = form(names), form(others)
        if ours == theirs:
            return True
        if set(ours) == set(theirs) or (form is list and not set(ours).isdisjoint(theirs)):
            place = next(place for place, name in enumerate(ours) if name != theirs[place])
            raise PipelineError(
                f'zip: it would pair "{names[place]}" with "{others[place]}". To match samples by name, use `type: '
                "join`; or, for files that are numbered alike, set `order: numeric`"
            )
    return False


def _base_names(names: list[str]) -> list[str]:
    return [*map(posixpath.basename, names)]


def _without_affixes(names: list[str]) -> list[str]:
    """Removes what all names begin and end with, so that both `image_7` and `007_mask` become `7`."""
    names = _base_names(names)
    start = len(os.path.commonprefix(names).rstrip("0123456789"))  # noqa: RUF071 - These are no paths.
    end = len(os.path.commonprefix([name[::-1] for name in names]).rstrip("0123456789"))  # noqa: RUF071
    return [name[start : len(name) - end].lstrip("0") for name in names]


def _names_of_samples(
    one: _ZipPart, other: _ZipPart
) -> Iterator[tuple[str, Sequence[str | None], Sequence[str | None]]]:
    """Yields each column that names the other side's files or rows, with what the two sides call each sample."""
    for files, table in ((one, other), (other, one)):
        if len(files.stems or ()) < 2 or (table.stems and not table.reader.files):
            continue
        for column, values in table.key_columns.items():
            # Numbers such as ages may happen to be the names of files too.
            is_key = table.reader.schema[column].is_text or _KEY_NAME.fullmatch(column)
            for own in (files.names, _without_affixes(files.names)) if _KEY_NAME.fullmatch(column) else [files.names]:
                known = {*map(_last_part, own)}
                if 2 * sum(_last_part(as_stem(value)) in known for value in values) > len(values):
                    names = [value and as_stem(value) for value in table.column(column)]
                    is_all = {_last_part(name or "") for name in names} == known
                    if (is_key and own is files.names) or (is_all and not files.reader.files):
                        yield (column, own, names) if files is one else (column, names, own)
                    break
    for column in one.reader.schema:
        name = column.removeprefix(one.source.prefix)
        if _KEY_NAME.fullmatch(name) and column in one.key_columns and other.source.prefix + name in other.key_columns:
            names, others = one.column(column), other.column(other.source.prefix + name)
            if 2 * len(set(names).intersection(others)) > len(names):
                yield name, names, others


def _last_part(name: str) -> str:
    return posixpath.basename(name).lstrip("0").lower()


def _refuse_other_pairs(column: str, names: Sequence[str | None], others: Sequence[str | None]) -> None:
    for one, other in zip(names, others, strict=True):
        if one and other and one != other:
            short, long = sorted((re.sub(r"/0+", "/", f"/{name.lower()}") for name in (one, other)), key=len)
            if not long.endswith(short):
                raise PipelineError(
                    f'zip: it would pair "{one}" with "{other}", going by the column "{column}". To match the samples '
                    f"by name, use `type: join` with `key: {column}`"
                )


def _refuse_unknown_order(one: _ZipPart, other: _ZipPart) -> None:
    """Raises if the pairs depend on the files' order, since a table may have been written for any order."""
    for side in (one, other) if len(one.files) != len(other.files) else ():
        # No order follows from jan.csv and feb.csv, as it does from part-aa.csv and part-ab.csv.
        by_words = {_words_before_number(name): name for name, _ in reversed(side.reader.files)}
        if len(by_words) > 1 and side.listed is None:
            raise _unknown_order(side, *sorted(by_words.values())[:2])
    if one.numeric == other.numeric and one.listed == other.listed:
        return
    for side in (one, other):
        for places in (side.numeric, side.listed or ()):
            if (step := next((step for step, place in enumerate(places) if step != place), None)) is not None:
                raise _unknown_order(side, side.files[places[step]][0], side.files[step][0])


def _words_before_number(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]{3,}", re.split(r"[0-9.]", name)[0]))


def _unknown_order(side: _ZipPart, name: str, other: str) -> PipelineError:
    return PipelineError(
        f'zip: cannot tell whether "{name}" comes before "{other}" in {side.title}, and the pairs depend on it. Beside '
        "`type: zip`, set `order: numeric` if 2 comes before 10, `order: alphabetical` if not, or `order: listed` to "
        "follow a list under `path`. If the sources share a key, use `type: join`"
    )


def _unequal(one: str, count: int, other: str, other_count: int) -> PipelineError:
    return PipelineError(
        f"zip: {one} has {count} samples and {other} has {other_count}, so they cannot be matched by position. "
        "Look for a lost row or a header that was taken for data; or, if they share a key, use `type: join`"
    )
