from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from itertools import repeat

import numpy as np

from feedline_server.core.definition import Count, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Slice
from feedline_server.sources.classes import sort_classes
from feedline_server.sources.scanning import column_as_text
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.fitting import FittedStep

MAX_VALUES = 1_000_000


@definition
class Categorical(FittedStep, name="categorical"):
    """Replace each value with its place in the field's sorted vocabulary, as `int64`.

    An unknown value gets the vocabulary's length. Vocabularies are fitted at start-up, and listed in
    `PipelineInfo.vocabularies`.

    Attributes:
        fields: Names or patterns. By default they are all text fields except the labels.
        fit_from: The pipeline whose vocabularies to use. By default a held-out pipeline uses its training
            pipeline's, and any other fits its own.
        min_count: Values that occur less often are left out of the vocabulary.
    """

    _: KW_ONLY
    min_count: Count = 1

    def add_to(self, builder: PipelineBuilder) -> None:
        texts = [name for name in builder.fields_of_kind("data") if builder.schema[name].is_text]
        names = self.choose_fields(builder, texts)
        if pictures := [name for name in names if builder.schema[name].kind != "data"]:
            raise PipelineError(f'{self.name}: "{pictures[0]}" is a picture')
        builder.stages.append(NumberingStage(self.fit(builder, names)))
        for name in names:
            builder.schema[name] = Field(np.dtype(np.int64), builder.schema[name].shape)

    def agree(self, own: Mapping[str, list[str]], taken: Mapping[str, list[str]]) -> bool:
        """Whether two sets of vocabularies give these samples the same numbers.

        Extra values at the end change only the number for unknown values, which no sample has unless `min_count` leaves
        some out.
        """
        return all(taken[name][: len(own[name]) if self.min_count <= 1 else None] == own[name] for name in own)

    def learn(self, names: list[str], blocks: Iterator[Slice]) -> dict[str, list[str]]:
        counts: dict[str, Counter[str]] = {name: Counter() for name in names}
        for samples in blocks:
            for name, count in counts.items():
                count.update(column_as_text(samples.fields[name][samples.present(name)]))
                if len(count) > MAX_VALUES:
                    raise PipelineError(
                        f'{self.name}: "{name}" has more than {MAX_VALUES:,} different values; leave it out of `fields`'
                    )
        return {
            name: sort_classes([v for v, n in count.items() if n >= self.min_count]) for name, count in counts.items()
        }


class NumberingStage:
    """Replaces values with their places in a list. An unlisted value gets the list's length, or is bad if `strict`."""

    def __init__(self, lists: Mapping[str, Sequence[str]], *, strict: bool = False) -> None:
        self._numbers = {name: {value: n for n, value in enumerate(values)} for name, values in lists.items()}
        self._strict = strict

    def __call__(self, samples: Slice) -> None:
        for name in self._numbers.keys() & samples.fields.keys():
            known, column = self._numbers[name], samples.fields[name]
            values = column_as_text(column)
            unlisted = repeat(-1 if self._strict else len(known))
            numbers = np.fromiter(map(known.get, values, unlisted), np.int64, len(values))
            samples.fields[name] = numbers = numbers.reshape(column.shape)
            if name in samples.lengths:
                numbers[~samples.present(name)] = 0
            for row in np.flatnonzero(numbers < 0).tolist():
                samples.mark_bad(row, "corrupt", f"its label {values[row]!r} is not a class")
