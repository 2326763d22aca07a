"""What a pipeline's `features` and `labels` come to, once its steps are in place."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from feedline._protocol.schema import Structure, leaves, nest
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.nesting import names_in, nested
from feedline_server.core.samples import Field, Schema, Slice
from feedline_server.core.selection import Renamed, Selection, Stack, Stacking, as_list, match, names_of, not_one_field
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources.listing import natural_order
from feedline_server.steps.draft import Draft
from feedline_server.steps.pictures import is_named_as_mask
from feedline_server.steps.stack_checks import check_stack
from feedline_server.steps.stages import Route

_log = logging.getLogger("feedline")


def labels_of(definition: Pipeline, draft: Draft) -> tuple[Selection | None, list[str]]:
    labels = draft.default_labels if definition.labels is None else definition.labels
    if not labels:
        return None, []
    try:
        return labels, draft.match(names_of(labels), "labels", with_labels=True)
    except UnknownFieldError:
        if not draft.labels_are_optional:
            raise
        if draft.from_trainer:
            return None, []
        # A label that is there in part, or is spelled otherwise, would be served among the features.
        names = as_list(names_of(labels))
        if any(fnmatchcase(_loosely(field), _loosely(name)) for field in draft.schema for name in names):
            raise
        _log.warning(
            '%s: its data has no field "%s", so it is served without labels.', draft.context.pipeline, names[0]
        )
        return None, []


def _loosely(name: str) -> str:
    return re.sub(r"[\s_.-]|s$", "", name.casefold())


def features_of(definition: Pipeline, draft: Draft, label_fields: list[str]) -> tuple[Selection, list[str]]:
    features, main = definition.features, "features" if draft.is_pair else draft.reader.main_field
    if features is None:
        others = [name for name, tree in draft.tree.items() if set(names_in(tree)).difference(label_fields)]
        features = main if main is not None and main in draft.tree else others
    if not features:
        raise PipelineError("features: no field is left for them")
    fields = draft.match(names_of(features), "features")
    # What is left of a group that the labels were taken out of.
    return features, [name for name in fields if definition.features is not None or name not in label_fields] or fields


def add_output(draft: Draft, selection: Selection | None, fields: list[str], role: str) -> Structure:
    if selection is None:
        return None
    for name in fields if role == "labels" else ():
        field = draft.schema[name]
        could_be_mask = field.is_mask or field == Field(np.dtype(bytes))
        if could_be_mask and name in draft.left_behind.missed and is_named_as_mask(name, is_label=False):
            raise PipelineError(
                f'labels: "{name}" is named like a mask, and would stay as it is while its image is cropped, resized '
                f"or flipped. Declare it: `fields: {{{name}: {{kind: mask}}}}`"
            )
    if not isinstance(selection, Renamed):
        return _structure(draft, selection, fields, role)
    for name, value in selection.entries:
        if isinstance(value, str) and value not in (*draft.schema, *draft.reader.aliases, *draft.nesting):
            raise PipelineError(f"{role}: {not_one_field(name, value)}")
    # A lone stack keeps the plain role, under which it shares its order of columns with a stack that has no name.
    several_stacks = sum(isinstance(value, Stack) for _, value in selection.entries) > 1
    return {
        name: _structure(
            draft,
            value,
            draft.match(names_of(value), role, with_labels=role == "labels"),
            f"{role}.{name}" if several_stacks else role,
        )
        for name, value in selection.entries
    }


@dataclass(frozen=True)
class Renaming:
    """Gives the fields of a finished slice the names that trainers see."""

    fields: Mapping[str, str]
    """For each served name, the field that is served under it."""

    def schema(self, schema: Schema) -> Schema:
        return schema | {name: schema[field] for name, field in self.fields.items()}

    def around(self, route: Route) -> Route:
        if all(name == field for name, field in self.fields.items()):
            return route
        return replace(route, stages=[self._redirect, *route.stages, self._rename])

    def _redirect(self, samples: Slice) -> None:
        """Lets the stages write each field straight into the batch's column of its served name."""
        for name, field in self.fields.items():
            if name != field and name in samples.fields:  # The reader may have put it into another field's column.
                samples.fields[name] = samples.fields[name].copy()
        samples.destination = {self.fields[name]: rows for name, rows in samples.destination.items()}

    def _rename(self, samples: Slice) -> None:
        for columns in (samples.fields, samples.lengths):
            renamed = {name: columns[field] for name, field in self.fields.items() if field in columns}
            for name in self.fields:
                columns.pop(name, None)
            columns.update(renamed)


