"""Warns of pipelines that look as if they feed one model, and would mean different things by the same numbers."""

import logging

from feedline_server.engine.compiled import CompiledPipeline

_log = logging.getLogger("feedline")


def warn_of_disagreement(one: CompiledPipeline, other: CompiledPipeline) -> None:
    pair = f'The pipelines "{one.name}" and "{other.name}"'
    for step, fitted in one.fitted.items():
        theirs = other.fitted.get(step, {})
        if step == "stack":
            for role in fitted.keys() & theirs.keys():
                if fitted[role]["selection"] == theirs[role]["selection"] and fitted[role] != theirs[role]:
                    _log.warning(
                        "%s stack different columns as %s, or in another order. List them by name.", pair, role
                    )
            continue
        if differing := [name for name in fitted if theirs.get(name, fitted[name]) != fitted[name]]:
            _log.warning('%s fit %s for "%s" apart. For one model, set `fit_from` in one.', pair, step, differing[0])
    classes, other_classes = one.sample_info.classes, other.sample_info.classes
    if classes and other_classes and classes != other_classes:
        numbers = {name: number for number, name in enumerate(classes)}
        if moved := [name for number, name in enumerate(other_classes) if numbers.get(name, number) != number]:
            _log.warning('%s give the class "%s" different labels. For one model, set `classes_from`.', pair, moved[0])
    split, other_split = one.definition.split, other.definition.split
    differ = split and other_split and (split.parts, split.by) != (other_split.parts, other_split.by)
    if differ and one.definition.source == other.definition.source:
        _log.warning("%s split one source with different `parts` or `by`, so they can share samples.", pair)
