"""The Prometheus series that describe the whole server, and so come from its first process alone."""

import math
from collections.abc import Collection, Iterator
from itertools import product

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from feedline._protocol.summaries import active_waits
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.access import AccessControl
from feedline_server.api.reports import active_trainers, merged
from feedline_server.api.rpc.service import Service
from feedline_server.engine.metrics import gauge
from feedline_server.engine.pipeline_set import PipelineSet
from feedline_server.host.devices.device import Device
from feedline_server.server.reloading import ServerReloader

_SCRAPE_SECONDS = 2.0
_WARMING = {  # The attribute of `Warming` that each series shows, and its meaning.
    "inputs_done": ("done", "Inputs that are cached"),
    "inputs": ("total", "All inputs"),
    "samples": ("samples", "Samples so far"),
    "stored_bytes": ("stored_bytes", "Size on disk so far"),
    "projected_bytes": ("projected_bytes", "Expected size on disk (NaN while unknown)"),
    "remaining_seconds": ("seconds_left", "Expected time left (NaN while unknown)"),
}
_SAME = "It is about the whole server, and the same under each pipeline."


def server_series(service: Service, reloader: ServerReloader) -> Iterator[Metric]:
    """Everything that /metrics shows."""
    reports = reloader.secondaries.reports(_SCRAPE_SECONDS)
    yield from merged(reports)
    yield active_trainers(reports)

    pipelines = (service.published or pb.Status()).pipelines
    waits = {(pipeline.name,): max(active_waits(pipeline.trainers), default=0) for pipeline in pipelines}
    meaning = "The share of its time that the active trainer which waits most has lately waited."
    yield gauge("highest_trainer_wait_ratio", meaning, waits)

    catalog = reloader.own.current.catalog
    yield from device_series(catalog.device, catalog.kernel.name, catalog.definitions)
    yield from _reload_series(reloader, service.guard, catalog.definitions)
    if service.pipeline_set is not None:
        yield from _warming_series(service.pipeline_set)


def device_series(device: Device, kernel: str, names: Collection[str]) -> Iterator[Metric]:
    info = {(name, device.kind, device.model, kernel): 1 for name in names}
    yield gauge("device_info", "What the server computes on.", info, "device", "model", "kernel")
    if device.gpus:
        from feedline_server.host.devices.cuda import used_memory

        for kind, meaning, sizes in (
            ("used", "GPU memory in use, by all processes.", {gpu: used_memory(gpu) for gpu in device.gpus}),
            ("capacity", "All of a GPU's memory.", {gpu: gpu.memory for gpu in device.gpus}),
            ("limit", "GPU memory that this server may use.", dict.fromkeys(device.gpus, device.memory)),
        ):
            known = {(name, str(gpu.number)): size for gpu, size in sizes.items() if size is not None for name in names}
            yield gauge(f"gpu_memory_{kind}_bytes", meaning, known, "gpu")


def _reload_series(reloader: ServerReloader, guard: AccessControl, names: Collection[str]) -> Iterator[Metric]:
    meaning = f"Reloads that have succeeded or failed. {_SAME}"
    reloads = CounterMetricFamily("feedline_reloads", meaning, labels=["pipeline", "result"])
    for name, (result, count) in product(names, reloader.counts.items()):
        reloads.add_metric([name, result], count)
    yield reloads
    meaning = f"0 from a failed reload until one succeeds. {_SAME}"
    yield gauge("last_reload_successful", meaning, {(name,): reloader.last_succeeded for name in names})
    meaning = f"0 while a token or TLS file is missing or invalid. {_SAME}"
    yield gauge("access_files_valid", meaning, {(name,): guard.is_current for name in names})


def _warming_series(pipeline_set: PipelineSet) -> Iterator[Metric]:
    statuses = {name: pipeline_set.warmer.status(name) for name in pipeline_set.catalog.definitions}
    for series, (attribute, meaning) in _WARMING.items():
        numbers = {name: getattr(status, attribute) if status else 0 for name, status in statuses.items()}
        values = {(name,): math.nan if number is None else number for name, number in numbers.items()}
        yield gauge(f"warm_{series}", f"{meaning}, in the cache that is being filled, or else the last one.", values)
