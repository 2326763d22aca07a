"""Reads the members whose extension gives them a type. Each function raises BadSampleError, with the cause alone."""

import io
import json
import math
import re
import tokenize
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError

NUMBER_EXTENSIONS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_WHOLE_NUMBER = re.compile(r"[+-]?0*[0-9]{1,19}")
_NPY_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
_NPY_ERRORS = (ValueError, KeyError, TypeError, IndexError, SyntaxError, RecursionError, tokenize.TokenError)
_MAX_EMPTY_ROWS = 1 << 16


def read_text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadSampleError("corrupt", f"is not UTF-8 text (at byte {error.start})") from None


def read_number(data: bytes) -> int:
    text = read_text(data).strip()
    if len(text) > 64 or not _WHOLE_NUMBER.fullmatch(text) or not -(2**63) <= int(text) < 2**63:
        raise BadSampleError("corrupt" if text else "empty", f"holds {text[:40]!r}, not a whole number of 64 bits")
    return int(text)


def read_array(data: bytes) -> NDArray[Any]:
    """Unlike numpy.load, this allocates nothing on the header's word."""
    file = io.BytesIO(data)
    try:
        with warnings.catch_warnings(action="ignore"):  # About files from Python 2, which are read rightly.
            shape, fortran, dtype = _NPY_HEADERS[np.lib.format.read_magic(file)](file)
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise BadSampleError("unsupported", f"is an array of {dtype}, not of plain numbers")
        if min(shape, default=0) < 0 or (0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY_ROWS):
            raise BadSampleError("corrupt", f"claims the shape {shape}")
        if math.prod(shape) * dtype.itemsize > len(data) - file.tell():
            raise BadSampleError("truncated", f"is too short for its shape, {shape}")
        values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
        return values.astype(dtype.newbyteorder("="), copy=False).reshape(shape, order="F" if fortran else "C")
    except _NPY_ERRORS:
        raise BadSampleError("corrupt", "is not a NumPy array file") from None


def read_json_keys(text: str, keys: Sequence[str]) -> dict[str, Any]:
    """The values of those `keys` that the document has. In a key, a dot may lead into a nested object."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadSampleError("corrupt", f"is not JSON: {error}") from None
    return {key: value for key in keys if (value := _look_up(document, key)) is not None}


def _look_up(document: object, key: str) -> object:
    if not isinstance(document, dict):
        return None
    outer, dot, inner = key.partition(".")
    return document.get(key) if key in document or not dot else _look_up(document.get(outer), inner)


READERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(NUMBER_EXTENSIONS, read_number),
    **dict.fromkeys(("txt", "text", "transcript", "json", "jsn"), read_text),
    "npy": read_array,
}
