"""One line of JSON, read strictly, and whether a block of them is safe to give to Arrow."""

import json
import re
from collections import Counter
from typing import Any

import numpy as np

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.tabular.chunks import MAX_NESTING
from feedline_server.sources.text.files import shown

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}\n'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_KINDS = {list: "a list", str: "text", bool: "a truth value", type(None): "null"}


def parse_line(line: bytes, where: str) -> dict[str, Any]:
    """Raises BadSampleError, or RecursionError if the line is nested far too deeply."""
    try:
        text = line.decode()
        record = _DECODER.decode(text)
        if _SURROGATE.search(text):
            json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = f"{where}: not JSON: {error.msg.removesuffix(' at').lower()} at column {error.colno}"
        raise BadSampleError("truncated" if cut else "corrupt", cause) from None
    except UnicodeDecodeError:
        raise BadSampleError("corrupt", f"{where}: not UTF-8; if the file is not, set `encoding:`") from None
    except UnicodeEncodeError:
        raise BadSampleError("corrupt", f"{where}: an escape stands for half a character") from None
    except ValueError as error:
        raise BadSampleError("corrupt", f"{where}: {error}") from None
    if not isinstance(record, dict):
        raise BadSampleError("corrupt", f"{where}: {_KINDS.get(type(record), 'a number')}, not an object")
    return record


def count_objects(block: bytes) -> int | None:
    """How many lines hold something, if each holds one object within the limit on nesting.

    Arrow goes by values and not by lines, so it would take two objects on a line, or one over two lines.
    """
    if b"\\" in block:
        block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
    signs = np.frombuffer(block.translate(None, _NOT_STRUCTURE), np.uint8)
    quoted = np.logical_xor.accumulate(signs == ord('"'))
    if quoted[signs == ord("\n")].any():
        return None
    signs = signs[~quoted & (signs != ord('"'))]
    depth = np.cumsum(_STEPS[signs], dtype=np.int32)
    ends = signs == ord("\n")
    if not len(signs) or not ends[-1] or depth[ends].any() or depth.min() < 0 or depth.max() > MAX_NESTING:
        return None
    closing = np.flatnonzero((depth == 0) & ~ends)
    if (signs[closing] != ord("}")).any() or not ends[closing + 1].all():
        return None
    # Some versions of Arrow take a line of null for a row, and others crash on it.
    if b"null" in block and (block.lstrip().startswith(b"null") or re.search(rb"\n\s*+null", block)):
        return None
    return len(closing)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {shown(key)} is there twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
