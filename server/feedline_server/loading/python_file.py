"""Runs a pipeline file in Python."""

import sys
import traceback
import types
from pathlib import Path

from pydantic import ValidationError

from feedline_server.definition import explain
from feedline_server.errors import PipelineError

MODULE_NAME = "__feedline_pipelines__"  # Not __main__, so that a file that can also serve itself does not.


def read_python(path: Path) -> object:
    """The file's variable `pipelines`. As in a script, the modules beside it can be imported."""
    file = str(path.absolute())
    source = path.read_bytes()
    module = sys.modules[MODULE_NAME] = types.ModuleType(MODULE_NAME)
    module.__file__ = file
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.insert(0, folder)
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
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
