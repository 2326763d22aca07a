"""Tells from a function's text what it does to a field of its record, which trying some samples and draws cannot."""

import ast
from collections.abc import Collection, Iterator
from types import FunctionType

from feedline_server.user_code.code_text import definition_of


def passed_through(function: object, names: Collection[str]) -> set[str]:
    """Those of the record's top-level names for which that is certain. So it is where every result carries the field
    over, and the record is otherwise used only to get or set other fields by their literal names."""
    node = definition_of(function.__code__) if isinstance(function, FunctionType) else None
    if node is None or not (parameters := [*node.args.posonlyargs, *node.args.args]):
        return set()
    record, inner = parameters[0].arg, list(ast.walk(node))[1:]
    if any(isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) for each in inner):
        return set()  # Their results are not the function's.
    results = [node.body] if isinstance(node, ast.Lambda) else [n.value for n in inner if isinstance(n, ast.Return)]
    uses = {each for each in inner if isinstance(each, ast.Name) and each.id == record}
    keys = {n.value: n.slice.value for n in inner if isinstance(n, ast.Subscript) and isinstance(n.slice, ast.Constant)}

    def is_passed(name: str) -> bool:
        carriers = {_carrier(result, name) for result in results}
        return carriers <= uses and all(keys.get(use, name) != name for use in uses.difference(carriers))

    return set(filter(is_passed, names))


def _carrier(result: ast.expr | None, name: str) -> ast.Name | None:
    """The variable whose field `name` a result has, if that is plain."""
    match result:
        case ast.Name():
            return result
        case ast.BinOp(left, ast.BitOr(), ast.Dict(keys, values)):
            return _carrier(ast.Dict([None, *keys], [left, *values]), name)
        case ast.Dict([*_, None], [*_, spread]):
            return _carrier(spread, name)
        case ast.Dict([*keys, ast.Constant(key)], [*values, _]) if key != name:
            return _carrier(ast.Dict(keys, values), name)
        case ast.Dict([*_, ast.Constant()], [*_, ast.Subscript(ast.Name() as variable, ast.Constant(key))]):
            return variable if key == name else None
    return None


def set_by_chance(function: object) -> set[str]:
    """The fields that it plainly sets to a draw from its second argument, or only if a draw says so."""
    node = definition_of(function.__code__) if isinstance(function, FunctionType) else None
    if node is None or len(parameters := [*node.args.posonlyargs, *node.args.args]) < 2:
        return set()

    def draws(part: ast.AST) -> bool:
        owners = (each.value for each in ast.walk(part) if isinstance(each, ast.Attribute))
        return any(isinstance(owner, ast.Name) and owner.id == parameters[1].arg for owner in owners)

    assignments = [each for each in ast.walk(node) if isinstance(each, ast.Assign) and draws(each.value)]
    drawn = {target.id for each in assignments for target in each.targets if isinstance(target, ast.Name)}
    names = {name for name, value in _settings(node) if draws(value)}
    for branch in (each for each in ast.walk(node) if isinstance(each, ast.If | ast.IfExp)):
        if draws(branch.test) or any(isinstance(each, ast.Name) and each.id in drawn for each in ast.walk(branch.test)):
            names |= {name for name, _ in _settings(branch)}
    return names


def _settings(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """The fields that are replaced by their literal names, with their new values."""
    for each in ast.walk(node):
        match each:
            case ast.Assign([ast.Subscript(_, key)], value) | ast.AugAssign(ast.Subscript(_, key), _, value):
                pairs: list[tuple[ast.expr | None, ast.expr]] = [(key, value)]
            case ast.BinOp(_, ast.BitOr(), ast.Dict(keys, values)) | ast.Dict([None, *_] as keys, values):
                pairs = [*zip(keys, values, strict=True)]
            case _:
                continue
        yield from ((str(name.value), new) for name, new in pairs if isinstance(name, ast.Constant))
