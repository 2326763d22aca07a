"""Reads pipeline files in YAML and in Python, and validates the pipelines that they define."""

import re
import traceback
from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from feedline._protocol.arguments import unknown
from feedline_server.core.definition import build, explain
from feedline_server.core.errors import PipelineError
from feedline_server.host.tensorflow import is_dataset
from feedline_server.pipelines.loading.tf_data import pipeline_of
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
_MAX_DEPTH = 100
_MAX_GROWTH = 1000
_MAX_ADDED_CHARACTERS = 100_000_000


class _StrictYamlLoader(yaml.SafeLoader):
    """Avoids the surprises of YAML 1.1: `no`, `007` and `2024_01` are text, and a key cannot be given twice.

    It measures what aliases stand for as it meets them, since merging and validating go through every copy.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + name, re.compile(rf"({pattern})\Z")) for name, pattern in _SCALARS.items()]
    }

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._room = min(_MAX_GROWTH * len(content), _MAX_ADDED_CHARACTERS)
        self._added = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}  # Each finished node's characters and depth, written out.

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        assert node is not None
        problem = None
        if not isinstance(event, yaml.AliasEvent):
            self._sizes[node] = self._measure(node)
            if self._sizes[node][1] > _MAX_DEPTH:
                problem = f"values are nested more than {_MAX_DEPTH} deep, which is the limit"
        elif node not in self._sizes:
            problem = f"the alias *{event.anchor} lies within its own anchor, so it would never end"
        else:
            self._added += self._sizes[node][0]
            if self._added > self._room:
                problem = (
                    f"the aliases up to *{event.anchor} stand for more than {self._room:,} characters, which is the "
                    "limit for a file of this size. Nest fewer aliases within anchors"
                )
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return node

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 0
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes = [self._sizes[child] for child in children]
        return 1 + sum(size for size, _ in sizes), 1 + max((depth for _, depth in sizes), default=0)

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
    pipelines = {"train": pipelines} if is_dataset(pipelines) else pipelines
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
            value = pipeline_of(value) if is_dataset(value) else value
            valid[name] = build(Pipeline, _as_meant(value) if isinstance(value, Mapping) else value)
        except ValidationError as error:
            raise PipelineError(explain(error, name)) from None
        except (PipelineError, ValueError) as error:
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
