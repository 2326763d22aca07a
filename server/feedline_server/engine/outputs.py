"""What a pipeline's `features` and `labels` come to, once its steps are in place."""

import logging
import re

from feedline._schema import Structure
from feedline_server.errors import PipelineError, UnknownFieldError
from feedline_server.pipeline import Pipeline
from feedline_server.selection import Selection, Stack, Stacking, match
from feedline_server.sources import Reader
from feedline_server.sources.listing import natural_order
from feedline_server.steps.draft import Draft

_MASK_NAME = re.compile(r"mask|(\b|_)seg", re.IGNORECASE)
_log = logging.getLogger("feedline")


def label_fields_of(
    name: str, definition: Pipeline, reader: Reader, optional: bool
) -> tuple[Selection | None, list[str]]:
    labels = "label" if definition.labels is None and "label" in reader.schema else definition.labels
    if not labels:
        return None, []
    try:
        names = labels.stack if isinstance(labels, Stack) else labels
        return labels, match(names, reader.schema, reader.aliases, "labels")
    except UnknownFieldError:
        # Items to predict on have no labels, and nor do many test sets.
        if not optional and definition.source.classes_from is None:
            raise
        if not optional:
            _log.warning('%s: its data has no field "%s", so it is served without labels.', name, labels)
        return None, []


def add_output(draft: Draft, selection: Selection | None, fields: list[str], role: str) -> Structure:
    if selection is None:
        return None
    for name in fields:
        if role == "labels" and draft.schema[name].kind == "image" and _MASK_NAME.search(name):
            _log.warning('The label "%s" is resized like a photo. If it is a mask, give it `kind: mask`.', name)
    if isinstance(selection, Stack):
        return _add_stack(draft, selection, fields, role)
    specs: dict[str, Structure] = {name: draft.schema[name].spec(name) for name in fields}
    is_name = isinstance(selection, str) and (selection in draft.schema or selection in draft.reader.aliases)
    return specs[fields[0]] if is_name else specs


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