def rename(
    draft: Draft, selections: tuple[Selection | None, Selection | None], structures: tuple[Structure, Structure]
) -> tuple[tuple[Structure, Structure], Renaming]:
    """Name each field of the features and the labels as it is served."""
    fields: dict[str, str] = {}
    served = []
    for role, selection, structure in zip(("features", "labels"), selections, structures, strict=True):
        specs = leaves(structure)
        names = [*_paths(structure, ())] if isinstance(selection, Renamed) else [spec.name for spec in specs]
        for name, spec in zip(names, specs, strict=True):
            if fields.setdefault(name, spec.name) != spec.name:
                raise PipelineError(
                    f'{role}: "{fields[name]}" and "{spec.name}" would both be served as "{name}". Rename one of them'
                )
            if name != spec.name and name in draft.checks:
                raise PipelineError(f'{role}: "{name}" is the field that `sampling` goes by. Choose another name')
        served.append(nest(structure, (replace(spec, name=name) for name, spec in zip(names, specs, strict=True))))
    return (served[0], served[1]), Renaming(fields)


def _paths(structure: Structure, path: tuple[str, ...]) -> list[str]:
    """The path of each field in a structure, such as `pixel_values.0` for the first of several views."""
    if not isinstance(structure, dict | tuple):
        return [".".join(path)]
    items = structure.items() if isinstance(structure, dict) else enumerate(structure)
    return [name for key, item in items for name in _paths(item, (*path, str(key)))]


def _structure(draft: Draft, selection: Selection, fields: list[str], role: str) -> Structure:
    if isinstance(selection, Stack):
        return _add_stack(draft, selection, fields, role)
    # A top-level name that was asked for keeps the fields under it together.
    asked = as_list(names_of(selection))
    groups = [name for name in asked if name in draft.nesting and set(names_in(draft.nesting[name])) <= set(fields)]
    group_of = {field: name for name in groups for field in names_in(draft.nesting[name])}
    trees = {group_of.get(name, name): draft.nesting[group_of[name]] if name in group_of else name for name in fields}
    specs: dict[str, Structure] = nested(trees, lambda name: draft.schema[name].spec(name))
    is_name = isinstance(selection, str) and (selection in (*draft.schema, *draft.reader.aliases) or bool(groups))
    return next(iter(specs.values())) if is_name else specs


def _add_stack(draft: Draft, stack: Stack, columns: list[str], role: str) -> Structure:
    """A matrix has no column names, so their order must not depend on how one file or request happens to list them."""
    if draft.from_trainer:
        if not len(draft.reader):
            raise UnknownFieldError(f"the {role} are a stack of fields")
        schema = {name: draft.schema[name] for name in sorted(columns, key=natural_order)}
        columns = match(stack.stack, schema, {}, role)
    columns = _in_shared_order(draft, stack, columns, role)
    draft.fitted.setdefault("stack", {})[role] = {"selection": stack.stack, "columns": columns}

    name = f"stacked {role}"
    while name in draft.schema:
        name += "'"
    stacking = Stacking(name, draft.schema, columns, stack.dtype, role)
    check_stack(draft, columns, stacking.field.dtype, role)
    draft.stages.append(stacking)
    draft.schema[name] = stacking.field
    return stacking.field.spec(name)


def _in_shared_order(draft: Draft, stack: Stack, columns: list[str], role: str) -> list[str]:
    """That of a pipeline which feeds the same model. Columns that are all listed by name keep their order."""
    is_listed = columns == ([stack.stack] if isinstance(stack.stack, str) else list(stack.stack))
    for other in [*draft.related, *filter(None, [draft.training])]:
        if (theirs := draft.fitted_in(other).get("stack", {}).get(role)) is None:
            continue
        ordered: list[str] = theirs["columns"]
        is_asked = other in draft.related and theirs["selection"] == stack.stack
        if not is_asked and (other != draft.training or is_listed or set(ordered).isdisjoint(columns)):
            continue
        if odd := set(columns) ^ set(ordered):
            has = f'has "{min(odd)}", unlike' if min(odd) in columns else f'lacks "{min(odd)}", unlike'
            raise PipelineError(
                f'{role}: the stack {has} that of the pipeline "{other}". List the columns that it is to have'
            )
        if not is_asked and ordered != columns:
            draft.taken[f"stacked {role}"] = digest_of_value(ordered)
        return ordered
    return columns
