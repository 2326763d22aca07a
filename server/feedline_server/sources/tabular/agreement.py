"""Gives a field one type in the files of a training pipeline and in those that are held out from it.

Held-out files take the training files' type where that changes none of their values. The training files change only
to make room for values that their own float or unit of time could not hold.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline_server.core.nesting import STR
from feedline_server.core.samples import Field
from feedline_server.sources.tabular.casting import NANOSECONDS


@dataclass(frozen=True)
class Typing:
    """What one source makes of a field, when it is left to itself."""

    field: Field
    unit: str | None
    typed: bool
    """Whether the format stores types."""
    chosen: bool
    """Whether `dtypes:` sets it."""
    wide: bool
    """As in `Column`."""


def _agreed(own: Typing, training: Typing, everyone: Sequence[Typing]) -> Typing:
    if own.unit or training.unit:
        units = [training.unit, *(other.unit for other in everyone if other.wide)]
        unit = max(filter(None, units), key=NANOSECONDS.__getitem__, default=None)
        return replace(own, unit=unit) if own.unit and training.unit else own
    dtype, ours = training.field.dtype, own.field
    if dtype == np.float32 and not (training.typed or training.chosen) and any(other.wide for other in everyone):
        dtype = np.dtype(np.float64)
    if own.chosen or ours.is_text or (own.wide and dtype == np.float32):
        return own
    if dtype == STR and not own.typed:
        return replace(own, field=Field(dtype))
    widens = ours.dtype.kind != "f" or (not own.typed and ours.dtype == np.float32 and dtype == np.float64)
    if dtype.kind == "f" and dtype.itemsize > 2 and widens and (not training.typed or training.field.whole):
        whole = training.field.whole and (ours.whole if ours.dtype.kind == "f" else ours.dtype)
        return replace(own, field=Field(dtype, whole=whole))
    return own


def disagreeing(
    own: Mapping[str, Typing], training: Sequence[Mapping[str, Typing]], others: Sequence[Mapping[str, Typing]]
) -> dict[str, Typing]:
    """The fields that have to change, and what they become. `training` has the tables of the training pipeline."""
    changes = {}
    for name, typing in own.items():
        if lead := next((table[name] for table in training if name in table), None):
            agreed = _agreed(typing, lead, [table[name] for table in (own, *others) if name in table])
            if agreed != typing:
                changes[name] = agreed
    return changes
