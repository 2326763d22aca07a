"""The stage that replaces values by their numbers in a list."""

from collections.abc import Mapping, Sequence
from itertools import repeat

import numpy as np

from feedline_server.core.samples import Slice
from feedline_server.sources.scanning import column_as_text


class Lookup:
    """A value that is not listed gets the number after the last; or, if `strict`, -1 and a bad sample."""

    def __init__(self, lists: Mapping[str, Sequence[str]], *, strict: bool = False) -> None:
        self._numbers = {name: {value: n for n, value in enumerate(values)} for name, values in lists.items()}
        self._strict = strict

    def __call__(self, samples: Slice) -> None:
        for name in self._numbers.keys() & samples.fields.keys():
            known, column = self._numbers[name], samples.fields[name]
            values = column_as_text(column)
            numbers = np.fromiter(
                map(known.get, values, repeat(-1 if self._strict else len(known))), np.int64, len(values)
            )
            samples.fields[name] = numbers = numbers.reshape(column.shape)
            if name in samples.lengths:
                numbers[~samples.present(name)] = 0
            for row in np.flatnonzero(numbers < 0).tolist():
                samples.mark_bad(row, "corrupt", f"its label {values[row]!r} is not a class")
