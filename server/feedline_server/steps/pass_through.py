"""Tells from a function's text that it returns a field of its record as it is, for every sample and every draw."""

import ast
from collections.abc import Collection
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
