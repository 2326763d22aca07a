"""Readers with the same fields, as one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from feedline._protocol.padding import blank_of
from feedline_server.core.columns import set_column, value_at
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.nesting import Array
from feedline_server.core.samples import ENCODED_IMAGE, Field, Ids, Slice
from feedline_server.sources.base import Reader
from feedline_server.storage import Piece
from feedline_server.storage.watch import Watch


class EndToEnd(Reader):
    """The ids of each go on from those of the one before."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers, first = readers, readers[0]
        self._starts = np.cumsum([0, *map(len, readers)])
        self.schema = {name: _common(name, [reader.schema[name] for reader in readers]) for name in first.schema}
        self.main_field = next((reader.main_field for reader in readers if reader.main_field), None)
        self.nesting = first.nesting if all(reader.nesting == first.nesting for reader in readers) else {}
        self.aliases = {alias: name for reader in readers for alias, name in reader.aliases.items()}
        self.root = first.root if all(reader.root == first.root for reader in readers) else None
        aspects = sorted({aspect for reader in readers for aspect in reader.fingerprint})
        self.fingerprint = {aspect: digest_of_value([r.fingerprint.get(aspect) for r in readers]) for aspect in aspects}
        self.options = digest_of_value([reader.options for reader in readers])
        self.notes = [f"sources[{number}]: {note}" for number, reader in enumerate(readers) for note in reader.notes]
        self.sample_bytes = max(reader.sample_bytes for reader in readers)  # Weights may favour the largest.
        self.files = [file for reader in readers for file in reader.files] if all(r.files for r in readers) else ()
        self.has_pieces = any(reader.has_pieces for reader in readers)
        self.cached = all(reader.cached for reader in readers)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def keys(self, ids: Ids) -> list[str]:
        """Two sources may well have files of one name."""
        return self._texts(ids, lambda n, own: [f"sources[{n}]/{key}" for key in self._readers[n].keys(own)])

    def stamps(self, ids: Ids) -> list[str]:
        return self._texts(ids, lambda number, own: self._readers[number].stamps(own))

    def families(self, ids: Ids) -> list[str]:
        """As in each source alone, so that a split of the mix never overlaps the other parts of one source."""
        return self._texts(ids, lambda number, own: self._readers[number].families(own))

    def stems(self) -> list[str] | None:
        each = [reader.stems() or [] for reader in self._readers]
        return [stem for stems in each for stem in stems] if all(each) else None

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        return [piece for number, _, own in self._divide(ids) for piece in self._readers[number].pieces(own, fields)]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        parts = []
        for number, rows, own in self._divide(samples.ids):
            self._readers[number].read(part := Slice(own, samples.keys[rows]), fields, watch)
            samples.bad = {int(rows[row]): error for row, error in part.bad.items()} | samples.bad
            parts.append((rows, part))
        for name in fields:
            _gather(samples, name, self.schema[name], parts)

    def _divide(self, ids: Ids) -> Iterator[tuple[int, Ids, Ids]]:
        """For each reader that has some: its number, their rows, and its own ids for them."""
        owners = self._starts.searchsorted(ids, "right") - 1
        for number in np.flatnonzero(np.bincount(owners)).tolist():
            rows = np.flatnonzero(owners == number)
            yield number, rows, ids[rows] - self._starts[number]

    def _texts(self, ids: Ids, ask: Callable[[int, Ids], list[str]]) -> list[str]:
        texts = [""] * len(ids)
        for number, rows, own in self._divide(ids):
            for row, text in zip(rows.tolist(), ask(number, own), strict=True):
                texts[row] = text
        return texts


def _common(name: str, fields: Sequence[Field]) -> Field:
    """As if they were of one source: the dtype holds all values, and a size that differs varies."""
    if ENCODED_IMAGE in fields:  # Records do not say that their bytes are images.
        fields = [ENCODED_IMAGE if field == Field(np.dtype(bytes)) else field for field in fields]
    first = fields[0]
    for number, field in enumerate(fields):
        texts_differ = (field.dtype, field.shape[1:]) != (first.dtype, first.shape[1:])
        if (
            replace(field, dtype=first.dtype, shape=first.shape) != first
            or len(field.shape) != len(first.shape)
            or ((field.is_text or first.is_text) and texts_differ)
        ):
            raise PipelineError(
                f'mix: "{name}" is {_shown(first)} in sources[0] and {_shown(field)} in sources[{number}]. '
                "Make them alike, as with `dtypes:`, or leave it out of `keep:`"
            )
    sizes = zip(*(field.shape for field in fields), strict=True)
    whole = reduce(np.promote_types, (field.whole or field.dtype for field in fields))
    missing = [field.missing for field in fields if field.missing is not None]
    return replace(
        first,
        missing=any(missing) if missing else None,
        whole=whole if whole.kind in "biu" and any(field.whole for field in fields) else None,
        dtype=reduce(np.promote_types, (field.dtype for field in fields)),
        shape=tuple(each[0] if len(set(each)) == 1 else None for each in sizes),
        longest=max((field.shape[0] or field.longest) if field.shape else 0 for field in fields),
    )


def _shown(field: Field) -> str:
    return str(field.spec("")) + ("" if field.kind == "data" else f" ({field.kind})")


def _gather(samples: Slice, name: str, field: Field, parts: Sequence[tuple[Ids, Slice]]) -> None:
    if field.ragged or (not field.is_text and any(part.fields[name].dtype == object for _, part in parts)):
        values: list[Array | None] = [None] * len(samples)
        for rows, part in parts:
            for row in np.flatnonzero(part.good()).tolist():
                values[rows[row]] = value_at(part, name, row)
        set_column(samples, name, field, values, as_views=True)
        return
    shape, dtype = [size for size in field.shape if size is not None], object if field.is_text else field.dtype
    if field.varies:
        longest = max((part.fields[name].shape[1] for _, part in parts), default=0)
        column = np.full((len(samples), longest, *shape), blank_of(field.dtype), dtype)
        lengths = samples.lengths[name] = np.empty(len(samples), np.int64)
        for rows, part in parts:
            width = part.fields[name].shape[1]
            own = part.lengths.get(name)
            column[rows, :width], lengths[rows] = part.fields[name], width if own is None else own
    else:
        column = np.empty((len(samples), *shape), dtype)
        for rows, part in parts:
            column[rows] = part.fields[name]
    samples.fields[name] = column
