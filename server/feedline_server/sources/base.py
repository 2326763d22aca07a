"""What a source is: a definition that opens into a numbered list of samples."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import PlainValidator

from feedline._arguments import unknown
from feedline_server.definition import ClassNames, Location, build, definition
from feedline_server.keyed import Keys
from feedline_server.progress import Progress
from feedline_server.samples import Ids, Schema, Slice
from feedline_server.sources.watch import Watch


class Reader(ABC):
    """An opened source. Many threads read from it at once."""

    schema: Schema
    main_field: str | None = None
    """What a pipeline's features are by default. If None, a dict of all fields but the labels."""
    aliases: Mapping[str, str] = {}
    """Other names that users may know fields by."""
    root: Path | None = None
    """The folder that its files' names start from."""
    options: str = ""
    """A digest of the source's options that change values."""
    notes: Sequence[str] = ()
    """What the start-up summary says about how the data was understood."""
    fingerprint: Mapping[str, str]
    """Digests of the samples and their numbering, by aspect. They hold no time and no absolute path."""
    sample_bytes: int
    """How much memory a sample takes as it is read, on average."""
    files: Sequence[tuple[str, int]] = ()
    """Where files hold many samples each: their relative names and how many, in order."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def keys(self, ids: Ids) -> list[str]:
        """Where samples come from, for people: a relative path, or `file:row`."""

    @abstractmethod
    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        """Fill in the named fields, and mark the rows that are bad."""

    def stems(self) -> list[str] | None:
        """Where each sample is a file: their relative paths without extension, which `join` matches."""
        return None

    def find(self, name: str) -> int | None:
        """Where each sample is a file: the id of the one with this relative path."""
        return None

    def slice(self, ids: Ids) -> Slice:
        """An empty slice, for reading outside any epoch."""
        return Slice(ids, Keys(0, 0, ids), locate=self.keys)


@dataclass(frozen=True)
class Context:
    """What a source may use while it opens."""

    folder: Path
    """What relative paths start from."""
    cache_dir: Path
    progress: Progress
    classes_of: Callable[[str], Sequence[str] | None]
    """The classes of another pipeline, by its name."""
    opened: list[tuple["Source", Reader]] = field(default_factory=list)

    def resolve(self, path: Location) -> Path:
        return self.folder / os.path.expanduser(path)


@definition
class Source(ABC):
    """The options that every source has.

    Attributes:
        classes: The names of the classes, in the order of their labels.
        classes_from: Another pipeline, whose classes this one shares.
        prefix: Is put before the name of each field.
    """

    types: ClassVar[dict[str, type["Source"]]] = {}
    loads: ClassVar[bool] = False
    """Whether trainers may compose batches of the files under its root."""

    _: KW_ONLY
    classes: ClassNames | None = None
    classes_from: str | None = None
    prefix: str = ""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            Source.types[name] = cls

    @abstractmethod
    def open(self, context: Context) -> Reader:
        """Called by `open_source`, which adds the prefix."""

    def parts(self) -> Sequence["Source"]:
        """This source and all that it is made of."""
        return [self]


def _parse(value: object) -> Source:
    if isinstance(value, Source):
        return value
    if not isinstance(value, Mapping) or "type" not in value:
        raise ValueError(f"expected a source, such as {{type: image_folder, path: photos}}, not {value!r}")
    options = dict(value)
    name = str(options.pop("type"))
    if name not in Source.types:
        raise ValueError(unknown("source type", name, Source.types))
    return build(Source.types[name], options)


AnySource = Annotated[Source, PlainValidator(_parse)]
