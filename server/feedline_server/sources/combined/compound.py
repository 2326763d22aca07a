"""The base of the sources that are made of other sources."""

from collections.abc import Sequence

from feedline_server.core.definition import definition
from feedline_server.sources.base import AnySource, Source, open_source
from feedline_server.sources.context import Context
from feedline_server.sources.live_dataset import LiveDataset
from feedline_server.sources.on_request import OnRequest
from feedline_server.sources.reader import Reader


@definition
class Compound(Source):
    """A source that is made of others.

    Attributes:
        sources: Two or more sources.
    """

    sources: Sequence[AnySource]

    def __post_init__(self) -> None:
        if len(self.sources) < 2 or any(isinstance(source, OnRequest | LiveDataset) for source in self.sources):
            raise ValueError("sources must list at least two, each with samples of its own")
        if any(source.is_weighted for source in self.sources):
            raise ValueError("a mix with weights must be the pipeline's own source. Put the other sources inside it")

    def parts(self) -> Sequence[Source]:
        return [self, *(part for source in self.sources for part in source.parts())]

    def open_whole(self, context: Context) -> list[Reader]:
        readers = [open_source(source, context) for source in self.sources]
        for reader in readers:
            reader.require_whole()
        return readers
