from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated

import numpy as np
import pydantic
from numpy.typing import NDArray

from feedline import BadDataError
from feedline._protocol.schema import leaves, nest
from feedline_server.core.definition import Count, Fraction, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column, Field, Slice
from feedline_server.sources.classes import MAX_CLASSES
from feedline_server.steps.batch.base import BatchBuilder, BatchStage, BatchStep

NumClasses = Annotated[Count, pydantic.Field(ge=1, le=MAX_CLASSES)]


class ClassVectors:
    """Gives a batch's labels as one value for each class. Class numbers become one-hot, and vectors stay the same."""

    def __init__(self, step: str, builder: BatchBuilder, num_classes: int | None) -> None:
        if len(specs := leaves(builder.labels)) != 1:
            raise builder.misfit(
                f"{step} needs one field as the labels, and there are {'several' if specs else 'none'}"
            )
        self._step, self._source = step, specs[0].name
        given = builder.schema[self._source]
        if given.is_text or given.kind != "data" or len(given.shape) > 1 or None in given.shape:
            raise builder.misfit(
                f'{step}: the label "{self._source}" is {specs[0]}, not a class number or a value for each class'
            )
        named, whole = len(given.classes or ()), given.dtype.kind != "f"
        # Keras's data sets have their class numbers in a column.
        self._are_numbers = not given.shape or (given.shape == (1,) and (whole or (num_classes or named) > 1))
        length = 0 if self._are_numbers else given.shape[0]
        if length and whole and named:
            raise PipelineError(f'{step}: the label "{self._source}" has several class numbers for each sample')
        if not (count := length or num_classes or named):
            raise builder.misfit(f'{step}: the label "{self._source}" has no list of classes, so give `num_classes`')
        if num_classes not in (None, count) or count < named:
            raise PipelineError(f"{step}: num_classes is {num_classes}, and the labels have {length or named} classes")
        self.count = count
        self.field = Field(np.dtype(np.float32), (count,), classes=given.classes)
        self.name = self._source
        while self.name in (spec.name for spec in leaves(builder.features)):
            self.name += "'"
        self.structure = nest(builder.labels, iter([self.field.spec(self.name)]))

    def of(self, batch: Slice) -> NDArray[np.float32]:
        """Give the batch's vectors in a new array, which the caller may change."""
        labels = batch.fields[self._source]
        if not self._are_numbers:
            if labels.dtype.kind in "iu":  # A list of class numbers must not pass for a value for each class.
                self._refuse(batch, (labels < 0) | (labels > 1), "a 0 or a 1 for each class")
            elif self.count == 1:  # A column of class numbers must not be blended as if it held shares.
                self._refuse(batch, (labels < 0) | (labels > 1), "from 0 to 1. For class numbers, give `num_classes`")
            return labels.astype(np.float32)
        numbers = labels.astype(np.float64).ravel()
        self._refuse(batch, numbers != np.rint(numbers.clip(0, self.count - 1)), f"a class from 0 to {self.count - 1}")
        vectors = np.zeros((len(labels), self.count), np.float32)
        vectors[np.arange(len(labels)), numbers.astype(np.int64)] = 1
        return vectors

    def _refuse(self, batch: Slice, wrong: Column, expected: str) -> None:
        if wrong.any():
            row = int(wrong.nonzero()[0][0])
            (key,), label = batch.locate(batch.ids[[row]]), batch.fields[self._source][row]
            shown = np.array2string(np.asarray(label), threshold=8)
            raise BadDataError(f"{self._step}: the label of {key!r} is {shown}, not {expected}")


@definition
class OneHot(BatchStep, name="one_hot"):
    """Replace each class number with a `float32` for each class.

    Labels that already have that form are only smoothed, so the step may come before or after `mixup`.

    Attributes:
        num_classes: The number of classes. It is needed if the labels have no class names.
        label_smoothing: The share of each label that is spread evenly over all classes, as in PyTorch and Keras.
    """

    num_classes: NumClasses | None = None
    _: KW_ONLY
    label_smoothing: Fraction = 0.0

    def add_to(self, builder: BatchBuilder) -> None:
        if builder.labels is None and builder.labels_are_optional:
            return
        labels = ClassVectors(self.name, builder, self.num_classes)
        if labels.count == 1:
            raise builder.misfit(f"{self.name} needs at least two classes. Give their number as `num_classes`")
        passed = frozenset(spec.name for spec in leaves(builder.features))
        stage = BatchStage(self.name, partial(self._make, labels), {labels.name: labels.field}, passed)
        builder.add(stage, builder.features, labels.structure)

    def _make(self, labels: ClassVectors, batch: Slice) -> dict[str, Column]:
        vectors = labels.of(batch)
        if self.label_smoothing:
            vectors *= 1 - self.label_smoothing
            vectors += self.label_smoothing / labels.count
        return {labels.name: vectors}
