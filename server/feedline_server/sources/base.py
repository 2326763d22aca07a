"""A source is a definition that opens into a reader of numbered samples."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, cast

import numpy as np
from pydantic import PlainValidator

from feedline._protocol.arguments import unknown
from feedline_server.cache.entries import UnwritableError, obtain
from feedline_server.cache.fill import CacheFill
from feedline_server.cache.reading import CacheReader, OpenCaches
from feedline_server.cache.work import CachedWork
from feedline_server.core.definition import ClassNames, build, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.host.devices.device import CPU, Device
from feedline_server.host.progress import Progress
from feedline_server.sources.reader import Reader, RenamedReader
from feedline_server.storage import Location, ObjectPath, ObjectReader, Place, place_of, remembering
from feedline_server.storage.object_cache import ObjectCache
from feedline_server.storage.reader import PrefetchBuffer
from feedline_server.user_code.functions import UserFunctions
from feedline_server.user_code.home import FunctionLocation

_T = TypeVar("_T")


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
    home_of: Callable[[object], FunctionLocation | None] = lambda function: None
    """Where another process can find a user's function."""
    opened: list[tuple[object, Reader]] = field(default_factory=list)
    """The sources that are open already, which equal ones share."""
    functions: UserFunctions = field(default_factory=UserFunctions)
    fills: OpenCaches = field(default_factory=OpenCaches)
    held: PrefetchBuffer = field(default_factory=PrefetchBuffer)
    rebuilt: dict[str, list[str]] = field(default_factory=dict)
    """By pipeline, the indexes and listings that had to be made, and why."""

    def note_built(self, what: str, because: str) -> None:
        self.rebuilt.setdefault(self.pipeline, []).append(f"{what}: {because}")

    def remember(self, key: object, stamp: object, what: str, compute: Callable[[], _T]) -> _T:
        """Returns a small JSON value from the cache, and computes it if `stamp` has changed or nothing can be kept."""
        folder = self.cache_dir / "tables" / digest_of_value(key)
        try:
            return cast(_T, obtain(folder, digest_of_value(stamp), lambda _: compute(), self.progress, what).contents)
        except UnwritableError:
            return compute()

    def shelf(self, key: Hashable, work: Callable[[], CachedWork]) -> CacheReader:
        """The cache of some work. `work` is only called the first time that `key` is met."""
        return self.fills.open(self.pipeline, key, lambda: CacheFill(work(), self.cache_dir, self.progress))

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
    """A source says where a pipeline's samples come from.

    Attributes:
        classes: The names of the classes, in the order of their labels.
        classes_from: Another pipeline, whose classes this one shares. A pipeline that names itself keeps its own.
        prefix: Text that is put before the name of each field.
    """

    types: ClassVar[dict[str, type["Source"]]] = {}
    loads: ClassVar[bool] = False
    """Whether trainers may compose batches of the files under the source's root, with `client.load`."""
    fingerprinted_classes: ClassVar[str | None] = None
    """The field whose class names the reader digests in the "labels" part of its fingerprint, if there is one."""
    depends_on_label: ClassVar[bool] = False
    """Whether the reader depends on which field is the label. Pipelines with other labels cannot share it then."""

    _: KW_ONLY
    classes: ClassNames | None = None
    classes_from: str | None = None
    prefix: str = ""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            Source.types[name] = cls

    @abstractmethod
    def open(self, context: Context) -> Reader:
        """Returns the reader. Call it through `open_source`, which shares readers and adds the prefix."""

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        """Returns the dtype that `dtypes:` gives a field, by its name or by a pattern."""
        return None

    def parts(self) -> Sequence["Source"]:
        """Returns this source and all the sources that it is made of."""
        return [self]

    @property
    def is_weighted(self) -> bool:
        """Whether the source sets how often its samples come."""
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


def open_source(source: Source, context: Context) -> Reader:
    """Returns a source's reader. Equal sources share one reader, so that their data is scanned once."""
    key = source, context.label_names if any(part.depends_on_label for part in source.parts()) else None
    for other, reader in context.opened:
        if other == key:
            return reader
    with remembering():
        reader = source.open(context)
    if source.prefix:
        reader = RenamedReader(reader, {name: source.prefix + name for name in reader.schema})
    if reader.unfilled is None:
        context.opened.append((key, reader))
    return reader
