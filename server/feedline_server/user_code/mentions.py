"""What the text of users' code shows of the files and variables that it reads."""

import ast
import os
import re
from collections.abc import Iterator
from types import FunctionType, ModuleType

from feedline_server.user_code.code_text import definition_of, imported_texts, names_in_code
from feedline_server.user_code.libraries import is_library_function
from feedline_server.user_code.survey import Survey

_MOST_NAMES, _MOST_FOLDERS, _MOST_ABSENT, _LONGEST_PATH = 1000, 16, 64, 4096
_FILE_NAME = re.compile(r"\w\.\w{1,12}\Z")
_LOOK_UPS = frozenset({"exists", "isfile", "is_file"})
_WRITES = re.compile(r"write_(text|bytes)|save.*|touch|unlink|remove|mkdir|makedirs|FileHandler|imwrite|to_csv")
_READS = re.compile(r"open|load(?!s$).*|read_.*|imread|from_?(file|pretrained)|genfromtxt|listdir|glob|iterdir")
_VARIABLES = frozenset({"environ", "environb", "getenv", "expandvars"})


def named_files(survey: Survey) -> set[str]:
    """The files that it names and does not write. No watch sees native code read one, or Python ask whether one
    exists."""
    texts, written = list(survey.texts), set[str]()
    for node in _nodes(survey):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.append((node.value, node.value))
        elif isinstance(node, ast.Call) and _writes(node):
            for part in ast.walk(node):
                written.add(str(getattr(part, "value", "")) if isinstance(part, ast.Constant) else _last_name(part))
    texts = [(name, text) for name, text in texts if 0 < len(text) < _LONGEST_PATH][:_MOST_NAMES]
    folders = dict.fromkeys(["", *location_of(survey), *(t for _, t in texts if t.strip("./") and os.path.isdir(t))])
    names = {text for name, text in texts if written.isdisjoint([name, *re.findall(r"\w+", name)[-1:]])}
    paths = {
        os.path.join(folder, name) for folder in list(folders)[:_MOST_FOLDERS] for name in names if {*name} & {*"./"}
    }
    found = set(filter(os.path.isfile, paths))
    if any(_LOOK_UPS & names_in_code(function.__code__) for function in _users(survey)):
        found.update(sorted(path for path in paths if _FILE_NAME.search(path))[:_MOST_ABSENT])
    return {os.path.normpath(path) for path in found if not path.endswith(".py")}


def location_of(survey: Survey) -> list[str]:
    """The folders of those functions that may find files by `__file__`."""
    users = (function for function in _users(survey) if "__file__" in names_in_code(function.__code__))
    return sorted({os.path.dirname(os.path.abspath(function.__code__.co_filename)) for function in users})


def reads_only_inputs(survey: Survey) -> bool:
    """Whether it names no variable, and passes nothing but its own arguments to what looks like a reader of files."""
    for function in _users(survey):
        if _VARIABLES & names_in_code(function.__code__) or imported_texts(function):
            return False
        if (definition := definition_of(function.__code__)) is None:
            if any(map(_READS.fullmatch, names_in_code(function.__code__))):
                return False
            continue
        given = {each.arg for each in definition.args.args} - {"self"} if function is survey.functions[0] else set()
        given |= {_last_name(n.optional_vars) for n in ast.walk(definition) if isinstance(n, ast.withitem)}
        given |= {name for name, value in function.__globals__.items() if isinstance(value, ModuleType | type)}
        for call in (node for node in ast.walk(definition) if isinstance(node, ast.Call) and not _writes(node)):
            paths = [getattr(call.func, "value", None), *call.args[:1]]
            if _READS.fullmatch(_last_name(call.func)) and not all(_is_given(path, given) for path in paths):
                return False
    return True


def _is_given(node: ast.AST | None, given: set[str]) -> bool:
    match node:
        case ast.Name(name):
            return name in given
        case ast.Attribute(value):
            return _is_given(value, given)
        case ast.Call(function, [first, *_]) if _last_name(function) in ("str", "Path", "open", "fspath"):
            return _is_given(first, given)
        case ast.Constant("r" | "rb" | "rt") | None:
            return True
    return False


def _writes(call: ast.Call) -> bool:
    if (name := _last_name(call.func)) != "open":
        return _WRITES.fullmatch(name) is not None
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(isinstance(each, ast.Constant) and re.fullmatch("[wax][bt+]*", str(each.value)) for each in given)


def _last_name(node: ast.AST | None) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _users(survey: Survey) -> list[FunctionType]:
    return [function for function in survey.functions if not is_library_function(function)]


def _nodes(survey: Survey) -> Iterator[ast.AST]:
    for function in _users(survey):
        if (definition := definition_of(function.__code__)) is not None:
            yield from ast.walk(definition)
