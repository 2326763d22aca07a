"""Reads a pipeline file in YAML."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from feedline._protocol.arguments import unknown
from feedline_server.core.errors import PipelineError

VERSION = 1
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """Without the surprises of YAML 1.1: `no`, `007` and `2024_01` are text, and a key cannot be given twice."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + name, re.compile(rf"({pattern})\Z")) for name, pattern in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f'"{key.value}" is given twice', problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> object:
    """What the file has under `pipelines`."""
    content = path.read_bytes()
    try:
        documents = [document for document in yaml.load_all(content, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if r"'\t'" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}".encode() in content:
            hint = "; the file has no-break spaces, as text copied from a web page does, so replace those"
        context = f" ({error.context})" if error.context and not hint else ""
        raise PipelineError(f"{line}{error.problem}{context}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise PipelineError(f"unreadable text at offset {error.position}; save the file as UTF-8") from None
    except (LookupError, RecursionError, ValueError) as error:
        raise PipelineError(f"not valid YAML: {error}") from None

    if len(documents) != 1 or not isinstance(document := documents[0], dict):
        raise PipelineError("expected a line `pipelines:` with the pipelines under it, once")
    if (version := document.get("version", VERSION)) not in (VERSION, str(VERSION)):
        raise PipelineError(f"the file has format version {version!r}, and this Feedline reads version {VERSION}")
    for key in document:
        if key not in ("pipelines", "version") and not str(key).startswith("x-"):  # x- keys are a place for anchors.
            raise PipelineError(unknown("key", key, ["pipelines", "version"]))
    return document.get("pipelines")
