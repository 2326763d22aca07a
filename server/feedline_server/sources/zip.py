"""Sources side by side, matched by position."""

import logging
from collections.abc import Collection, Sequence
from itertools import pairwise

from feedline_server.definition import definition
from feedline_server.errors import BadSampleError, PipelineError
from feedline_server.fingerprint import digest_of_value
from feedline_server.samples import Ids, Slice
from feedline_server.sources.base import Context, Reader
from feedline_server.sources.compound import Compound
from feedline_server.sources.listing import natural_order
from feedline_server.sources.wrappers import Wrapper
from feedline_server.storage import Piece
from feedline_server.watch import Watch

_log = logging.getLogger("feedline")


@definition
class Zip(Compound, name="zip"):
    """Sample `i` has the fields of sample `i` of each source."""

    def open(self, context: Context) -> Reader:
        first, *others = readers = self.open_whole(context)
        for number, other in enumerate(others, 1):
            # Equal totals could hide two files that are off in opposite directions.
            pairs = zip(first.files, other.files, strict=True) if len(first.files) == len(other.files) else ()
            for (name, count), (other_name, other_count) in pairs:
                if count != other_count:
                    raise _unequal(f'"{name}"', count, f'"{other_name}"', other_count)
            if len(first) != len(other):
                raise _unequal("sources[0]", len(first), f"sources[{number}]", len(other))
            _question_order(first, other)
        return SideBySide(readers)


def _unequal(one: str, count: int, other: str, other_count: int) -> PipelineError:
    return PipelineError(
        f"zip: {one} has {count} samples and {other} has {other_count}, so they cannot be matched by position. "
        "Look for a lost row or a header that was taken for data; or, if they share a key, use `type: join`"
    )


def _question_order(*pair: Reader) -> None:
    """Equal counts do not show that two sources are in the same order. Their names may show that they are not."""
    stems, other_stems = (reader.stems() for reader in pair)
    if stems and other_stems and stems != other_stems and not set(stems).isdisjoint(other_stems):
        one, other = next(names for names in zip(stems, other_stems, strict=True) if names[0] != names[1])
        raise PipelineError(f'zip: it would pair "{one}" with "{other}". To match files by name, use `type: join`')
    names = [reader.stems() or [name for name, _ in reader.files] for reader in pair]
    if len(names[0]) != len(names[1]):
        for earlier, later in (step for side in names for step in pairwise(side)):
            if natural_order(earlier) > natural_order(later):
                _log.warning(
                    'zip: files are taken in the order of their names, so "%s" comes before "%s". If the other source '
                    "counts upwards, pad the numbers with zeros or use `type: join`.",
                    *(earlier, later),
                )
                return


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
