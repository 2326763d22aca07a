"""Reads a function's text and the names that it uses, in a form that ignores its comments, layout and location."""

import ast
import dis
import linecache
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType

from feedline_server.user_code.libraries import is_library_file

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_")
_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG")
_CALL_FLAGS = 0x2AC  # *args, **kwargs, generator, coroutine, asynchronous generator.


def text_of(function: FunctionType) -> str:
    """Returns a function's syntax tree as text. Without its source, it returns the bytecode, which varies between
    Pythons."""
    node = definition_of(function.__code__)
    return _bytecode(function.__code__) if node is None else _spelled(node)


def names_read(code: CodeType) -> set[tuple[str, ...]]:
    """Returns the outer variables that code loads, each with the attributes that follow, as ("np", "linalg",
    "norm")."""
    chains: list[list[str]] = []
    for inner in nested_code(code):
        chain: list[str] = []
        for instruction in dis.get_instructions(inner):
            if instruction.opname.startswith(_LOADS):
                chain = [instruction.argval]
                if "DEREF" not in instruction.opname or instruction.argval in code.co_freevars:
                    chains.append(chain)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(instruction.argval)
            elif instruction.opname not in _WITHOUT_EFFECT:
                chain = []
    return set(map(tuple, chains))


def names_in_code(code: CodeType) -> set[str]:
    """Returns the attribute names and global names that code mentions."""
    return {name for inner in nested_code(code) for name in inner.co_names}


def imported_texts(function: FunctionType) -> list[str]:
    """Returns the whole text of each of the user's files that a function imports as it runs, directly or not."""
    return [text for _, text in sorted(_imported(function).items()) if text is not None]


def imported_modules(function: FunctionType) -> list[str]:
    """Returns the top-level library modules that a function imports as it runs, directly or through the user's
    files."""
    return [name for name, text in _imported(function).items() if text is None and "." not in name]


def _imported(function: FunctionType) -> dict[str, str | None]:
    texts: dict[str, str | None] = {}
    waiting = [*_imports(function.__code__, function.__globals__.get("__package__"))]
    while waiting:
        if (name := waiting.pop()) in texts:
            continue
        if (file := _user_file(name)) is None:
            texts[name] = None
            continue
        linecache.checkcache(file)
        if compiled := _compiled("".join(linecache.getlines(file))):
            texts[name] = _spelled(compiled[0])
            waiting += _imports(compiled[1], name if Path(file).stem == "__init__" else name.rpartition(".")[0])
    return texts


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    for inner in nested_code(code):
        instructions = [each for each in dis.get_instructions(inner) if each.opname not in _WITHOUT_EFFECT]
        for level, members, module in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if module.opname == "IMPORT_NAME" and level.argval <= len(package.split(".") if package else ()):
                parts = resolve_name("." * level.argval + module.argval, package).split(".")
                yield from (".".join(parts[: count + 1]) for count in range(len(parts)))
                yield from (".".join([*parts, member]) for member in members.argval or ())


def _user_file(module: str) -> str | None:
    folders, file = sys.path, None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders, file = [*(spec.submodule_search_locations or ())], spec.origin
    return file if file and not is_library_file(file) else None


def definition_of(code: CodeType) -> _Definition | None:
    """Finds the syntax tree that `code` was compiled from, if its source file still has it."""
    linecache.checkcache(code.co_filename)
    compiled = _compiled("".join(linecache.getlines(code.co_filename)))
    if compiled is None or code not in nested_code(compiled[1]):
        return None  # The file may have been edited since it was run.
    nodes = [
        node
        for node in ast.walk(compiled[0])
        if isinstance(node, _Definition)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in [node, *getattr(node, "decorator_list", ())]) == code.co_firstlineno
    ]
    if len(nodes) > 1:
        nodes = [node for node in nodes if isinstance(node, ast.Lambda) and _holds(node.body, code)]
    return nodes[-1] if nodes else None  # The last of nested lambdas is the innermost.


def _holds(body: ast.expr, code: CodeType) -> bool:
    spans = [
        ((line, column), (last_line, end))
        for instruction in dis.get_instructions(code)
        if instruction.positions and instruction.opname != "RETURN_VALUE"
        for line, last_line, column, end in [instruction.positions]
        if end
    ]
    first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return bool(spans) and all(first <= start and end <= last for start, end in spans)


@lru_cache(32)
def _compiled(source: str) -> tuple[ast.Module, CodeType] | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave these warnings when it ran the file.
            return ast.parse(source), compile(source, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _spelled(node: object) -> str:
    """Spells out a syntax tree. Unlike `ast.dump`, it leaves out empty fields, of which each Python version adds
    some."""
    if isinstance(node, list):
        return f"[{','.join(_spelled(item) for item in node if not _does_nothing(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [(name, _spelled(value)) for name, value in ast.iter_fields(node) if name != "ctx" and value is not None]
    return f"{type(node).__name__}({','.join(f'{name}={text}' for name, text in fields if text != '[]')})"


def _does_nothing(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _bytecode(code: CodeType) -> str:
    instructions = list(dis.get_instructions(code))
    places, kept = {}, list[dis.Instruction]()
    for instruction in instructions:
        places[instruction.offset] = len(kept)
        if instruction.opname not in _WITHOUT_EFFECT:
            kept.append(instruction)
    steps = []
    for each in kept:
        if each.opcode in dis.hasconst:
            steps.append((each.opname, _constant(code.co_consts[each.arg or 0])))
        else:
            steps.append((each.opname, ascii(places[each.argval] if each.opcode in dis.hasjrel else each.argval)))
    handlers = [
        (places[entry.start], places.get(entry.end), places[entry.target])
        for entry in getattr(dis.Bytecode(code), "exception_entries", ())
    ]
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & _CALL_FLAGS)
    return ascii((counts, code.co_varnames, steps, handlers))


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return _bytecode(value)
    return ascii(sorted(map(ascii, value))) if isinstance(value, frozenset) else ascii(value)
