"""Refuses pipelines that may feed one model, and would mean different things by the same numbers."""

from collections.abc import Mapping, Sequence

from feedline_server.core.errors import PipelineError
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.pipelines.held_out import TrainingPipeline, classes_from, role
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources.coco.source import Coco
from feedline_server.steps.filter import Filter


class ConsistencyCheck:
    """Compares pipelines that may feed one model.

    A training pipeline and those that are held out from it feed one model. A pipeline in no such group may feed any.
    """

    def __init__(self, definitions: Mapping[str, Pipeline], training: Mapping[str, TrainingPipeline]) -> None:
        self._definitions, self._training = definitions, training
        self._grouped = {*training, *(each.name for each in training.values())}
        lists = {part.classes for each in definitions.values() for part in each.source.parts() if part.classes}
        self._has_several_models = len(lists) > 1

    def refuse(self, one: CompiledPipeline, other: CompiledPipeline) -> None:
        pair = f'"{one.name}" and "{other.name}"'
        together = self._root(one.name) == self._root(other.name)
        loose = [name for name in (one.name, other.name) if name not in self._grouped]
        if not together and not (loose and _have_like_fields(one, other)):
            return
        self._refuse_classes(one, other, pair, loose)
        self._refuse_stacks(one, other, pair, loose)
        if together or _have_same_samples(one, other):
            return
        for step in sorted((one.fitted.keys() & other.fitted.keys()) - {"stack"}):
            mine, theirs = one.fitted[step], other.fitted[step]
            differing = [name for name in mine if theirs.get(name, mine[name]) != mine[name]]
            if differing and not any(self._fits_itself(name, step) for name in loose):
                raise PipelineError(
                    f'{step}: {pair} would each fit "{differing[0]}" on their own samples, and nothing says which of '
                    f'them trains. Give the step in "{loose[-1]}" a `fit_from`: the training pipeline\'s name, or its '
                    "own if it is for another model"
                )

    def _refuse_classes(self, one: CompiledPipeline, other: CompiledPipeline, pair: str, loose: Sequence[str]) -> None:
        names = one.name, other.name
        if any(name in classes_from(self._definitions[name]) for name in loose or names):
            return
        if loose and (all(map(self._lists_classes, loose)) or _have_same_samples(one, other)):
            return
        if self._has_several_models and loose and not any(role(name, self._definitions[name]) for name in names):
            return
        of_labels = one.sample_info.classes, other.sample_info.classes
        for mine, theirs in (of_labels, (one.source_classes, other.source_classes)):
            numbers = {name: number for number, name in enumerate(mine or ())}
            shared = [(number, name) for number, name in enumerate(theirs or ()) if name in numbers]
            moved = [(number, name) for number, name in shared if numbers[name] != number]
            # Unrelated data sets have a few names in common, such as "cat".
            if moved and (not loose or 2 * len(shared) >= min(len(numbers), len(theirs or ()))):
                number, name = moved[0]
                held_out = loose[-1] if loose else other.name if other.name in self._training else one.name
                raise PipelineError(
                    f'{pair} would give the class "{name}" the labels {numbers[name]} and {number}. Give the source '
                    f'of "{held_out}" a `classes_from`, in place of any `classes`: the training pipeline\'s name, or '
                    "its own if it is for another model"
                )
        for named, plain in () if loose else ((one, other), (other, one)):
            if not plain.source_classes and any(plain.schema[n].dtype.kind in "iu" for n in plain.label_fields):
                classes = named.sample_info.classes or ()
                shifted = [name for number, name in enumerate(classes) if name != str(number)]
                if shifted and all(map(str.isdecimal, classes)) and not self._lists_classes(named.name):
                    pair = f'"{named.name}" and "{plain.name}"'
                    raise PipelineError(
                        f'{pair} would give the class "{shifted[0]}" the labels {classes.index(shifted[0])} and '
                        f"{shifted[0]}, since only the first has classes. List all under `classes:` in both"
                    )

    def _refuse_stacks(self, one: CompiledPipeline, other: CompiledPipeline, pair: str, loose: Sequence[str]) -> None:
        stacks, other_stacks = one.fitted.get("stack", {}), other.fitted.get("stack", {})
        for output in sorted(stacks.keys() & other_stacks.keys()):
            mine, theirs = stacks[output], other_stacks[output]
            reordered = mine["columns"] != theirs["columns"] and set(mine["columns"]) == set(theirs["columns"])
            if reordered and (not loose or mine["selection"] == theirs["selection"]):
                first, second = next(p for p in zip(mine["columns"], theirs["columns"], strict=True) if p[0] != p[1])
                raise PipelineError(
                    f'{output}: {pair} would stack their columns in different orders, with "{first}" in the one where '
                    f'the other has "{second}". List the columns under `stack`, in the same order in both'
                )

    def _root(self, name: str) -> str:
        return self._root(self._training[name].name) if name in self._training else name

    def _lists_classes(self, name: str) -> bool:
        return any(part.classes or isinstance(part, Coco) for part in self._definitions[name].source.parts())

    def _fits_itself(self, name: str, step: str) -> bool:
        steps = self._definitions[name].steps
        return any(getattr(each, "fit_from", None) == name and each.name == step for each in steps)


def _have_like_fields(one: CompiledPipeline, other: CompiledPipeline) -> bool:
    """Returns whether two pipelines share at least half of the fields that are not labels."""
    mine, theirs = (
        {(name, field.shape) for name, field in each.source_schema.items() if name not in each.label_fields}
        for each in (one, other)
    )
    return 2 * len(mine & theirs) >= len(mine | theirs)


def _have_same_samples(*pair: CompiledPipeline) -> bool:
    """Returns whether two pipelines have the same samples, apart from a `limit`. Neither is then held out."""
    mine, theirs = (
        (each.source, each.split, [step for step in each.steps if isinstance(step, Filter)])
        for each in (pipeline.definition for pipeline in pair)
    )
    return mine == theirs or pair[0].reader.fingerprint == pair[1].reader.fingerprint
