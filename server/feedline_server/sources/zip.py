"""Sources side by side, matched by position."""

from collections.abc import Collection, Sequence
from typing import Annotated

import pydantic

from feedline_server.definition import definition
from feedline_server.errors import BadSampleError, PipelineError
from feedline_server.fingerprint import digest_of_value
from feedline_server.samples import Slice
from feedline_server.sources.base import AnySource, Context, Reader, Source
from feedline_server.sources.views import View, open_source
from feedline_server.sources.watch import Watch


@definition
class Zip(Source, name="zip"):
    """Sample `i` has the fields of sample `i` of each source."""

    sources: Annotated[Sequence[AnySource], pydantic.Field(min_length=2)]

    def parts(self) -> Sequence[Source]:
        return [self, *(part for source in self.sources for part in source.parts())]

    def open(self, context: Context) -> Reader:
        first, *others = readers = [open_source(source, context) for source in self.sources]
        for number, other in enumerate(others, 1):
            # Equal totals could hide two files that are off in opposite directions.
            pairs = zip(first.files, other.files, strict=True) if len(first.files) == len(other.files) else ()
            for (name, count), (other_name, other_count) in pairs:
                if count != other_count:
                    raise _unequal(f'"{name}"', count, f'"{other_name}"', other_count)
            if len(first) != len(other):
                raise _unequal("sources[0]", len(first), f"sources[{number}]", len(other))
        return SideBySide(readers)


def _unequal(one: str, count: int, other: str, other_count: int) -> PipelineError:
    return PipelineError(
        f"zip: {one} has {count} samples and {other} has {other_count}, so they cannot be matched by position. "
        "Look for a lost row or a header that was taken for data; or, if they share a key, use `type: join`"
    )


class SideBySide(View):
    """Readers of equal length. Samples are named as in the first."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        super().__init__(readers[0])
        self._readers = readers
        self.schema, self.main_field = {}, None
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

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        for reader in self._readers:
            wanted = {name: name for name in fields if name in reader.schema}
            reader.read(part := Slice(samples.ids, samples.keys), wanted, watch)
            if part.bad and reader is not self.inner:  # The sample's key leads only to its first part.
                for row, key in zip(list(part.bad), reader.keys(samples.ids[list(part.bad)]), strict=True):
                    part.bad[row] = BadSampleError(part.bad[row].reason, f"{key}: {part.bad[row].cause}")
            samples.absorb(part, wanted)
