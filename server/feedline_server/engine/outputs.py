"""What a pipeline's `features` and `labels` come to, once its steps are in place."""

import logging
import re

from feedline._schema import Structure
from feedline_server.errors import PipelineError, UnknownFieldError
from feedline_server.nesting import names_in, nested
from feedline_server.pipeline import Pipeline
from feedline_server.selection import Selection, Stack, Stacking, match, names_of
from feedline_server.sources.listing import natural_order
from feedline_server.steps.draft import Draft

_MASK_NAME = re.compile(r"mask|(\b|_)seg", re.IGNORECASE)
_log = logging.getLogger("feedline")


def labels_are_optional(definition: Pipeline, draft: Draft) -> bool:
    """Items to predict on have no labels, and nor do many test sets."""
    return draft.from_trainer or definition.source.classes_from is not None


def labels_of(definition: Pipeline, draft: Draft) -> tuple[Selection | None, list[str]]:
    name = draft.context.pipeline
    labels = draft.default_labels if definition.labels is None else definition.labels
    if not labels:
        return None, []
    try:
        return labels, draft.match(names_of(labels), "labels", with_labels=True)
    except UnknownFieldError:
        if not labels_are_optional(definition, draft):
            raise
        if not draft.from_trainer:
            _log.warning('%s: its data has no field "%s", so it is served without labels.', name, labels)
        return None, []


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
    for name in fields:
        if role == "labels" and draft.schema[name].kind == "image" and _MASK_NAME.search(name):
            _log.warning('The label "%s" is resized like a photo. If it is a mask, give it `kind: mask`.', name)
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
    for other in draft.related:
        theirs = draft.fitted_in(other).get("stack", {}).get(role)
        if theirs is not None and theirs["selection"] == stack.stack:
            if odd := set(columns) ^ set(theirs["columns"]):
                has = f'has "{min(odd)}", unlike' if min(odd) in columns else f'lacks "{min(odd)}", unlike'
                raise PipelineError(f'{role}: the stack {has} that of the pipeline "{other}"')
            columns = theirs["columns"]
            break
    draft.fitted.setdefault("stack", {})[role] = {"selection": stack.stack, "columns": columns}

    name = f"stacked {role}"
    while name in draft.schema:
        name += "'"
    draft.stages.append(stacking := Stacking(name, draft.schema, columns, stack.dtype, role))
    draft.schema[name] = stacking.field
    return stacking.field.spec(name)
