"""What a batch step is: a definition that becomes a stage for whole batches."""

from abc import ABC, abstractmethod
from typing import ClassVar

from feedline_server.batch_steps.draft import BatchDraft
from feedline_server.steps.named import NamedStep


class BatchStep(NamedStep, ABC):
    types: ClassVar[dict[str, type["BatchStep"]]] = {}

    @abstractmethod
    def add_to(self, draft: BatchDraft) -> None: ...
