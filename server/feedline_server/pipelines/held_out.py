"""Finds the training pipeline that each held-out one goes with, so that numbers mean the same in both."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.combined.compound import Compound
from feedline_server.sources.combined.zip import Zip
from feedline_server.sources.context import Context
from feedline_server.sources.folders.splits import role_of, without_split
from feedline_server.sources.on_request import OnRequest
from feedline_server.steps.fitting import FittedStep


@dataclass(frozen=True)
class TrainingPipeline:
    """The pipeline from which a held-out one takes whatever it does not set itself."""

    name: str
    has_same_labels: bool
    gives_classes: bool = False
    """Whether the held-out source has been given its `classes_from`, which its author left out."""


def role(name: str, definition: Pipeline) -> str | None:
    """Returns whether a pipeline trains or is held out, going by its name or else by the parts of its split."""
    if (named := role_of(name)) is not None:
        return named
    if isinstance(definition.source, OnRequest):
        return "held out"
    roles = set(map(role_of, definition.split.taken)) if definition.split else set()
    return roles.pop() if len(roles) == 1 else None


def training_pipelines(definitions: Mapping[str, Pipeline]) -> dict[str, TrainingPipeline]:
    """Finds each pipeline's training pipeline by its `fit_from`, or else by the names, or else by `classes_from`."""
    needs = {name: {*_fits_from(each), *classes_from(each)} - {name} for name, each in definitions.items()}
    found = {}
    for name, definition in definitions.items():
        candidates = _fits_from(definition)
        if (own_role := role(name, definition)) == "held out":
            candidates += _nearest(name, definitions)
        if own_role != "training":
            candidates += classes_from(definition)
        for other in candidates:
            if other in definitions and name not in _reached(other, needs):
                found[name] = TrainingPipeline(other, definitions[other].labels == definition.labels)
                needs[name].add(other)
                break
    return found


def with_classes_from(source: Source, training: str, labels: Collection[str], context: Context) -> Source:
    """Sets `classes_from` on a source that does not set its classes. `labels` are the names that its label may have."""
    if (source.classes, source.classes_from) != (None, None):
        return source
    if isinstance(source, Zip):  # The options count on the part that has the label.
        labels, parts = [name.removeprefix(source.prefix) for name in labels], list(source.sources)
        for number, part in enumerate(parts):
            reader = open_source(part, context)
            if any(name in reader.schema or name in reader.aliases for name in labels):
                parts[number] = with_classes_from(part, training, labels, context)
                return replace(source, sources=tuple(parts)) if parts[number] is not part else source
    return replace(source, classes_from=training)


def without_classes_from(source: Source, name: str) -> Source:
    """Removes a `classes_from` that names the pipeline itself, which means that it keeps its own classes."""
    if all(part.classes_from != name for part in source.parts()):
        return source
    if isinstance(source, Compound):
        source = replace(source, sources=tuple(without_classes_from(part, name) for part in source.sources))
    return replace(source, classes_from=None) if source.classes_from == name else source


def _fits_from(definition: Pipeline) -> list[str]:
    return [step.fit_from for step in definition.steps if isinstance(step, FittedStep) and step.fit_from]


def classes_from(definition: Pipeline) -> list[str]:
    """Returns the pipelines that a pipeline's sources name under `classes_from`."""
    return [part.classes_from for part in definition.source.parts() if part.classes_from is not None]


def _nearest(name: str, definitions: Mapping[str, Pipeline]) -> Sequence[str]:
    """Returns the training pipeline with the most similar name, or nothing if several are as similar.

    `val_2` goes with `train_2`, `val` with `train` and not `train_small`, and `mnist_test` with `mnist`.
    """
    own, source = _qualifiers(name), definitions[name].source
    training = {other for other, each in definitions.items() if role(other, each) == "training"}
    scores = {
        other: (len(own & (theirs := _qualifiers(other))), theirs <= own, other in training, each.source == source)
        for other, each in definitions.items()
        if (other in training or (own and other == without_split(name) != name))
        and not isinstance(each.source, OnRequest)
    }
    best = [other for other, score in scores.items() if score == max(scores.values())]
    samples = [(definitions[other].source, definitions[other].split, definitions[other].limit) for other in best]
    return best[:1] if all(each == samples[0] for each in samples) else []


def _qualifiers(name: str) -> set[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+|\d+", name)
    return {word.lower() for word in words if role_of(word) is None}


def _reached(name: str, needs: Mapping[str, set[str]]) -> set[str]:
    reached = {name}
    while more := set().union(*(needs.get(each, ()) for each in reached)) - reached:
        reached |= more
    return reached
