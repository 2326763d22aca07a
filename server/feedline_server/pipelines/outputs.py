"""Picks a pipeline's `features` and `labels` from its fields, once all steps have been added."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from feedline._protocol.schema import Structure, leaves, nest
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.nesting import names_in, nested
from feedline_server.core.samples import Field, Schema, Slice
from feedline_server.core.selection import (
    RenamedFields,
    Selection,
    Stack,
    as_list,
    names_of,
    not_one_field,
    single_name,
)
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources.reader import Reader
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.labels import number_classes
from feedline_server.steps.stacking import add_stack
from feedline_server.steps.stages import StagePlan
from feedline_server.steps.stages.pictures import is_named_as_mask

_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class ServedFields:
    """The features and the labels as trainers see them, before any batch steps."""

    features: Structure
    labels: Structure
    feature_fields: list[str]
    label_fields: list[str]
    """Both lists have the builder's names for the fields, before stacking and renaming."""
    sources: Mapping[str, str]
    """For each served name, the builder's field that is served under it."""
    schema: Schema
    """The builder's fields, and the served ones under their served names."""

    @property
    def renamed(self) -> dict[str, str]:
        return {name: field for name, field in self.sources.items() if name != field}

    def with_renaming(self, plan: StagePlan) -> StagePlan:
        """Extend a plan so that its slices come out with the served names."""
        return replace(plan, stages=[self._redirect, *plan.stages, self._rename]) if self.renamed else plan

    def _redirect(self, samples: Slice) -> None:
        """Let the stages write each field straight into the batch's column of its served name."""
        for name in self.renamed.keys() & samples.fields.keys():  # The reader may have used another field's column.
            samples.fields[name] = samples.fields[name].copy()
        samples.destination = {self.sources[name]: rows for name, rows in samples.destination.items()}

    def _rename(self, samples: Slice) -> None:
        for columns in (samples.fields, samples.lengths):
            served = {name: columns[field] for name, field in self.sources.items() if field in columns}
            for name in self.sources:
                columns.pop(name, None)
            columns.update(served)


def select_outputs(
    definition: Pipeline, builder: PipelineBuilder, whole: Reader, *, labels_are_optional: bool, labels_are_empty: bool
) -> ServedFields:
    """Pick the features and the labels, and add the stages that number classes and make stacks."""
    labels, label_fields = _labels(definition, builder, labels_are_optional)
    features, feature_fields = _features(definition, builder, label_fields)
    if labels_are_empty:
        labels, label_fields = None, []
    if single_name(labels) is not None and len(label_fields) == 1 and not whole.live:
        number_classes(label_fields[0], whole, builder)
    sources: dict[str, str] = {}
    served_features = _served(builder, features, feature_fields, "features", sources)
    _refuse_unmoved_masks(builder, label_fields)
    served_labels = None if labels is None else _served(builder, labels, label_fields, "labels", sources)
    schema = builder.schema | {name: builder.schema[field] for name, field in sources.items()}
    return ServedFields(served_features, served_labels, feature_fields, label_fields, sources, schema)


def _labels(definition: Pipeline, builder: PipelineBuilder, are_optional: bool) -> tuple[Selection | None, list[str]]:
    labels = builder.default_labels if definition.labels is None else definition.labels
    if not labels:
        return None, []
    try:
        return labels, builder.match(names_of(labels), "labels", with_labels=True)
    except UnknownFieldError:
        if not are_optional:
            raise
        if builder.from_trainer:
            return None, []
        # A label that is there in part, or is spelled otherwise, would be served among the features.
        names = as_list(names_of(labels))
        if any(fnmatchcase(_loosely(field), _loosely(name)) for field in builder.schema for name in names):
            raise
        _log.warning(
            '%s: its data has no field "%s", so it is served without labels.', builder.context.pipeline.name, names[0]
        )
        return None, []


def _loosely(name: str) -> str:
    return re.sub(r"[\s_.-]|s$", "", name.casefold())


