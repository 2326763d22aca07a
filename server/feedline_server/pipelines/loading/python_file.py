"""Runs a pipeline file in Python."""

import traceback

from pydantic import ValidationError

from feedline_server.core.definition import explain
from feedline_server.core.errors import PipelineError
from feedline_server.user_code.home import run_file


def read_python(file: str, text: bytes) -> object:
    """The file's variable `pipelines`."""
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
