from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Slice
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.fitting import FittedStep
from feedline_server.steps.missing_values import refuse_missing

_Numbers = NDArray[np.float64]


@definition
class Standardize(FittedStep, name="standardize"):
    """Shift and scale each element of a field to mean 0 and standard deviation 1, as `float32`.

    A constant becomes 0. The statistics are fitted at start-up, and listed in `PipelineInfo.statistics`.

    Attributes:
        fields: Names or patterns. By default they are all numbers except the labels and the results of
            `categorical`.
        fit_from: The pipeline whose statistics to use. By default a held-out pipeline uses its training pipeline's,
            and any other fits its own.
        fill_missing: Give missing values the mean, which is 0. Otherwise the source needs `defaults` for them.
    """

    _: KW_ONLY
    fill_missing: bool = False

    def add_to(self, builder: PipelineBuilder) -> None:
        numbers = [name for name, field in builder.schema.items() if field.kind == "data" and not field.is_text]
        categorical = builder.fitted.get("categorical", ())
        names = self.choose_fields(builder, [name for name in numbers if name not in categorical])
        if others := set(names).difference(numbers):
            raise PipelineError(f'{self.name}: "{min(others)}" is not a field of numbers')
        if not self.fill_missing:
            refuse_missing(builder, names, self.name, "`fill_missing: true` gives them the mean")
        else:
            refuse_missing(builder, [name for name in names if builder.schema[name].dtype.kind != "f"], self.name)
        builder.before_standardize |= dict.fromkeys(names, builder.fork())
        moments = {}
        for name, fitted in self.fit(builder, names).items():
            shape = builder.schema[name].shape
            element_shape = [size for size in shape if size is not None]
            if len(fitted["mean"]) != np.prod(element_shape):
                other = self.fit_from or builder.others.training
                raise PipelineError(f'{self.name}: "{name}" has another shape than in the pipeline "{other}"')
            moments[name] = np.reshape(fitted["mean"], element_shape), np.reshape(fitted["std"], element_shape)
            builder.schema[name] = Field(np.dtype(np.float32), shape)
        builder.stages.append(partial(self._apply, moments))

    def _apply(self, moments: Mapping[str, tuple[_Numbers, _Numbers]], samples: Slice) -> None:
        for name in moments.keys() & samples.fields.keys():
            mean, std = moments[name]
            values = ((samples.fields[name].astype(np.float64) - mean) / std).astype(np.float32)
            if self.fill_missing:
                values[np.isnan(values)] = 0
            if name in samples.lengths:
                values[~samples.present(name)] = 0
            samples.fields[name] = values

    def learn(self, names: list[str], blocks: Iterator[Slice]) -> dict[str, dict[str, list[float]]]:
        moments = {name: _Moments() for name in names}
        for samples in blocks:
            for name in names:
                moments[name].add(samples.fields[name][samples.present(name)].astype(np.float64))
        return {name: moments[name].result() for name in names}


class _Moments:
    """Merges each block's mean and squared deviations, which stays accurate where a sum of squares would not."""

    count: Any = 0
    mean: Any = 0.0
    squares: Any = 0.0
    least: Any = np.inf
    greatest: Any = -np.inf

    def add(self, values: _Numbers) -> None:
        finite = np.isfinite(values)
        added = finite.sum(axis=0)
        mean = values.sum(axis=0, where=finite) / np.maximum(added, 1)
        shift, share = mean - self.mean, added / np.maximum(self.count + added, 1)
        self.squares = self.squares + np.square(values - mean).sum(axis=0, where=finite) + shift**2 * self.count * share
        self.count, self.mean = self.count + added, self.mean + shift * share
        self.least = np.minimum(self.least, values.min(axis=0, where=finite, initial=np.inf))
        self.greatest = np.maximum(self.greatest, values.max(axis=0, where=finite, initial=-np.inf))

    def result(self) -> dict[str, list[float]]:
        # Rounding leaves a constant a trace of deviation, and dividing by that would turn it into noise.
        mean = np.where(self.least == self.greatest, self.least, self.mean)
        std = np.where(self.least < self.greatest, np.sqrt(self.squares / np.maximum(self.count, 1)), 1.0)
        return {"mean": mean.ravel().tolist(), "std": std.ravel().tolist()}
