from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from functools import partial

import numpy as np

from feedline_server.core.definition import Count, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Slice
from feedline_server.core.selection import Names
from feedline_server.sources.classes import sort_classes
from feedline_server.sources.scanning import column_as_text
from feedline_server.steps.base import Step
from feedline_server.steps.draft import Draft
from feedline_server.steps.fitting import default_fields, fit
from feedline_server.steps.lookup import Lookup

MAX_VALUES = 1_000_000


@definition
class Categorical(Step, name="categorical"):
    """Replace each value by its number in the field's sorted vocabulary. Any other gets the number after the last.

    Attributes:
        fields: By default all text fields but the labels.
        fit_from: The pipeline whose vocabularies to use. By default the training one, or else this one.
        min_count: Leave rarer values out of the vocabulary.
    """

    fields: Names | None = None
    _: KW_ONLY
    fit_from: str | None = None
    min_count: Count = 1

    def add_to(self, draft: Draft) -> None:
        if self.fields is None:
            names = [name for name, field in draft.schema.items() if field.is_text and field.kind == "data"]
            names = default_fields(draft, self.name, self.fit_from, names)
        else:
            names = draft.match(self.fields, self.name)
        if pictures := [name for name in names if draft.schema[name].kind != "data"]:
            raise PipelineError(f'{self.name}: "{pictures[0]}" is a picture')
        vocabularies = fit(draft, self.name, names, self.fit_from, partial(self._collect, names), self._agree)
        draft.stages.append(Lookup(vocabularies))
        for name in names:
            draft.schema[name] = Field(np.dtype(np.int64), draft.schema[name].shape)

    def _agree(self, own: Mapping[str, list[str]], taken: Mapping[str, list[str]]) -> bool:
        """Further values at the end change no number, but for that of the values which `min_count` leaves out."""
        return all(taken[name][: len(own[name]) if self.min_count <= 1 else None] == own[name] for name in own)

    def _collect(self, names: list[str], blocks: Iterator[Slice]) -> dict[str, list[str]]:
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
