from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.definition import definition
from feedline_server.errors import PipelineError
from feedline_server.samples import Field, Slice
from feedline_server.selection import Names
from feedline_server.steps.base import Step
from feedline_server.steps.draft import Draft

_Numbers = NDArray[np.float64]


@definition
class Standardize(Step, name="standardize"):
    """Give each element of a field the mean 0 and the standard deviation 1, as `float32`. A constant one becomes 0.

    Attributes:
        fields: By default all fields of numbers but the labels and those that `categorical` made.
        fit_from: The pipeline whose means and deviations to use. By default they are measured on this one's samples.
        fill_missing: Give missing values the mean, which is 0. Otherwise they stay NaN.
    """

    fields: Names | None = None
    _: KW_ONLY
    fit_from: str | None = None
    fill_missing: bool = False

    def add_to(self, draft: Draft) -> None:
        numbers = [name for name, field in draft.schema.items() if field.kind == "data" and not field.is_text]
        if self.fields is None:
            names = [name for name in numbers if name not in {*draft.labels, *draft.fitted.get("categorical", ())}]
        else:
            names = draft.match(self.fields, self.name)
        if others := set(names).difference(numbers):
            raise PipelineError(f'{self.name}: "{min(others)}" is not a field of numbers')
        moments = {}
        for name, fitted in draft.fit(self.name, names, self.fit_from, partial(_measure, names)).items():
            shape = draft.schema[name].shape
            element_shape = [size for size in shape if size is not None]
            if len(fitted["mean"]) != np.prod(element_shape):
                raise PipelineError(f'{self.name}: "{name}" has another shape than in the pipeline "{self.fit_from}"')
            moments[name] = np.reshape(fitted["mean"], element_shape), np.reshape(fitted["std"], element_shape)
            draft.schema[name] = Field(np.dtype(np.float32), shape)
        draft.stages.append(partial(self._apply, moments))

    def _apply(self, moments: Mapping[str, tuple[_Numbers, _Numbers]], samples: Slice) -> None:
        for name in moments.keys() & samples.fields.keys():
            mean, std = moments[name]
            values = ((samples.fields[name].astype(np.float64) - mean) / std).astype(np.float32)
            if self.fill_missing:
                values[np.isnan(values)] = 0
            if name in samples.lengths:
                values[~samples.present(name)] = 0
            samples.fields[name] = values


def _measure(names: list[str], blocks: Iterator[Slice]) -> dict[str, dict[str, list[float]]]:
    """Merges each block's count, mean and squared deviations, which stays exact where a sum of squares would not."""
    totals: dict[str, tuple[Any, Any, Any]] = dict.fromkeys(names, (0, 0.0, 0.0))
    for samples in blocks:
        for name, (count, mean, squares) in totals.items():
            values = samples.fields[name][samples.present(name)].astype(np.float64)
            finite = np.isfinite(values)
            added = finite.sum(axis=0)
            block_mean = np.where(finite, values, 0).sum(axis=0) / np.maximum(added, 1)
            block_squares = np.square(np.where(finite, values, block_mean) - block_mean).sum(axis=0)
            shift, share = block_mean - mean, added / np.maximum(count + added, 1)
            totals[name] = count + added, mean + shift * share, squares + block_squares + shift**2 * count * share
    measured = {}
    for name, (count, mean, squares) in totals.items():
        std = np.sqrt(squares / np.maximum(count, 1))
        constant = std <= np.abs(mean) * 1e-14  # Rounding leaves a trace of deviation.
        measured[name] = {"mean": np.ravel(mean).tolist(), "std": np.where(constant, 1.0, std).ravel().tolist()}
    return measured
