"""Lets a worker process find a user's function, by running the file that defines its pipeline."""

import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A file run under this name skips its `__main__` block, which may start a server.
MODULE_NAME = "__feedline_pipelines__"
IN_WORKER = "_FEEDLINE_WORKER"  # This variable is set in the environment of worker processes.


@dataclass(frozen=True)
class FunctionLocation:
    """Locates function number `part` of `variable[pipeline]` in a file.

    It holds the file's text from start-up, since a worker may start hours later.
    """

    file: str
    text: bytes
    variable: str
    is_pipeline_file: bool
    """False if the file is a program that embeds the server."""
    pipeline: str = ""
    part: int = 0

    @property
    def may_run_again(self) -> bool:
        """A program without a guard would repeat all that it does, in each worker."""
        return self.is_pipeline_file or re.search(rb"^if\b.*__name__", self.text, re.MULTILINE) is not None

    def functions(self) -> dict[str, list[Callable[..., Any]]]:
        """Runs the file, and returns the functions of each of its pipelines."""
        pipelines = getattr(run_file(self.file, self.text), self.variable)
        return {str(name): functions_in(pipeline) for name, pipeline in pipelines.items()}


def functions_in(pipeline: Any) -> list[Callable[..., Any]]:
    """Lists the functions of a pipeline's sources and steps. The pipeline may still be a dict of its options."""
    options = pipeline if isinstance(pipeline, Mapping) else vars(pipeline)
    parts = [*getattr(options.get("source"), "parts", list)(), *_flattened(options.get("steps") or ())]
    return [part.function for part in parts if hasattr(part, "function")]


def _flattened(steps: Iterable[Any]) -> Iterator[Any]:
    for step in steps:
        yield step
        for view in getattr(step, "entries", ()):
            yield from _flattened(view.steps)


def run_file(file: str, text: bytes) -> types.ModuleType:
    """Runs a file as a module. As with a script, the modules beside it can be imported."""
    module = sys.modules[MODULE_NAME] = types.ModuleType(MODULE_NAME)
    module.__file__ = file
    if (folder := str(Path(file).parent)) not in sys.path:
        sys.path.insert(0, folder)
    exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    return module
