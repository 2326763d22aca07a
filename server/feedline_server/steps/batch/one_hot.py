from dataclasses import KW_ONLY
from functools import partial

from feedline._protocol.schema import leaves
from feedline_server.core.definition import Fraction, definition
from feedline_server.core.samples import Column, Slice
from feedline_server.steps.batch.base import BatchStep
from feedline_server.steps.batch.class_vectors import ClassVectors, NumClasses
from feedline_server.steps.batch.draft import BatchDraft
from feedline_server.steps.batch.stages import BatchStage


@definition
class OneHot(BatchStep, name="one_hot"):
    """Replace each class number by a `float32` for each class. Labels that have that form are only smoothed.

    Attributes:
        num_classes: By default as many as the labels have names.
        label_smoothing: The share of each label that is spread evenly over all classes.
    """

    num_classes: NumClasses | None = None
    _: KW_ONLY
    label_smoothing: Fraction = 0.0

    def add_to(self, draft: BatchDraft) -> None:
        if draft.labels is None and draft.labels_are_optional:
            return
        labels = ClassVectors(self.name, draft, self.num_classes)
        if labels.count == 1:
            raise draft.misfit(f"{self.name} needs at least two classes. Give their number as `num_classes`")
        passed = frozenset(spec.name for spec in leaves(draft.features))
        stage = BatchStage(self.name, partial(self._make, labels), {labels.name: labels.field}, passed)
        draft.add(stage, draft.features, labels.structure)

    def _make(self, labels: ClassVectors, batch: Slice) -> dict[str, Column]:
        vectors = labels.of(batch)
        if self.label_smoothing:
            vectors *= 1 - self.label_smoothing
            vectors += self.label_smoothing / labels.count
        return {labels.name: vectors}
