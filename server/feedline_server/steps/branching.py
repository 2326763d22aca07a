"""How a draft branches into one for each view, and goes on as one after them."""

from collections.abc import Sequence

from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import nested
from feedline_server.steps.draft import Draft


def view_name(name: str, number: int) -> str:
    """As users' code would call that member of a tuple."""
    return f"{name}.{number}"


def branch_off(draft: Draft) -> Draft:
    """A fork for one view. It renders its own copy of each picture, which its stages may then change in place."""
    fork = draft.fork()
    fork.made, fork.notes, fork.rendered, fork.occurrences = set(), [], set(), {}
    fork.shared_stages = len(draft.stages)
    return fork


def rejoin(draft: Draft, views: Sequence[Draft], names: Sequence[str]) -> None:
    """Go on after a stage that has made each of these fields a tuple, with a member from each of some branches."""
    members = {name: tuple(view_name(name, number) for number in range(len(views))) for name in names}
    if taken := draft.schema.keys() & set().union(*members.values()):
        raise PipelineError(f'views: there already is a field "{min(taken)}"')
    tree = draft.tree | {name: name for name in names if name not in draft.schema}
    draft.nesting = nested(tree, lambda name: members.get(name, name))
    draft.schema = {name: field for name, field in draft.schema.items() if name not in members}
    draft.per_box, draft.has_views = {}, True
    for number, view in enumerate(views):
        new = {name: members[name][number] for name in names}
        draft.schema |= {new[name]: view.schema[name] for name in names}
        draft.options |= {new[name]: view.options[name] for name in names if name in view.options}
        draft.per_box |= {new[name]: tuple(map(new.__getitem__, view.per_box[name])) for name in view.per_box}
        draft.rendered |= {new[name] for name in view.rendered}
        draft.converted |= {new[name] for name in names if name in view.converted}
        draft.waiting = {pattern: options for pattern, options in draft.waiting.items() if pattern in view.waiting}
        draft.left_behind = draft.left_behind.with_view(view.left_behind, new)
        draft.made |= set(new.values())
        draft.drawn |= set(new.values()) if view.random_step else set()
        draft.notes += (note for note in view.notes if note not in draft.notes)
        draft.random_step, draft.stranded = draft.random_step or view.random_step, draft.stranded or view.stranded
    if draft.per_box:
        draft.boxes_fixed = "Each view has boxes of its own, so put such steps before `views` or within them"
