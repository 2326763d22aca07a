"""Gives the sources of a mix one numbering of their classes, by matching the class names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np

from feedline_server.core.errors import PipelineError, elided, quoted
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Field, Slice
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.classes import (
    MAX_CLASSES,
    given_classes,
    mask_of,
    names_by_value,
    normalized,
    sort_classes,
)
from feedline_server.sources.coco.source import BACKGROUND
from feedline_server.sources.combined.compound import Compound
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.sources.scanning import column_as_text, scan_as_text
from feedline_server.storage.watch import Watch


@dataclass(frozen=True)
class _SourceClasses:
    """One source's classes."""

    names: Mapping[str, str]
    """The class that each stored value stands for, by that value as text, in the source's order."""
    is_given: bool
    """Whether the source has set that order. Otherwise the names are just sorted."""


def with_common_classes(mix: Compound, readers: Sequence[Reader], context: Context) -> Sequence[Reader]:
    """Returns the readers with their class fields renumbered. All readers must have the same fields."""
    first = readers[0]
    names = [name for name in first.schema if any(reader.schema[name].classes for reader in readers)]
    asked = (name.removeprefix(mix.prefix) for name in context.pipeline.label_names)
    found = (name if name in first.schema else first.aliases.get(name, name) for name in asked)
    label = next((name for name in found if name in first.schema), None)
    declared = [_declared(source, label, context) for source in mix.sources]
    if any(declared) and label is not None and label not in names and all(r.schema[label].is_scalar for r in readers):
        names.append(label)
    if not names and any(classes != declared[0] for classes in declared):
        raise PipelineError(
            "mix: its sources differ in their `classes`, which can only be matched for a label that is one of their "
            "fields, with one value for each sample. Give the `classes` to the mix instead"
        )
    for name in names:
        own_classes = [
            _classes_of(f"mix: sources[{number}]", readers[number], name, _declared(source, name, context), context)
            for number, source in enumerate(mix.sources)
        ]
        reserved = [BACKGROUND] if any(_has_background(reader.schema[name]) for reader in readers) else []
        classes = _common_order(mix, name, own_classes, reserved, context)
        readers = [_Renumbered(reader, name, each, classes) for reader, each in zip(readers, own_classes, strict=True)]
    return readers


def _has_background(field: Field) -> bool:
    """Returns whether class 0 is the background, which is where detectors and losses expect it."""
    return bool(field.objects or field.kind == "mask") and (field.classes or ())[:1] == (BACKGROUND,)


def _declared(source: Source, name: str | None, context: Context) -> tuple[str, ...]:
    """Returns the classes that are set on a source, or else on a part of it that has the field."""
    for part in source.parts():
        has_options = (part.classes, part.classes_from) != (None, None)
        if has_options and (name is None or part is source or name in open_source(part, context).schema):
            return tuple((part.classes if part.classes_from is None else context.classes_of(part.classes_from)) or ())
    return ()


def _classes_of(where: str, reader: Reader, name: str, declared: Sequence[str], context: Context) -> _SourceClasses:
    """Returns one source's classes. Numbers mean what they would mean in a pipeline of this source alone."""
    field = reader.schema[name]
    if field.classes:
        return _SourceClasses(names_by_value(field, field.classes), is_given=True)
    if not field.is_scalar:
        raise PipelineError(
            f'{where}: its "{name}" is a list or a mask without names, so it cannot be matched with the classes of the '
            "other sources"
        )
    if not field.is_text and not declared:
        raise PipelineError(
            f'{where}: its "{name}" is numbers without names, so they cannot be matched with the classes of the other '
            "sources. List their names under its `classes:`"
        )
    found: set[str] = set()
    for block in scan_as_text(reader, name, context.progress, where):
        found.update(value for value in block if value is not None and (value.strip() or value in declared))
        if len(found) > MAX_CLASSES:
            raise PipelineError(f'{where}: "{name}" has more than {MAX_CLASSES:,} values, too many for classes')
    if not declared:
        return _SourceClasses({text: text for text in sort_classes(found)}, is_given=False)
    names = names_by_value(field, declared)
    if strangers := found - names.keys():
        raise PipelineError(f'{where}: "{name}" has the value "{min(strangers)}", which is none of its `classes`')
    return _SourceClasses(names, is_given=True)


def _common_order(
    mix: Source, name: str, own_classes: Sequence[_SourceClasses], reserved: Sequence[str], context: Context
) -> Sequence[str]:
    """Returns all classes, with the `reserved` ones first.

    A source that has all the classes keeps its labels, so that they still fit its validation set.
    """
    every = {normalized(text) for own in own_classes for text in own.names.values()}.difference(reserved)
    order = given_classes(every, mix.classes, mix.classes_from, context, f'mix: "{name}"')
    if order is None:
        orders = ([*map(normalized, own.names.values())] for own in own_classes if own.is_given)
        order = next(filter(every.issubset, orders), None) or sort_classes(every)
    return list(dict.fromkeys([*reserved, *order]))


class _Renumbered(ReaderWrapper):
    def __init__(self, inner: Reader, name: str, own: _SourceClasses, classes: Sequence[str]) -> None:
        super().__init__(inner)
        places = {text: number for number, text in enumerate(classes)}
        self._name, self._numbers = name, {value: places[normalized(text)] for value, text in own.names.items()}
        field = replace(inner.schema[name], dtype=np.dtype(np.int64), classes=tuple(classes))
        self.schema = inner.schema | {name: mask_of(classes) if field.kind == "mask" else field}
        self.options = digest_of_value([inner.options, name, self._numbers])
        labels = digest_of_value([inner.fingerprint.get("labels"), name, self._numbers])
        self.fingerprint = {**inner.fingerprint, "labels": labels}
        # This note makes it visible if a class is spelled in two ways.
        if lacking := [classes[number] for number in sorted(set(places.values()) - set(self._numbers.values()))]:
            listed = elided(quoted(lacking))
            note = f"lacks {len(lacking):,} of the {len(classes):,} classes: {listed}"
            self.notes = list(dict.fromkeys([*inner.notes, note]))

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(samples, fields, watch)
        if self._name in fields:
            (self._renumber_masks if self.schema[self._name].kind == "mask" else self._renumber)(samples)

    def _renumber_masks(self, samples: Slice) -> None:
        table = np.array(list(self._numbers.values()), self.schema[self._name].dtype)
        masks = samples.fields[self._name]
        for row in np.flatnonzero(samples.good()).tolist():
            masks[row] = table[masks[row]]

    def _renumber(self, samples: Slice) -> None:
        values = column_as_text(column := samples.fields[self._name])
        numbers = np.fromiter(map(self._numbers.get, values, repeat(-1)), np.int64, len(values)).reshape(column.shape)
        if self._name in samples.lengths:
            numbers[~samples.present(self._name)] = 0
        for row in np.nonzero(numbers < 0)[0].tolist():
            samples.mark_bad(row, "corrupt", f'its "{self._name}" is not a class')
        samples.fields[self._name] = numbers
