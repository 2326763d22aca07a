"""From what a command or a program names to a catalog of pipelines."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path

from feedline import InvalidRequestError
from feedline._protocol.arguments import unknown, whole_number
from feedline_server.cache.fills import Fills
from feedline_server.core.errors import PipelineError
from feedline_server.host.devices.choosing import choose_gpus
from feedline_server.host.devices.device import CPU, Device
from feedline_server.host.devices.tensorflow import confine
from feedline_server.host.limits import HELD_BYTES, SHARED_CACHE_MIB
from feedline_server.host.machine import usable_cores
from feedline_server.host.progress import Progress, silent
from feedline_server.kernels import KernelName, load_kernel
from feedline_server.pipelines.catalog import Catalog
from feedline_server.pipelines.loading import Pipelines, load
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources import Context
from feedline_server.steps import Cache, Filter
from feedline_server.steps.base import Step
from feedline_server.steps.views import View, Views
from feedline_server.storage.held import Held
from feedline_server.user_code.home import IN_WORKER

OBJECT_CACHE_MIB = 10_240


@dataclass(frozen=True)
class Settings:
    """As `serve` takes them."""

    labels: str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    threads: int | None = None
    kernel: KernelName | None = None
    rescan: bool = False
    jpeg_index: bool = True
    shared_cache: int = SHARED_CACHE_MIB
    device: Literal["cpu", "gpu"] = "cpu"
    gpus: Sequence[int] | Literal["all"] | None = None
    gpu_memory: int | None = None
    object_cache: int = OBJECT_CACHE_MIB
    processes: int = 1
    """How many share the GPUs."""
    held_bytes: int = HELD_BYTES
    """How much block shuffles may fetch ahead."""

    @property
    def cache_folder(self) -> Path:
        return user_cache_path("feedline") if self.cache_dir is None else Path(os.path.expanduser(self.cache_dir))

    @property
    def object_cache_bytes(self) -> int:
        return whole_number("object_cache", self.object_cache, 0) << 20

    @property
    def cores(self) -> int:
        return usable_cores() if self.threads is None else whole_number("threads", self.threads, 1, bits=12)

    def open_device(self) -> Device:
        if self.device not in ("cpu", "gpu"):
            raise InvalidRequestError(unknown("device", self.device, ("cpu", "gpu")))
        if self.device == "cpu":
            if self.gpus is not None or self.gpu_memory is not None:
                raise InvalidRequestError("--gpus and --gpu-memory need --device gpu")
            return CPU
        confine(device := choose_gpus(self.gpus, self.gpu_memory, self.processes))
        return device


@contextmanager
def catalog_of(
    pipelines: Pipelines,
    settings: Settings,
    progress: Progress = silent,
    *,
    warming: bool = False,
    beside: Catalog | None = None,
) -> Iterator[Catalog]:
    """Its definitions are checked, and none is opened yet. It shares the device and kernel of one that it is `beside`,
    since a GPU is divided only once."""
    if IN_WORKER in os.environ:
        raise PipelineError('a worker has to import this file, so put `fs.serve` under `if __name__ == "__main__":`')
    # Before a pipeline file can start TensorFlow.
    threads, device = settings.cores, settings.open_device() if beside is None else beside.device
    loaded = load(pipelines, settings.labels)
    context = Context(
        loaded.folder,
        settings.cache_folder,
        progress,
        threads=threads,
        rescan=settings.rescan,
        save_listings=warming,
        jpeg_index=settings.jpeg_index,
        object_cache_bytes=settings.object_cache_bytes,
        device=device,
        home_of=loaded.home_of,
        fills=Fills([part for each in loaded.definitions.values() for part in _kept(each)]),
        held=Held(settings.held_bytes),
    )
    kernel = load_kernel(settings.kernel, device, threads) if beside is None else beside.kernel
    del beside  # Or it would live as long as this one.
    with closing(Catalog(loaded.definitions, context, kernel)) as catalog:
        yield catalog


def _kept(pipeline: Pipeline) -> list[object]:
    """Its sources and steps, up to the last step that keeps what they give."""
    ends = [number + 1 for number, step in enumerate(pipeline.steps) if isinstance(step, Cache | Filter)]
    return [*pipeline.source.parts(), *_unfolded(pipeline.steps[: ends[-1]])] if ends else []


def _unfolded(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Views):
            for view in step.views:
                yield from view.steps if isinstance(view, View) else view
