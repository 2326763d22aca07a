"""What sources and steps may use while a pipeline opens."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from feedline_server.cache.entries import UnwritableError, obtain
from feedline_server.cache.fill import CacheFill
from feedline_server.cache.reading import CacheReader, OpenCaches
from feedline_server.cache.work import CachedWork
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.host.allocator import give_back_freed_memory
from feedline_server.host.children import private_bytes
from feedline_server.host.devices.device import CPU, Device
from feedline_server.host.progress import ProgressView
from feedline_server.sources.reader import Reader
from feedline_server.storage import Location, ObjectPath, ObjectReader, Place, place_of
from feedline_server.storage.object_cache import ObjectCache
from feedline_server.storage.reader import PrefetchBuffer
from feedline_server.user_code.functions import UserFunctions
from feedline_server.user_code.isolation import Isolation
from feedline_server.user_code.workers import workers_bytes

_T = TypeVar("_T")


@dataclass(frozen=True)
class OpeningSettings:
    """The server's settings that matter while pipelines open."""

    cache_dir: Path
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
    memory: int | None = None
    """The bytes of --memory, for files, pages and batches that have to be parsed whole."""
    processes: int = 1
    release: str = ""
    """The earlier release whose ids and fingerprints videos and sounds are to have, for the sake of its states."""

    def free_memory(self) -> int | None:
        """Returns what is left of --memory now, if the server's other processes hold as much as this one."""
        if self.memory is None:
            return None
        give_back_freed_memory()
        return self.memory - self.processes * (private_bytes(os.getpid()) + workers_bytes())


@dataclass(frozen=True)
class SharedState:
    """What all the pipelines of one file share."""

    folder: Path
    """The folder that relative paths start from."""
    held_out: Sequence[tuple[Any, Any]] = ()
    """The source of each training pipeline, with that of each pipeline that is held out from it."""
    isolation: Isolation = field(default_factory=Isolation)
    """Runs users' functions in worker processes."""
    functions: UserFunctions = field(default_factory=UserFunctions)
    readers: list[tuple[object, Reader]] = field(default_factory=list)
    """The sources that are open already, each with the reader that equal sources share."""
    caches: OpenCaches = field(default_factory=OpenCaches)
    prefetch: PrefetchBuffer = field(default_factory=PrefetchBuffer)
    loaded: dict[Hashable, Any] = field(default_factory=dict)
    """What steps have loaded from files, such as tokenizers, by the step. A pipeline is opened more than once."""
    rebuilt: dict[str, list[str]] = field(default_factory=dict)
    """The indexes and listings that had to be made, and why, by the pipeline's name."""


@dataclass(frozen=True)
class CurrentPipeline:
    """The pipeline that is being opened."""

    name: str = ""
    label_names: tuple[str, ...] = ()
    """The first of these fields that the source has is the label."""
    max_bad_fraction: float = 0.05
    fails_on_bad: bool = False
    shuffle: bool = True
    """Whether its streams are shuffled unless they say otherwise."""


@dataclass(frozen=True)
class Context:
    """What a source or a step may use while it opens."""

    settings: OpeningSettings
    shared: SharedState
    progress: ProgressView
    pipeline: CurrentPipeline = CurrentPipeline()
    classes_of: Callable[[str], Sequence[str] | None] = lambda name: None
    """Returns the classes of another pipeline, by its name."""

    def note_built(self, what: str, because: str) -> None:
        self.shared.rebuilt.setdefault(self.pipeline.name, []).append(f"{what}: {because}")

    def remember(self, key: object, stamp: object, what: str, compute: Callable[[], _T]) -> _T:
        """Returns a small JSON value from the cache, and computes it if `stamp` has changed or nothing can be kept."""
        folder = self.settings.cache_dir / "tables" / digest_of_value(key)
        try:
            return cast(_T, obtain(folder, digest_of_value(stamp), lambda _: compute(), self.progress, what).contents)
        except UnwritableError:
            return compute()

    def open_cache(self, key: Hashable, work: Callable[[], CachedWork]) -> CacheReader:
        """Returns the cache of some work. `work` is only called the first time that `key` is met."""
        folder = self.settings.cache_dir
        return self.shared.caches.open(self.pipeline.name, key, lambda: CacheFill(work(), folder, self.progress))

    def object_reader(self) -> ObjectReader:
        capacity = self.settings.object_cache_bytes
        return ObjectReader(ObjectCache(self.settings.cache_dir, capacity) if capacity else None, self.shared.prefetch)

    def resolve(self, path: Location) -> Place:
        place = place_of(path)
        return place if isinstance(place, ObjectPath) else self.shared.folder / os.path.expanduser(place)
