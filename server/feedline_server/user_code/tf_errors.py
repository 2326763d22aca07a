"""TensorFlow's errors, cut down to what a user can act on."""

import re
import traceback

from feedline_server.user_code.faults import summary_of
from feedline_server.user_code.libraries import is_library_file

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
_PYTHON_TRACEBACK = "Traceback (most recent call last)"
_NOISE = re.compile(
    r"Graph execution error:|in user code:"
    r"|Detected at node .*|<stack traces unavailable>"
    r'|^ *File ".*", line \d+.*(\n {4,}\S.*)?'
    r"|Error in user-defined function passed to \S+ transformation with iterator: \S+"
    r"|\[\[.*\]\]|\{\{.*?\}\}|\[Op:.*"
    r"|\d+ root error\(s\) found\.|\(0\) [A-Z_]+:",
    re.MULTILINE,
)


def short_summary(error: BaseException) -> str:
    """On one line, without node names and stacks."""
    text = str(getattr(error, "message", None) or error)
    wraps_another = _PYTHON_TRACEBACK in text or "in user code:" in text
    text = re.split(rf"{re.escape(_PYTHON_TRACEBACK)}|\(1\) [A-Z_]+:|\d+ successful operations", text)[0]
    text = " ".join(_NOISE.sub("", text).split())
    whole = summary_of(Exception(text)).removeprefix("Exception")
    return whole.removeprefix(": ") if wraps_another and text else type(error).__name__ + whole


def tracing_failure(what: str, error: BaseException) -> str:
    return f"{what} failed{users_line(error)} while it was traced: {short_summary(error).rstrip('.')}"


def users_line(error: BaseException) -> str:
    """` at file:line` of the innermost frame that is no library's, if there is one. AutoGraph runs a rewritten copy of
    the code, and gives the true places in the message."""
    places = [(frame.filename, str(frame.lineno)) for frame in traceback.extract_tb(error.__traceback__)]
    for file, line in reversed([*places, *_FRAME.findall(str(error))]):
        if not is_library_file(file) and "__autograph_generated" not in file:
            return f" at {file}:{line}"
    return ""
