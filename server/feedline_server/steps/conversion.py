"""The stages that change the type of values one by one: for `cast`, `normalize` and the one channel of a grey."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.samples import Column, Slice
from feedline_server.kernels.operations import Painter
from feedline_server.kernels.painters import painter_for
from feedline_server.steps.draft import Draft
from feedline_server.steps.paint import frames_of

Change: TypeAlias = Callable[[NDArray[Any]], NDArray[Any]]
"""Gives an array of the same shape. What it makes of a value depends on nothing else but the value's channel."""


@dataclass(frozen=True)
class LookUp:
    """An image has only 256 levels, so any run of changes comes to one table."""

    painter: Painter
    tables: Mapping[str, NDArray[Any]]

    def __call__(self, samples: Slice) -> None:
        for name in self.tables.keys() & samples.fields.keys():
            images, table, rows = samples.fields[name], self.tables[name], np.flatnonzero(samples.good()).tolist()
            if images.dtype == object:
                out = samples.fields[name] = np.empty(len(samples), object)
                for row in rows:
                    out[row] = np.empty((*images[row].shape[:-1], table.shape[1]), table.dtype)
            else:
                out = samples.allocate(name, (*images.shape[1:-1], table.shape[1]), table.dtype)
            self.painter.look_up(frames_of(images[row] for row in rows), table, frames_of(out[row] for row in rows))


def convert(draft: Draft, names: Collection[str], change: Change) -> None:
    """Images must have been rendered. They are data afterwards, which no kernel takes."""
    last = draft.last_stage
    tables = dict(last.tables) if isinstance(last, LookUp) else {}
    stages = []
    for name in names:
        field = draft.schema[name]
        if field.kind == "image":
            tables[name] = np.arange(256, dtype=np.uint8)[:, None].repeat(1 if draft.grey else 3, axis=1)
        if name in tables:
            tables[name] = table = change(tables[name])
            draft.restate(
                name, replace(field, dtype=table.dtype, shape=(*field.shape[:-1], table.shape[1]), kind="data")
            )
        else:
            dtype = change(np.zeros((0, *(size or 1 for size in field.shape)), field.dtype)).dtype
            draft.schema[name] = replace(field, dtype=dtype, classes=field.classes if dtype.kind in "iu" else None)
            draft.made.add(name)
            stages.append(partial(_change_values, name, change))
    if isinstance(last, LookUp):
        draft.stages.pop()
    draft.stages += [LookUp(painter_for(draft.kernel), tables), *stages] if tables else stages


def _change_values(name: str, change: Change, samples: Slice) -> None:
    column: Column | None = samples.fields.get(name)
    with np.errstate(all="ignore"):  # Bad rows hold anything.
        if column is not None and column.dtype == object:
            changed = samples.fields[name] = np.empty(len(samples), object)
            for row in np.flatnonzero(samples.good()).tolist():
                changed[row] = change(column[row])
        elif column is not None:
            samples.fields[name] = change(column)
