"""Finds out which pipelines a path stands for: a YAML file, a Python file, or the data itself."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from feedline_server.errors import PipelineError
from feedline_server.loading.inference import infer_pipelines
from feedline_server.loading.python_file import read_python
from feedline_server.loading.validation import validate
from feedline_server.loading.yaml_file import read_yaml
from feedline_server.pipeline import Pipeline

Pipelines: TypeAlias = Mapping[str, Pipeline] | str | os.PathLike[str]


def load(pipelines: Pipelines, labels: str | None = None) -> tuple[dict[str, Pipeline], Path]:
    """The definitions, and the folder that their relative paths start from."""
    misplaced = PipelineError("--labels is for data without a pipeline file. Set `labels` in each pipeline instead")
    if not isinstance(pipelines, str | os.PathLike):
        if labels is not None:
            raise misplaced
        return validate(pipelines), Path()
    path = Path(os.path.expanduser(pipelines))
    read = {".yaml": read_yaml, ".yml": read_yaml, ".py": read_python}.get(path.suffix.lower())
    if read is None or path.is_dir():
        return infer_pipelines(path, labels), Path()
    if labels is not None:
        raise misplaced
    try:
        return validate(read(path)), path.parent
    except PipelineError as error:
        raise PipelineError(f"{path}: {error}") from None
    except OSError as error:
        raise PipelineError(f"{path}: {error.strerror}") from None
