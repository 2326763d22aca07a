"""What a pipeline's `features` and `labels` come to, once its steps are in place."""

import logging
import re
from fnmatch import fnmatchcase

import numpy as np

from feedline._protocol.schema import Structure
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.nesting import names_in, nested
from feedline_server.core.samples import Field
from feedline_server.core.selection import Selection, Stack, Stacking, match, names_of
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources.listing import natural_order
from feedline_server.steps.draft import Draft
from feedline_server.steps.pictures import is_named_as_mask
from feedline_server.steps.stack_checks import check_stack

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
        names = [asked] if isinstance(asked := names_of(labels), str) else asked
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
    if isinstance(selection, Stack):
        return _add_stack(draft, selection, fields, role)
    # A top-level name that was asked for keeps the fields under it together.
    asked = [selection] if isinstance(selection, str) else selection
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
