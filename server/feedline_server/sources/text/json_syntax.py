"""Parses one line of JSON strictly, checks whether Arrow may read a block of lines, and turns an array into lines."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.tabular.chunks import MAX_NESTING, MAX_RECORD_BYTES
from feedline_server.sources.text.files import TextFile, shown

TOO_DEEP = f"values are nested more than {MAX_NESTING} deep, which is the limit"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}\n'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_KINDS = {list: "a list", str: "text", bool: "a truth value", type(None): "null"}
_OPENING = re.compile(r"\ufeff?\s*+\[")
_SPACE = re.compile(r"\s*+")
_AFTER_ITEM = re.compile(r"\s*+(?:,|(?=\]))")
_ITEM_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)  # Only the end of each item is wanted.
_LONGEST_TOKEN = 16


def parse_line(line: bytes, where: str) -> dict[str, Any]:
    """Returns the object on a line. Raises a BadSampleError, or a RecursionError if it is nested far too deeply."""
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
    """Returns how many lines are not blank, or None unless each holds one object within the limit on nesting.

    Arrow goes by values and not by lines, so it would accept two objects on a line, or one object over two lines.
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


def item_blocks(text: TextFile, advance: Callable[[int], None]) -> Iterator[tuple[int, bytes]]:
    """Yields an array's items as blocks of lines, each with the number of its first item.

    Faulty JSON hides where the items end, so it is refused and does not become a bad sample.
    """
    parts = text.characters(advance)
    rest, line, number, ended = "", 1, 1, False
    while not (opening := _OPENING.match(rest)):
        rest += next(parts)
    at = opening.end()
    while True:
        items, at, fault = _items(rest, at)
        if items:
            yield number, "\n".join([*items, ""]).encode(errors="surrogateescape")
        number, line, rest, at = number + len(items), line + rest.count("\n", 0, at), rest[at:], 0
        if fault is None:
            break
        cause, cut = fault
        if ended or not cut:
            raise text.error(line, f"item {number}: {cause}" + ". The file may have been cut short" * cut)
        if len(rest) > MAX_RECORD_BYTES:
            raise text.error(line, f"item {number} is longer than the limit of {MAX_RECORD_BYTES:,} bytes")
        # Waiting for twice as much keeps the time linear when one item spans many parts.
        wanted = min(2 * len(rest), MAX_RECORD_BYTES)
        while len(rest) <= wanted and not ended:
            ended = (part := next(parts, None)) is None
            rest += part or ""
    if any(part.strip(" \t\r\n\x1a") for part in chain([rest[1:]], parts)):
        raise text.error(line, "the JSON array ends here, but the file goes on. Save each array as a file of its own")


def _items(data: str, at: int) -> tuple[list[str], int, tuple[str, bool] | None]:
    """Returns the whole items, their end and, if the array goes on, the fault and whether more data may mend it."""
    items: list[str] = []
    while True:
        at = _SPACE.match(data, at).end()  # type: ignore[union-attr]
        if data.startswith("]", at):
            return items, at, None
        try:
            _, end = _ITEM_DECODER.raw_decode(data, at)
        except json.JSONDecodeError as error:
            cut = error.pos > len(data) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
            return items, at, (f"not JSON: {error.msg.removesuffix(' at').lower()}", cut)
        except RecursionError:
            return items, at, (TOO_DEEP, False)
        if not (after := _AFTER_ITEM.match(data, end)):
            return items, at, ("no comma follows it", not data[end:].strip().strip(".eE+-"))
        items.append(data[at:end].replace("\n", " ").replace("\r", " "))
        at = after.end()
