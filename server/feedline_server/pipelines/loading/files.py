"""Reads pipeline files in YAML and in Python, and validates the pipelines that they define."""

import re
import traceback
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from feedline._protocol.arguments import unknown
from feedline_server.core.definition import build, explain
from feedline_server.core.errors import PipelineError
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources.folders.splits import role_of
from feedline_server.user_code.home import run_file

VERSION = 1
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}


class _StrictYamlLoader(yaml.SafeLoader):
    """Avoids the surprises of YAML 1.1: `no`, `007` and `2024_01` are text, and a key cannot be given twice."""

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
    """Returns what a YAML file has under `pipelines`."""
    content = path.read_bytes()
    try:
        documents = [document for document in yaml.load_all(content, _StrictYamlLoader) if document is not None]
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


def read_python(file: str, text: bytes) -> object:
    """Runs a pipeline file in Python, and returns its variable `pipelines`."""
    try:
        module = run_file(file, text)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        line, what = lines[-1] if lines else None, f"{type(error).__name__}: {error}"
        if isinstance(error, ValidationError):
            what = explain(error, error.title)
        elif isinstance(error, SyntaxError) and not lines:
            line, what = error.lineno, f"{type(error).__name__}: {error.msg}"
        raise PipelineError(f"line {line}: {what}" if line else what) from None
    if not hasattr(module, "pipelines"):
        raise PipelineError('the file must define a dict `pipelines`, such as {"train": fs.Pipeline(...)}')
    return module.pipelines


def validate(pipelines: object) -> dict[str, Pipeline]:
    """Checks a set of pipelines, whether it was read from a file or passed in."""
    if not isinstance(pipelines, Mapping) or not pipelines:
        raise PipelineError("`pipelines` must map at least one name, such as train, to a pipeline")
    valid = {}
    for key, value in pipelines.items():
        name = str(key)
        if not (0 < len(name) <= 200 and name.isprintable()) or name in valid:
            raise PipelineError(
                f"{name!r} cannot name a pipeline: use 1 to 200 printable characters, and each name once"
            )
        try:
            valid[name] = build(Pipeline, _as_meant(value) if isinstance(value, Mapping) else value)
        except ValidationError as error:
            raise PipelineError(explain(error, name)) from None
        except ValueError as error:
            raise PipelineError(f"{name}: {error}") from None
    return {name: _with_shuffle(pipeline, name) for name, pipeline in valid.items()}


def _with_shuffle(pipeline: Pipeline, name: str) -> Pipeline:
    if pipeline.shuffle is not None:
        return pipeline
    has_weights = pipeline.sampling is not None or pipeline.source.is_weighted  # Weights need a shuffle.
    return replace(pipeline, shuffle=has_weights or role_of(name) != "held out")


def _as_meant(options: Mapping[str, object]) -> Mapping[str, object]:
    """Adjusts the YAML form, where `labels: null` means no labels and not the default, and `steps:` may be empty."""
    for name in ("type", "path", "classes", "classes_from", "dtypes", "defaults", "missing"):
        if name in options:
            raise ValueError(f'"{name}" is an option of the source, so it belongs under `source:`')
    lists = ("labels", "steps", "batch_steps")
    return {name: [] if value is None and name in lists else value for name, value in options.items()}
