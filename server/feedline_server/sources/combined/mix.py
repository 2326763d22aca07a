"""The `mix` source, which serves the samples of several sources, each with its share of the epoch."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from functools import reduce
from itertools import pairwise
from typing import Annotated, Any, ClassVar

import numpy as np
import pydantic

from feedline._protocol.batch import blank_of
from feedline_server.core.allowance import reserve
from feedline_server.core.columns import set_column, value_at
from feedline_server.core.definition import Count, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import Array
from feedline_server.core.samples import ENCODED_IMAGE, Field, Ids, Slice
from feedline_server.core.selection import Names, as_list, match
from feedline_server.sources.base import Source
from feedline_server.sources.combined.compound import Compound, describe_parts
from feedline_server.sources.combined.mixed_classes import with_common_classes
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader, RenamedReader, SideOpener
from feedline_server.sources.side_fields.asking import with_side_fields
from feedline_server.storage import Piece, Place
from feedline_server.storage.paths import canonical
from feedline_server.storage.watch import Watch

MOST_PHASES = 256
_Weights = Sequence[Annotated[float, pydantic.Field(ge=0)]]


@definition
class Phase:
    """An entry of a schedule: the weights that hold from one position of the run on."""

    start: Annotated[Count, pydantic.Field(lt=2**62, validation_alias="from")]
    weights: _Weights


def _phase(value: object) -> Phase:
    if isinstance(value, Phase):
        return value
    if not isinstance(value, Mapping) or value.keys() != {"from", "weights"}:
        raise ValueError(f"expected an entry such as {{from: 0, weights: [3, 1]}}, not {value!r}")
    return Phase(**value)


@definition
class Mix(Compound, name="mix"):
    """Serves the samples of several sources that have the same fields. Their classes are matched by name.

    Attributes:
        weights: Each source's share of a shuffled epoch, whatever its size. By default each sample comes once.
        schedule: Weights that change, in place of `weights`: `[{from: 0, weights: [3, 1]}, {from: 400000, weights:
            [1, 1]}]`. `from` counts the samples of all ranks since the start of epoch 0.
        keep: The fields to take from each source. By default all are taken.
    """

    depends_on_label: ClassVar[bool] = True

    weights: _Weights | None = None
    _: KW_ONLY
    schedule: Sequence[Annotated[Phase | Mapping[str, Any], pydantic.PlainValidator(_phase)]] | None = None
    keep: Names | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schedule is not None:
            self._check_schedule()
        for number, (_, weights) in enumerate(self.phases):
            where = "" if self.schedule is None else f"schedule[{number}]: "
            if len(weights) != (count := len(self.sources)):
                raise ValueError(f"{where}there are {count} sources, so give as many weights, not {len(weights)}")
            if not any(weights):
                raise ValueError(f"{where}at least one of the weights must be above 0")
        if self.keep is not None and not self.keep:
            raise ValueError("keep: name at least one field")

    def _check_schedule(self) -> None:
        if self.weights is not None:
            raise ValueError("give either weights or a schedule. A schedule's entry `from: 0` has the first weights")
        starts = [start for start, _ in self.phases]
        if starts[:1] != [0]:
            raise ValueError("schedule: the first entry must have `from: 0`")
        if len(starts) > MOST_PHASES:
            raise ValueError(f"schedule: it has {len(starts):,} entries, and the limit is {MOST_PHASES}")
        for number, (before, start) in enumerate(pairwise(starts), 1):
            if start <= before:
                raise ValueError(f"schedule[{number}]: `from` must grow, and {start:,} comes after {before:,}")

    @property
    def phases(self) -> list[tuple[int, Sequence[float]]]:
        """Each set of weights, with the position of the run from which it holds."""
        if self.weights is not None:
            return [(0, self.weights)]
        return [(phase.start, phase.weights) for phase in map(_phase, self.schedule or ())]

    @property
    def is_weighted(self) -> bool:
        return bool(self.phases)

    def open(self, context: Context) -> Reader:
        readers = [self._kept(number, reader, context) for number, reader in enumerate(self.open_whole(context))]
        for number, reader in enumerate(readers):
            for has, lacks in ((0, number), (number, 0)):
                if odd := [name for name in readers[has].schema if name not in readers[lacks].schema]:
                    common = ", ".join([name for name in reader.schema if name in readers[0].schema][:20])
                    raise PipelineError(
                        f'mix: sources[{has}] has the field "{odd[0]}", and sources[{lacks}] lacks it'
                        + f". To do without it, name the others, as in `keep: [{common}]`" * bool(common)
                    )
        return MixReader(with_common_classes(self, readers, context))

    def _kept(self, number: int, reader: Reader, context: Context) -> Reader:
        if self.keep is None:
            return reader
        reader = with_side_fields(reader, as_list(self.keep), context)
        names = match(self.keep, reader.schema, reader.aliases, f"mix: sources[{number}]: keep")
        return RenamedReader(reader, {name: name for name in names})


def root_of(name: str, owners: Sequence[tuple[Source, Reader]], step: str = "decode_image") -> Place | None:
    """Returns the folder that the file names in a field start from, given the sources that have the field."""
    roots = {reader.root and canonical(reader.root) for source, reader in owners if not isinstance(source, Compound)}
    if len(roots) > 1 and any(isinstance(source, Mix) for source, _ in owners):
        raise PipelineError(
            f'{step}: the sources of the mix lie in different folders, so the names under "{name}" could lead to '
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

    def stamp_of(self, ids: Ids) -> str:
        return " ".join(f"{number} {self._readers[number].stamp_of(own)}" for number, _, own in self._divide(ids))

    def families(self, ids: Ids) -> list[str]:
        """Keeps each source's own text, so that a split of the mix never overlaps another part of one source."""
        return self._texts(ids, lambda number, own: self._readers[number].families(own))

    def stems(self) -> list[str] | None:
        each = [reader.stems() or [] for reader in self._readers]
        return [stem for stems in each for stem in stems] if all(each) else None

    def side_reader(self, open_side: SideOpener, prefix: str = "") -> Reader | None:
        """Has the side fields that all the sources have."""
        each = (reader.side_reader(open_side, prefix) for reader in self._readers)
        if len(sides := [side for side in each if side is not None]) < len(self._readers):
            return None
        names = {name: name for name in sides[0].schema if all(name in side.schema for side in sides)}
        return MixReader([RenamedReader(side, names) for side in sides]) if names else None

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        return [piece for number, _, own in self._divide(ids) for piece in self._readers[number].pieces(own, fields)]

    def lengths(self, ids: Ids, field: str) -> Ids | None:
        lengths = np.empty(len(ids), np.int64)
        for number, rows, own in self._divide(ids):
            reader = self._readers[number]
            if (found := reader.schema[field].shape[0] or reader.lengths(own, field)) is None:
                return None
            lengths[rows] = found
        return lengths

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
    if any(field.kind == "sound" for field in fields):  # Other sources may hold waveforms.
        fields = [replace(field, kind="sound") if field.dtype.kind == "f" else field for field in fields]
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
    holds_objects = not field.is_text and any(part.fields[name].dtype == object for _, part in parts)
    if field.ragged or field.kind == "sound" or holds_objects:
        values: list[Array | None] = [None] * len(samples)
        for rows, part in parts:
            for row in np.flatnonzero(part.good()).tolist():
                values[rows[row]] = value_at(part, name, row)
        if field.kind == "sound":
            samples.fields[name] = np.fromiter(values, object, len(values))
        else:
            set_column(samples, name, field, values, as_views=True)
        return
    shape, dtype = [size for size in field.shape if size is not None], object if field.is_text else field.dtype
    if field.varies:
        longest = max((part.fields[name].shape[1] for _, part in parts), default=0)
        reserve(len(samples) * longest * math.prod(shape) * np.dtype(dtype).itemsize)
        column = np.full((len(samples), longest, *shape), blank_of(field.dtype), dtype)
        lengths = samples.lengths[name] = np.empty(len(samples), np.int64)
        for rows, part in parts:
            width = part.fields[name].shape[1]
            own = part.lengths.get(name)
            column[rows, :width], lengths[rows] = part.fields[name], width if own is None else own
    else:
        reserve(len(samples) * math.prod(shape) * np.dtype(dtype).itemsize)
        column = np.empty((len(samples), *shape), dtype)
        for rows, part in parts:
            column[rows] = part.fields[name]
    samples.fields[name] = column
