"""Converts TensorFlow's tensors and types to those of fields, and its errors to what a user can act on."""

import re
import traceback
from typing import Any

import numpy as np

from feedline._protocol.schema import DTYPES
from feedline_server.core.nesting import BYTES, STR, Array, MisfitError
from feedline_server.core.samples import Field
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code.faults import summary_of
from feedline_server.user_code.libraries import is_library_file

Shape = tuple[int | None, ...]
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


def served_dtype(dtype: Any) -> np.dtype[Any]:
    if dtype.name == "string":
        return BYTES
    if dtype.name not in DTYPES:
        raise MisfitError(f"has the dtype {dtype.name}, which cannot be served; convert it, as with tf.cast")
    return DTYPES[dtype.name]


def tensor_dtype(dtype: np.dtype[Any]) -> Any:
    tf = import_tensorflow()
    return tf.string if dtype.kind in "US" else tf.as_dtype(dtype)


def static_shape(value: Any) -> Shape | None:
    """Returns the shape of a tensor or a spec, or None if even its rank is unknown."""
    return None if value.shape.rank is None else tuple(value.shape.as_list())


def dense(value: Any) -> Any:
    """Converts a value to a plain tensor that can be served. The gaps of a sparse tensor become zeros or empty text."""
    tf = import_tensorflow()
    if isinstance(value, tf.RaggedTensor):
        raise MisfitError("is a RaggedTensor; pad it with .to_tensor(), or give its values and row lengths as fields")
    if isinstance(value, tf.SparseTensor):
        value = tf.ensure_shape(tf.sparse.to_dense(tf.sparse.reorder(value)), value.shape)
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        raise MisfitError(f"is a {type(value).__name__.lstrip('_')}, which cannot be made a tensor") from None
    served_dtype(tensor.dtype)
    return tensor


def array_of(tensor: Any) -> Array:
    """Converts a tensor to an array. Numbers are not copied, so the array may be read-only."""
    return np.array(tensor.numpy(), object) if tensor.dtype.name == "string" else np.asarray(memoryview(tensor))


def decoded(name: str, field: Field, values: Array) -> Array:
    """Turns TensorFlow's bytes into `str`, if the field holds that."""
    if field.dtype != STR:
        return values
    try:
        return np.array([item.decode() for item in values.flat], object).reshape(values.shape)
    except UnicodeDecodeError:
        raise UnicodeError(f'"{name}" was text and is no longer UTF-8; return bytes under another name') from None


def short_summary(error: BaseException) -> str:
    """Returns an error's message on one line, without node names and stacks."""
    text = str(getattr(error, "message", None) or error)
    wraps_another = _PYTHON_TRACEBACK in text or "in user code:" in text
    text = re.split(rf"{re.escape(_PYTHON_TRACEBACK)}|\(1\) [A-Z_]+:|\d+ successful operations", text)[0]
    text = " ".join(_NOISE.sub("", text).split())
    whole = summary_of(Exception(text)).removeprefix("Exception")
    return whole.removeprefix(": ") if wraps_another and text else type(error).__name__ + whole


def tracing_failure(what: str, error: BaseException) -> str:
    return f"{what} failed{users_line(error)} while it was traced: {short_summary(error).rstrip('.')}"


def users_line(error: BaseException) -> str:
    """Returns " at file:line" for the innermost frame of the user's code, or nothing. AutoGraph runs a rewritten copy
    of the code, so the true places are also looked for in the message."""
    places = [(frame.filename, str(frame.lineno)) for frame in traceback.extract_tb(error.__traceback__)]
    for file, line in reversed([*places, *_FRAME.findall(str(error))]):
        if not is_library_file(file) and "__autograph_generated" not in file:
            return f" at {file}:{line}"
    return ""
