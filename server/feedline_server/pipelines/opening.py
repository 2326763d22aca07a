"""Turns the path or the definitions that a user gives, with the user's settings, into a catalog of pipelines."""

# ruff: noqa: RUF009 (`setting` makes a field)

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path

from feedline import InvalidRequestError
from feedline._protocol.arguments import unknown
from feedline_server.cache.reading import OpenCaches
from feedline_server.core.errors import PipelineError
from feedline_server.host.devices.choosing import choose_gpus
from feedline_server.host.devices.device import CPU, Device
from feedline_server.host.limits import HELD_BYTES, SHARED_CACHE_MIB, Limits, LimitSettings
from feedline_server.host.machine import usable_cores
from feedline_server.host.progress import ProgressView, silent
from feedline_server.host.settings import SettingGroup, setting
from feedline_server.host.spare_memory import SpareMemory
from feedline_server.host.tensorflow import confine
from feedline_server.kernels.budget import MemoryBudget
from feedline_server.kernels.loading import KernelName, load_kernel
from feedline_server.pipelines.catalog import Catalog
from feedline_server.pipelines.loading import Pipelines, load
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources.context import Context, OpeningSettings, SharedState
from feedline_server.steps.cache import Cache
from feedline_server.steps.filter import Filter
from feedline_server.steps.tokenize import Tokenize
from feedline_server.steps.views import Views
from feedline_server.storage.reader import PrefetchBuffer
from feedline_server.user_code.home import IN_WORKER
from feedline_server.user_code.in_threads import within_deadline
from feedline_server.user_code.isolation import Isolation
from feedline_server.user_code.workers import WorkerLimits, end_idle_worker, workers_bytes


@dataclass(frozen=True)
class CacheSettings(SettingGroup):
    """What is kept, on disk and in memory, so that it need not be listed, fetched or computed again."""

    cache_dir: str | os.PathLike[str] | None = setting(
        None,
        "The folder for caches and indexes. Servers may share one.  "
        "[default: feedline in $XDG_CACHE_HOME, or else in ~/.cache, or on macOS in ~/Library/Caches]",
        "FOLDER",
    )
    rescan: bool = setting(False, "List large folders again instead of using their saved listings.")
    jpeg_index: bool = setting(True, "Neither use nor make seek indexes, which speed up the cropping of JPEGs.")
    shared_cache: int = setting(
        SHARED_CACHE_MIB,
        "Memory in which a server keeps finished rows for other trainers that want the same ones. 0 shares nothing.",
        "MIB",
        least=0,
    )
    object_cache: int = setting(
        10_240, "Disk space for copies of what is read from object storage. 0 keeps none.", "MIB", least=0
    )

    @property
    def folder(self) -> Path:
        return user_cache_path("feedline") if self.cache_dir is None else Path(os.path.expanduser(self.cache_dir))


@dataclass(frozen=True)
class ComputeSettings(SettingGroup):
    """What decodes and transforms the samples."""

    threads: int | None = setting(
        None,
        "How many threads decode, and how many worker processes run a function of yours at once.  "
        "[default: the cores that CPU affinity and the container's quota allow]",
        least=1,
        bits=12,
    )
    code_timeout: int | None = setting(
        None,
        "How long your own code may work on one sample before it counts as hung. Waiting for a CPU does not count.  "
        "[default: 50 for a trainer; otherwise 300, or 3600 while it computes; more for code that has been slow]",
        "SECONDS",
        least=1,
    )
    kernel: KernelName | None = setting(
        None, "The code that decodes and resizes images.  [default: native if it was built; cuda with --device gpu]"
    )
    device: Literal["cpu", "gpu"] = setting("cpu", "Where JPEGs are decoded and resized, and where `BatchMap` runs.")
    gpus: Sequence[int] | Literal["all"] | None = setting(
        None, "Which GPUs --device gpu uses together, by CUDA's numbers.  [default: 0]", "0,1|all"
    )
    gpu_memory: int | None = setting(
        None,
        "The most memory to use on each GPU, so that a trainer can have the rest.  [default: all of it]",
        "MIB",
        least=1,
    )

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()

    def open_device(self, processes: int) -> Device:
        """Set up the device. `processes` is the number of processes that share the GPUs."""
        if self.device not in ("cpu", "gpu"):
            raise InvalidRequestError(unknown("device", self.device, ("cpu", "gpu")))
        if self.device == "cpu":
            if self.gpus is not None or self.gpu_memory is not None:
                raise InvalidRequestError("--gpus and --gpu-memory need --device gpu")
            return CPU
        confine(device := choose_gpus(self.gpus, self.gpu_memory, processes))
        return device


