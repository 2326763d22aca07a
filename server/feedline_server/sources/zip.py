"""Sources side by side, matched by position."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY
from typing import Literal

from feedline_server.core.definition import definition
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.base import Context, Reader
from feedline_server.sources.compound import Compound
from feedline_server.sources.pairing import Side, line_up
from feedline_server.sources.wrappers import Wrapper
from feedline_server.storage import Piece
from feedline_server.storage.watch import Watch


@definition
class Zip(Compound, name="zip"):
    """Sample `i` has the fields of sample `i` of each source.

    Attributes:
        order: That of each source's files, where it changes the pairs and nothing shows it: with `2.csv` before
            `10.csv`, after it, or as `path` lists them.
    """

    _: KW_ONLY
    order: Literal["numeric", "alphabetical", "listed"] | None = None

    def open(self, context: Context) -> Reader:
        opened = enumerate(zip(self.sources, self.open_whole(context), strict=True))
        sides = [Side(f"sources[{number}]", source, reader, context) for number, (source, reader) in opened]
        return SideBySide(line_up(sides, self.order))


class SideBySide(Wrapper):
    """Readers of equal length. Samples are named as in the first."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        super().__init__(readers[0])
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
        self.aliases = {alias: name for reader in readers for alias, name in reader.aliases.items()}
        aspects = sorted({aspect for reader in readers for aspect in reader.fingerprint})
        self.fingerprint = {aspect: digest_of_value([r.fingerprint.get(aspect) for r in readers]) for aspect in aspects}
        self.options = digest_of_value([reader.options for reader in readers])
        self.notes = [f"sources[{number}]: {note}" for number, reader in enumerate(readers) for note in reader.notes]
        self.sample_bytes = sum(reader.sample_bytes for reader in readers)
        self.has_pieces = any(reader.has_pieces for reader in readers)

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        parts = (reader for reader in self._readers if reader.has_pieces)
        return [piece for part in parts for piece in part.pieces(ids, part.schema.keys() & set(fields))]

    def stamps(self, ids: Ids) -> list[str]:
        parts = [part for reader in self._readers for part in (reader.keys(ids), reader.stamps(ids))]
        return ["\0".join(stamp) for stamp in zip(*parts, strict=True)]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        for reader in self._readers:
            wanted = {name: name for name in fields if name in reader.schema}
            reader.read(part := Slice(samples.ids, samples.keys), wanted, watch)
            if part.bad and reader is not self.inner:  # The sample's key leads only to its first part.
                for row, key in zip(list(part.bad), reader.keys(samples.ids[list(part.bad)]), strict=True):
                    part.bad[row] = BadSampleError(part.bad[row].reason, f"{key}: {part.bad[row].cause}")
            samples.absorb(part, wanted)
