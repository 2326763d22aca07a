"""Reports the device in the metrics. All processes of a server share the device, so only the first one reports it."""

from collections.abc import Collection, Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from feedline_server.host.devices.device import Device


class DeviceSeries(Collector):
    def __init__(self, device: Device, kernel: str, pipelines: Collection[str]) -> None:
        self._device, self._kernel, self._pipelines = device, kernel, pipelines

    def collect(self) -> Iterator[Metric]:
        device = self._device
        info = GaugeMetricFamily(
            "feedline_device_info", "What the server computes on.", labels=["pipeline", "device", "model", "kernel"]
        )
        for pipeline in self._pipelines:
            info.add_metric([pipeline, device.kind, device.model, self._kernel], 1)
        yield info
        if device.gpus:
            from feedline_server.host.devices.cuda import used_memory

            yield self._by_gpu("used", "GPU memory in use, by all processes.", [*map(used_memory, device.gpus)])
            yield self._by_gpu("capacity", "All of a GPU's memory.", [gpu.memory for gpu in device.gpus])
            yield self._by_gpu("limit", "GPU memory that this server may use.", [device.memory] * len(device.gpus))

    def _by_gpu(self, name: str, meaning: str, values: list[int | None]) -> Metric:
        family = GaugeMetricFamily(f"feedline_gpu_memory_{name}_bytes", meaning, labels=["pipeline", "gpu"])
        for gpu, value in zip(self._device.gpus, values, strict=True):
            for pipeline in self._pipelines if value is not None else ():
                family.add_metric([pipeline, str(gpu.number)], value or 0)
        return family