@dataclass(frozen=True)
class PipelineSettings(SettingGroup):
    """The settings of every command that opens pipelines."""

    labels: str | None = setting(
        None,
        "The field that holds the labels, when PATH is the data and not a pipeline file.  [default: label]",
        "FIELD",
    )
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    cache: CacheSettings = field(default_factory=CacheSettings)


@contextmanager
def open_catalog(
    pipelines: Pipelines,
    settings: PipelineSettings,
    progress: ProgressView = silent,
    *,
    warming: bool = False,
    processes: int = 1,
    limits: Limits | None = None,
    beside: Catalog | None = None,
) -> Iterator[Catalog]:
    """Read and check the definitions, and yield a catalog in which no pipeline is open yet.

    Args:
        warming: Whether the listings of small folders are saved too.
        processes, limits: The server's number of processes, and the budgets of this one.
        beside: A catalog whose device and kernel the new one shares, since a GPU's memory is divided only once.
    """
    if IN_WORKER in os.environ:
        raise PipelineError('a worker has to import this file, so put `fs.serve` under `if __name__ == "__main__":`')
    compute, cache, threads = settings.compute, settings.cache, settings.compute.thread_count
    # The device is set up first, since a pipeline file may start TensorFlow.
    device = compute.open_device(processes) if beside is None else beside.device
    read, timeout = partial(load, pipelines, settings.labels), compute.code_timeout
    is_code = isinstance(pipelines, str | os.PathLike) and Path(pipelines).suffix.lower() == ".py"
    loaded = within_deadline(f"{pipelines}: the file", read, timeout) if is_code else read()
    total = LimitSettings().total_mib << 20 if limits is None else limits.memory * processes
    if beside is not None:
        budget = beside.kernel.budget
    elif limits is None:
        budget = MemoryBudget()
    else:
        budget = MemoryBudget(limits.decode_memory, spare=SpareMemory(limits.memory, workers_bytes, end_idle_worker))
    if limits is None:
        for_workers = WorkerLimits(threads, budget=total // 2, ceiling=total)
    else:
        server = limits.first_process if is_code else None
        for_workers = WorkerLimits(threads, limits.worker_memory, total, server, budget.spare)
    opening = OpeningSettings(
        cache.folder,
        threads=threads,
        rescan=cache.rescan,
        save_listings=warming,
        jpeg_index=cache.jpeg_index,
        object_cache_bytes=cache.object_cache << 20,
        device=device,
        memory=total,
        processes=processes,
    )
    shared = SharedState(
        loaded.folder,
        isolation=Isolation(for_workers, timeout, loaded.home, loaded.definitions),
        caches=OpenCaches([part for each in loaded.definitions.values() for part in _cached_parts(each)]),
        prefetch=PrefetchBuffer(HELD_BYTES if limits is None else limits.held_memory),
    )
    kernel = load_kernel(compute.kernel, device, threads, budget) if beside is None else beside.kernel
    del beside  # This frame would otherwise keep the old catalog alive.
    with closing(Catalog(loaded.definitions, Context(opening, shared, progress), kernel)) as catalog:
        yield catalog


def _cached_parts(pipeline: Pipeline) -> list[object]:
    """List a pipeline's sources and steps, up to the last step that caches what they give."""
    ends = [number + 1 for number, step in enumerate(pipeline.steps) if isinstance(step, Cache | Filter | Tokenize)]
    if not ends:
        return []
    steps = pipeline.steps[: ends[-1]]
    views = [view for step in steps if isinstance(step, Views) for view in step.entries]
    return [*pipeline.source.parts(), *steps, *(step for view in views for step in view.steps)]
