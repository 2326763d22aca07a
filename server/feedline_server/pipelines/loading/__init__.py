"""Finds out which pipelines a path stands for: a YAML file, a Python file, or the data itself."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from feedline_server.core.errors import PipelineError, StorageError
from feedline_server.pipelines.loading.files import read_python, read_yaml, validate
from feedline_server.pipelines.loading.inference import infer_pipelines
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.storage import ObjectPath, place_of, remembering
from feedline_server.user_code.home import FunctionLocation

Pipelines: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
"""A `Pipeline` or a `tf.data.Dataset` for each name, or a path."""
_PIPELINE_FILES = (".yaml", ".yml", ".py")


@dataclass(frozen=True)
class PipelineDefinitions:
    """The definitions of a set of pipelines, and where they came from."""

    definitions: dict[str, Pipeline]
    folder: Path = field(default_factory=Path)
    """The folder that relative paths start from."""
    home: FunctionLocation | None = None
    """The Python file that defines the pipelines, if there is one."""


def load(pipelines: Pipelines, labels: str | None = None) -> PipelineDefinitions:
    misplaced = PipelineError("--labels is for data without a pipeline file. Set `labels` in each pipeline instead")
    if not isinstance(pipelines, str | os.PathLike):
        if labels is not None:
            raise misplaced
        return PipelineDefinitions(validate(pipelines), home=_program_of(pipelines))
    try:
        path = place_of(os.path.expanduser(pipelines))
    except ValueError as error:
        raise PipelineError(str(error)) from None
    if isinstance(path, ObjectPath):
        return PipelineDefinitions(_infer_in_bucket(path, labels))
    if path.suffix.lower() not in _PIPELINE_FILES or path.is_dir():
        return PipelineDefinitions(infer_pipelines(path, labels))
    if labels is not None:
        raise misplaced
    try:
        if path.suffix.lower() != ".py":
            return PipelineDefinitions(validate(read_yaml(path)), path.parent)
        home = FunctionLocation(str(path.absolute()), path.read_bytes(), "pipelines", is_pipeline_file=True)
        return PipelineDefinitions(validate(read_python(home.file, home.text)), path.parent, home)
    except PipelineError as error:
        raise PipelineError(f"{path}: {error}") from None
    except OSError as error:
        raise PipelineError(f"{path}: {error.strerror}") from None


def _infer_in_bucket(path: ObjectPath, labels: str | None) -> dict[str, Pipeline]:
    if path.suffix.lower() in _PIPELINE_FILES and path.parents:
        raise PipelineError(f"{path}: a pipeline file must be local. Copy it here; its sources may lie in a bucket")
    try:
        with remembering():
            return infer_pipelines(path, labels)
    except StorageError as error:
        raise PipelineError(str(error)) from None


def _program_of(pipelines: object) -> FunctionLocation | None:
    """Returns the running script, if it has these pipelines in a variable."""
    names = vars(sys.modules["__main__"])
    variable, file = next((name for name, value in names.items() if value is pipelines), None), names.get("__file__")
    if variable is None or file is None or not os.path.isfile(file):
        return None
    return FunctionLocation(os.path.abspath(file), Path(file).read_bytes(), variable, is_pipeline_file=False)
