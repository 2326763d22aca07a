"""Lets a worker process find a user's function, by running the file that defines its pipeline."""

import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A file run under this name skips its `__main__` block, which may start a server.
MODULE_NAME = "__feedline_pipelines__"
IN_WORKER = "_FEEDLINE_WORKER"  # This variable is set in the environment of worker processes.


@dataclass(frozen=True)
class FunctionLocation:
    """Locates the function of source number `part` of `variable[pipeline]` in a file.

    It holds the file's text from start-up, since a worker may start hours later.
    """

    file: str
    text: bytes
    variable: str
    is_pipeline_file: bool
    """False if the file is a program that embeds the server."""
    pipeline: str = ""
    part: int = 0

    def find(self) -> Any:
        pipelines = getattr(run_file(self.file, self.text), self.variable)
        pipeline = {str(name): pipeline for name, pipeline in pipelines.items()}[self.pipeline]
        return (pipeline["source"] if isinstance(pipeline, Mapping) else pipeline.source).parts()[self.part].function


def run_file(file: str, text: bytes) -> types.ModuleType:
    """Runs a file as a module. As with a script, the modules beside it can be imported."""
    module = sys.modules[MODULE_NAME] = types.ModuleType(MODULE_NAME)
    module.__file__ = file
    if (folder := str(Path(file).parent)) not in sys.path:
        sys.path.insert(0, folder)
    exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    return module
