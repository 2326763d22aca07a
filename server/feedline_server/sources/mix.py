"""Sources one after another, which may each have a share of the epoch."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, ClassVar

import pydantic

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.selection import Names, match
from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.compound import Compound
from feedline_server.sources.end_to_end import EndToEnd
from feedline_server.sources.mixed_classes import with_common_classes
from feedline_server.sources.wrappers import Renamed
from feedline_server.storage import Place
from feedline_server.storage.paths import canonical


@definition
class Mix(Compound, name="mix"):
    """The samples of all its sources, which have the same fields. Their classes are matched by name.

    Attributes:
        weights: Each source's share of a shuffled epoch, whatever its size. By default each sample comes once.
        keep: The fields to take from each source. By default all.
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
        return EndToEnd(with_common_classes(self, readers, context))

    def _kept(self, number: int, reader: Reader) -> Reader:
        if self.keep is None:
            return reader
        names = match(self.keep, reader.schema, reader.aliases, f"mix: sources[{number}]: keep")
        return Renamed(reader, {name: name for name in names})


def root_of(name: str, owners: Sequence[tuple[Source, Reader]]) -> Place | None:
    """The folder that the file names in a field start from, given the sources that have the field."""
    roots = {reader.root and canonical(reader.root) for source, reader in owners if not isinstance(source, Compound)}
    if len(roots) > 1 and any(isinstance(source, Mix) for source, _ in owners):
        raise PipelineError(
            f'decode_image: the sources of the mix lie in different folders, so the names under "{name}" could lead to '
            "the wrong files. Set `root:` to one folder that all of them start from"
        )
    return owners[-1][1].root