def _features(definition: Pipeline, builder: PipelineBuilder, label_fields: list[str]) -> tuple[Selection, list[str]]:
    features, main = definition.features, "features" if builder.is_pair else builder.reader.main_field
    if features is None:
        left_out = {*label_fields, *builder.unasked}
        others = [name for name, tree in builder.tree.items() if set(names_in(tree)) - left_out]
        features = main if main is not None and main in builder.tree and not builder.unasked else others
    if not features:
        raise PipelineError("features: no field is left for them")
    fields = builder.match(names_of(features), "features")
    # By default, the features are what is left of a group once the labels are taken out of it.
    return features, [name for name in fields if definition.features is not None or name not in label_fields] or fields


def _refuse_unmoved_masks(builder: PipelineBuilder, labels: list[str]) -> None:
    for name in labels:
        field = builder.schema[name]
        could_be_mask = field.is_mask or field == Field(np.dtype(bytes))
        if could_be_mask and name in builder.unmoved.missed and is_named_as_mask(name, is_label=False):
            raise PipelineError(
                f'labels: "{name}" is named like a mask, and would stay as it is while its image is cropped, resized '
                f"or flipped. Declare it: `fields: {{{name}: {{kind: mask}}}}`"
            )


def _served(
    builder: PipelineBuilder, selection: Selection, fields: list[str], role: str, sources: dict[str, str]
) -> Structure:
    """Build the features or the labels with their served names, and enter each name's field in `sources`."""
    if isinstance(selection, RenamedFields):
        structure = _renamed_structure(builder, selection, role)
        names = _paths(structure, ())
    else:
        structure = _structure(builder, selection, fields, role)
        names = [spec.name for spec in leaves(structure)]
    specs = []
    for name, spec in zip(names, leaves(structure), strict=True):
        if sources.setdefault(name, spec.name) != spec.name:
            raise PipelineError(
                f'{role}: "{sources[name]}" and "{spec.name}" would both be served as "{name}". Rename one of them'
            )
        specs.append(replace(spec, name=name))
    served: Structure = nest(structure, iter(specs))
    return served


def _renamed_structure(builder: PipelineBuilder, selection: RenamedFields, role: str) -> Structure:
    # A lone stack keeps the plain role, under which it shares its order of columns with a stack that has no name.
    several_stacks = sum(isinstance(value, Stack) for _, value in selection.entries) > 1
    structure = {}
    for name, value in selection.entries:
        if isinstance(value, str) and value not in (*builder.schema, *builder.reader.aliases, *builder.nesting):
            raise PipelineError(f"{role}: {not_one_field(name, value)}")
        fields = builder.match(names_of(value), role, with_labels=role == "labels")
        structure[name] = _structure(builder, value, fields, f"{role}.{name}" if several_stacks else role)
    return structure


def _paths(structure: Structure, path: tuple[str, ...]) -> list[str]:
    """List the path of each field in a structure, such as `pixel_values.0` for the first of several views."""
    if not isinstance(structure, dict | tuple):
        return [".".join(path)]
    items = structure.items() if isinstance(structure, dict) else enumerate(structure)
    return [name for key, item in items for name in _paths(item, (*path, str(key)))]


def _structure(builder: PipelineBuilder, selection: Selection, fields: list[str], role: str) -> Structure:
    if isinstance(selection, Stack):
        return add_stack(builder, selection, fields, role)
    # A top-level name that was asked for keeps the fields under it together.
    asked = as_list(names_of(selection))
    groups = [name for name in asked if name in builder.nesting and set(names_in(builder.nesting[name])) <= set(fields)]
    group_of = {field: name for name in groups for field in names_in(builder.nesting[name])}
    trees = {group_of.get(name, name): builder.nesting[group_of[name]] if name in group_of else name for name in fields}
    specs: dict[str, Structure] = nested(trees, lambda name: builder.schema[name].spec(name))
    is_name = isinstance(selection, str) and (selection in (*builder.schema, *builder.reader.aliases) or bool(groups))
    return next(iter(specs.values())) if is_name else specs
