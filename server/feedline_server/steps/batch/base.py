"""What a batch step is: a definition that becomes a stage for whole batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from feedline_server.host.devices.device import CPU, Device
from feedline_server.steps.batch.draft import BatchDraft
from feedline_server.steps.named import NamedStep


class BatchStep(NamedStep, ABC):
    types: ClassVar[dict[str, type["BatchStep"]]] = {}
    runs_on_device: ClassVar[bool] = False

    @abstractmethod
    def add_to(self, draft: BatchDraft) -> None: ...


def device_model(steps: Iterable[BatchStep], device: Device) -> str:
    """What computes these steps. It is part of the output fingerprint, since devices round differently."""
    return (device if any(step.runs_on_device for step in steps) else CPU).model
