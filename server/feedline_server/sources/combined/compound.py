"""The base of the sources that are made of other sources."""

from collections.abc import Sequence

from feedline_server.core.definition import definition
from feedline_server.core.fingerprint import digest_of_value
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

    @property
    def drawn_fields(self) -> Sequence[str]:
        return [source.prefix + name for source in self.sources for name in source.drawn_fields]

    def open_whole(self, context: Context) -> list[Reader]:
        readers = [open_source(source, context) for source in self.sources]
        for reader in readers:
            reader.require_whole()
        return readers


def describe_parts(whole: Reader, readers: Sequence[Reader]) -> None:
    """Gives a reader the fingerprint, the notes and the aliases of all the readers that it is made of."""
    aspects = sorted({aspect for reader in readers for aspect in reader.fingerprint})
    whole.fingerprint = {aspect: digest_of_value([r.fingerprint.get(aspect) for r in readers]) for aspect in aspects}
    whole.options = digest_of_value([reader.options for reader in readers])
    whole.notes = [f"sources[{number}]: {note}" for number, reader in enumerate(readers) for note in reader.notes]
    whole.aliases = {alias: name for reader in readers for alias, name in reader.aliases.items()}
    whole.has_pieces = any(reader.has_pieces for reader in readers)
