"""What a batch step is: a definition that becomes a stage for whole batches."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from feedline_server.batch_steps.draft import BatchDraft
from feedline_server.definition import describe
from feedline_server.sources.base import Context


class BatchStep(ABC):
    types: ClassVar[dict[str, type["BatchStep"]]] = {}
    name: ClassVar[str]
    """Its name in YAML, which no `Step` may have. It also keys the step's draws, so it never changes."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name = name
            BatchStep.types[name] = cls

    @abstractmethod
    def add_to(self, draft: BatchDraft) -> None: ...

    def recipe(self, context: Context) -> dict[str, Any]:
        """What decides its result, for the output fingerprint."""
        return {"steps": describe(self)}
