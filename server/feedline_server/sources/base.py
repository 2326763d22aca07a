"""What a source is: a definition that opens into a numbered list of samples."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import PlainValidator

from feedline._protocol.arguments import unknown
from feedline_server.cache.fill import Fill, UnfilledError
from feedline_server.cache.fills import Fills
from feedline_server.cache.reading import Shelf
from feedline_server.cache.work import Work
from feedline_server.core.definition import ClassNames, Location, build, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.keyed import Keys
from feedline_server.core.nesting import Tree
from feedline_server.core.samples import Ids, Schema, Slice
from feedline_server.host.devices.device import CPU, Device
from feedline_server.host.progress import Progress
from feedline_server.storage import ObjectPath, ObjectReader, Piece, Place, place_of
from feedline_server.storage.held import Held
from feedline_server.storage.object_cache import ObjectCache
from feedline_server.storage.watch import Watch
from feedline_server.user_code.home import Home
from feedline_server.user_code.known import Functions


class Reader(ABC):
    """An opened source. Many threads read from it at once."""

    schema: Schema
    main_field: str | None = None
    """What a pipeline's features are by default. If None, a dict of all fields but the labels."""
    nesting: Mapping[str, Tree] = {}
    """How users' code has nested the fields, if it made them."""
    aliases: Mapping[str, str] = {}
    """Other names that users may know fields by."""
    root: Place | None = None
    """The folder that its files' names start from."""
    lineage: str = ""
    """Where there is no such folder: what tells its samples from another source's that have the same names."""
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
    has_pieces: bool = False
    """Whether values are read by their offset in larger files, where neighbouring samples lie side by side."""
    live: bool = False
    """Whether it is a dataset that runs anew for each stream. It then has fields, but no samples to read."""
    cached: bool = False
    """Whether the samples come from a cache."""
    origin: str = ""
    """Where they are all that it has: a digest of its inputs and code, which is known before the samples are."""
    unfilled: Fill | None = None
    """That cache, if it was still being filled when the reader was made. The reader then grows."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def keys(self, ids: Ids) -> list[str]:
        """Where samples come from, for people: a relative path, or `file:row`."""

    @abstractmethod
    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        """Fill in the named fields, and mark the rows that are bad."""

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        """If it `has_pieces`: those that reading these fields would fetch. This reads none of them."""
        return []

    def stamps(self, ids: Ids) -> list[str]:
        """For caches: text that changes whenever a sample's values may have, and if possible at no other time."""
        whole = digest_of_value([self.fingerprint, self.options])
        return [f"{whole} {number}" for number in ids.tolist()]

    def families(self, ids: Ids) -> list[str]:
        """What `split` goes by. Samples that have one in common stay together."""
        return self.keys(ids)

    def require_whole(self) -> None:
        """For whatever depends on all samples. The pipeline is opened again once they are there."""
        if self.unfilled is not None:
            raise UnfilledError(self.unfilled)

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
    classes_of: Callable[[str], Sequence[str] | None] = lambda name: None
    """The classes of another pipeline, by its name."""
    threads: int = 1
    """How many threads or processes may fill a cache."""
    rescan: bool = False
    """Whether saved listings are made anew."""
    save_listings: bool = False
    """Whether smaller listings are saved too."""
    jpeg_index: bool = False
    object_cache_bytes: int = 0
    """How much of the cache folder may hold copies of what is read from object storage."""
    device: Device = CPU
    pipeline: str = ""
    """The name of the one that is being opened."""
    label_names: tuple[str, ...] = ()
    """The first of these fields that the source has is that pipeline's label."""
    held_out: Sequence[tuple["Source", "Source"]] = ()
    """The source of each training pipeline, with that of each pipeline that is held out from it."""
    max_bad_fraction: float = 0.05
    home_of: Callable[[object], Home | None] = lambda function: None
    """Where another process can find a user's function."""
    opened: list[tuple[object, Reader]] = field(default_factory=list)
    """The sources that are open already, which equal ones share."""
    functions: Functions = field(default_factory=Functions)
    fills: Fills = field(default_factory=Fills)
    held: Held = field(default_factory=Held)
    rebuilt: dict[str, list[str]] = field(default_factory=dict)
    """By pipeline, the indexes and listings that had to be made, and why."""

    def note_built(self, what: str, because: str) -> None:
        self.rebuilt.setdefault(self.pipeline, []).append(f"{what}: {because}")

    def shelf(self, key: Hashable, work: Callable[[], Work]) -> Shelf:
        """The cache of some work. `work` is only called the first time that `key` is met."""
        return self.fills.open(self.pipeline, key, lambda: Fill(work(), self.cache_dir, self.progress))

    def object_reader(self) -> ObjectReader:
        capacity = self.object_cache_bytes
        return ObjectReader(ObjectCache(self.cache_dir, capacity) if capacity else None, self.held)

    def resolve(self, path: Location) -> Place:
        place = place_of(path)
        return place if isinstance(place, ObjectPath) else self.folder / os.path.expanduser(place)

    def resolve_local(self, path: Location, source: str) -> Path:
        if isinstance(place := self.resolve(path), ObjectPath):
            raise PipelineError(
                f"{place}: {source} reads only local files. Copy them here, or mount the bucket as a folder"
            )
        return place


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
    depends_on_label: ClassVar[bool] = False
    """Whether its reader does, so that pipelines with other labels cannot share it."""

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

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        """What `dtypes:` says about a field, by its name or a pattern."""
        return None

    def parts(self) -> Sequence["Source"]:
        """This source and all that it is made of."""
        return [self]

    @property
    def is_weighted(self) -> bool:
        """Whether it has a say in how often samples come."""
        return False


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
