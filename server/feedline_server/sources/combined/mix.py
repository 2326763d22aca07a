"""The `mix` source, which serves the samples of several sources, each with its share of the epoch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import KW_ONLY, replace
from functools import reduce
from typing import Annotated, ClassVar

import numpy as np
import pydantic

from feedline._protocol.batch import blank_of
from feedline_server.core.columns import set_column, value_at
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import Array
from feedline_server.core.samples import ENCODED_IMAGE, Field, Ids, Slice
from feedline_server.core.selection import Names, match
from feedline_server.sources.base import Source
from feedline_server.sources.combined.compound import Compound, describe_parts
from feedline_server.sources.combined.mixed_classes import with_common_classes
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader, RenamedReader
from feedline_server.storage import Piece, Place
from feedline_server.storage.paths import canonical
from feedline_server.storage.watch import Watch


@definition
class Mix(Compound, name="mix"):
    """Serves the samples of several sources that have the same fields. Their classes are matched by name.

    Attributes:
        weights: Each source's share of a shuffled epoch, whatever its size. By default each sample comes once.
        keep: The fields to take from each source. By default all are taken.
    """

    depends_on_label: ClassVar[bool] = True

    weights: Sequence[Annotated[float, pydantic.Field(ge=0)]] | None = None
    _: KW_ONLY
    keep: Names | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights is not None and len(self.weights) != len(self.sources):
            raise ValueError(f"there are {len(self.sources)} sources, so give as many weights, not {len(self.weights)}")
        if self.weights is not None and not any(self.weights):
            raise ValueError("at least one of the weights must be above 0")
        if self.keep is not None and not self.keep:
            raise ValueError("keep: name at least one field")

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None

    def open(self, context: Context) -> Reader:
        readers = [self._kept(number, reader) for number, reader in enumerate(self.open_whole(context))]
        for number, reader in enumerate(readers):
            for has, lacks in ((0, number), (number, 0)):
                if odd := [name for name in readers[has].schema if name not in readers[lacks].schema]:
                    common = ", ".join([name for name in reader.schema if name in readers[0].schema][:20])
                    raise PipelineError(
                        f'mix: sources[{has}] has the field "{odd[0]}", and sources[{lacks}] lacks it'
                        + f". To do without it, name the others, as in `keep: [{common}]`" * bool(common)
                    )
        return MixReader(with_common_classes(self, readers, context))

    def _kept(self, number: int, reader: Reader) -> Reader:
        if self.keep is None:
            return reader
        names = match(self.keep, reader.schema, reader.aliases, f"mix: sources[{number}]: keep")
        return RenamedReader(reader, {name: name for name in names})


def root_of(name: str, owners: Sequence[tuple[Source, Reader]]) -> Place | None:
    """Returns the folder that the file names in a field start from, given the sources that have the field."""
    roots = {reader.root and canonical(reader.root) for source, reader in owners if not isinstance(source, Compound)}
    if len(roots) > 1 and any(isinstance(source, Mix) for source, _ in owners):
        raise PipelineError(
            f'decode_image: the sources of the mix lie in different folders, so the names under "{name}" could lead to '
            "the wrong files. Set `root:` to one folder that all of them start from"
        )
    return owners[-1][1].root


class MixReader(Reader):
    """Joins readers with the same fields. The ids of each reader go on from those of the one before it."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers, first = readers, readers[0]
        describe_parts(self, readers)
        self._starts = np.cumsum([0, *map(len, readers)])
        self.schema = {name: _common_field(name, [reader.schema[name] for reader in readers]) for name in first.schema}
        self.main_field = next((reader.main_field for reader in readers if reader.main_field), None)
        self.nesting = first.nesting if all(reader.nesting == first.nesting for reader in readers) else {}
        self.root = first.root if all(reader.root == first.root for reader in readers) else None
        self.sample_bytes = max(reader.sample_bytes for reader in readers)  # Weights may favour the largest.
        self.files = [file for reader in readers for file in reader.files] if all(r.files for r in readers) else ()
        self.cached = all(reader.cached for reader in readers)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def keys(self, ids: Ids) -> list[str]:
        """Adds the source's number to each key, since two sources may have files of one name."""
        return self._texts(ids, lambda n, own: [f"sources[{n}]/{key}" for key in self._readers[n].keys(own)])

    def stamps(self, ids: Ids) -> list[str]:
        return self._texts(ids, lambda number, own: self._readers[number].stamps(own))

    def families(self, ids: Ids) -> list[str]:
        """Keeps each source's own text, so that a split of the mix never overlaps another part of one source."""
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
        """Yields, for each reader that has some of the ids, its number, their rows and its own ids for them."""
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


def _common_field(name: str, fields: Sequence[Field]) -> Field:
    """Returns a field that fits all readers: its dtype holds all values, and a size that differs varies."""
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
