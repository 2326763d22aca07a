"""Parses one line of JSON strictly, checks whether Arrow may read a block of lines, and turns an array into lines."""

import io
import json
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.tabular.chunks import MAX_NESTING, MAX_RECORD_BYTES
from feedline_server.sources.text.files import LONG_BYTES, TextFile, shown

TOO_DEEP = f"values are nested more than {MAX_NESTING} deep, which is the limit"
MAX_VALUES = 10_000_000
TOO_MANY = f"there are more than {MAX_VALUES:,} keys, values and lists, which is the limit for a row"
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+(")?', re.DOTALL)
# Matches up to a megabyte of a string, and ends neither within an escape nor within a character.
_STRING_PART = re.compile(
    rb"(?:[^\\]{1,1024}+[\x80-\xbf]{0,3}+|\\u[dD][89abAB]..\\u....|\\u....|\\.){1,1024}+", re.DOTALL
)
_COLON = re.compile(rb"\s*+:")
_LONG_STRING = 4096
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}\n'))
_NOT_COUNTED = bytes(set(range(256)) - set(b'"[{,:'))
_WINDOW_BYTES = 4 << 20
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_KINDS = {list: "a list", str: "text", bool: "a truth value", type(None): "null"}
_OPENING = re.compile(r"(?:\xef\xbb\xbf)?\s*+\[", re.ASCII)
_SPACE = re.compile(r"\s*+", re.ASCII)
_AFTER_ITEM = re.compile(r"\s*+(?:,|(?=\]))", re.ASCII)
_ITEM_DECODER = json.JSONDecoder(parse_int=len, parse_float=len)  # Only the end of each item is wanted.
_BLOCK_ITEMS = 1 << 18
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


def has_too_many_values(data: bytes) -> bool:
    """Returns whether one row passes the limit. Parsed, a value takes up to thirty times its text."""
    return len(data) > MAX_VALUES and len(_outside_strings(data, _NOT_COUNTED)) > MAX_VALUES


def _outside_strings(data: bytes, ignored: bytes) -> NDArray[np.uint8]:
    """Returns the bytes outside strings, other than the `ignored` ones."""
    found, quoted, carried = [np.empty(0, np.uint8)], False, b""
    for start in range(0, len(data), _WINDOW_BYTES):
        window = carried + data[start : start + _WINDOW_BYTES]
        if b"\\" in window:
            window = window.replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" * window.endswith(b"\\")
        signs = np.frombuffer(window.translate(None, ignored), np.uint8)
        quotes = signs == ord('"')
        inside = np.logical_xor.accumulate(np.append(quoted, quotes))
        found.append(signs[~inside[1:] & ~quotes])
        quoted = bool(inside[-1])
    return np.concatenate(found)


class LongStrings:
    """Keeps a line's long strings out of Python's parser, which would hold several copies at four bytes a letter."""

    def __init__(self) -> None:
        self._texts: dict[str, bytes] = {}

    def taken_out(self, line: bytes, where: str) -> bytes:
        """Returns the line with a token for each long value. Raises a BadSampleError if one is faulty."""

        def shortened(string: re.Match[bytes]) -> bytes:
            if string.end() - string.start() < _LONG_STRING or _COLON.match(line, string.end()):
                return string[0]
            if string.start(1) < 0:
                raise BadSampleError("truncated", f"{where}: not JSON: unterminated string")
            text = io.BytesIO()
            for part in _STRING_PART.finditer(line, string.start() + 1, string.start(1)):
                try:
                    text.write(json.loads(f'"{part[0].decode()}"').encode())
                except ValueError:
                    cause = f"{where}: not JSON in UTF-8: a string has a fault after byte {part.start()}"
                    raise BadSampleError("corrupt", cause) from None
            self._texts[token := f"(long text {uuid.uuid4().hex})"] = text.getvalue()
            return f'"{token}"'.encode()

        return _STRING.sub(shortened, line) if len(line) > LONG_BYTES else line

    def put_back(self, value: Any) -> Any:
        """Returns a parsed value with each token's text, as bytes of UTF-8."""
        if not self._texts:
            return value
        if isinstance(value, dict):
            return {key: self.put_back(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.put_back, value))
        return self._texts.pop(value, value)


def count_objects(block: bytes) -> tuple[int, int] | None:
    """Counts the lines that are not blank, and all objects. Returns None unless each line is one object, not too deep.

    Arrow goes by values and not by lines, so it would accept two objects on a line, or one object over two lines.
    """
    signs = _outside_strings(block, _NOT_STRUCTURE)
    if block.count(b"\n") != np.count_nonzero(signs == ord("\n")):
        return None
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
    return len(closing), int(np.count_nonzero(signs == ord("{")))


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
    # Each character stands for a byte of UTF-8, since one emoji would make a `str` four times as large.
    parts = (data.decode("latin-1") for data in text.parts(advance))
    rest, line, number, ended = "", 1, 1, False
    while not (opening := _OPENING.match(rest)):
        rest += next(parts)
    at = opening.end()
    while True:
        items, at, fault = _items(rest, at)
        line, rest, at = line + rest.count("\n", 0, at), rest[at:], 0
        while items:
            # A long item begins in an earlier part, so it is the first. It gets a block to itself.
            count = 1 if len(items[0]) > LONG_BYTES // 4 else _BLOCK_ITEMS
            blocks, items = [b"\n".join([*items[:count], b""])], items[count:] if count < len(items) else []
            first, number = number, number + blocks[0].count(b"\n")
            yield first, blocks.pop()
        if fault is None:
            break
        cause, cut = fault
        if ended or not cut:
            raise text.error(line, f"item {number}: {cause}" + ". The file may have been cut short" * cut)
        if len(rest) > MAX_RECORD_BYTES:
            raise text.error(line, f"item {number} is longer than the limit of {MAX_RECORD_BYTES:,} bytes")
        if has_too_many_values(rest.encode("latin-1")):
            raise text.error(line, f"item {number}: {TOO_MANY}")
        # Waiting for much more keeps the tries few when one item spans many parts.
        wanted = min(len(rest) + min(len(rest), LONG_BYTES // 2), MAX_RECORD_BYTES)
        while len(rest) <= wanted and not ended:
            ended = (part := next(parts, None)) is None
            rest += part or ""
    if any(part.strip(" \t\r\n\x1a") for part in chain([rest[1:]], parts)):
        raise text.error(line, "the JSON array ends here, but the file goes on. Save each array as a file of its own")


def _items(data: str, at: int) -> tuple[list[bytes], int, tuple[str, bool] | None]:
    """Returns the whole items, their end and, if the array goes on, the fault and whether more data may mend it."""
    items: list[bytes] = []
    while True:
        at = _SPACE.match(data, at).end()  # type: ignore[union-attr]
        if data.startswith("]", at):
            return items, at, None
        try:
            end = _ITEM_DECODER.raw_decode(data, at)[1]
        except json.JSONDecodeError as error:
            cut = error.pos > len(data) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
            return items, at, (f"not JSON: {error.msg.removesuffix(' at').lower()}", cut)
        except RecursionError:
            return items, at, (TOO_DEEP, False)
        if not (after := _AFTER_ITEM.match(data, end)):
            return items, at, ("no comma follows it", not data[end:].strip().strip(".eE+-"))
        items.append(data[at:end].replace("\n", " ").replace("\r", " ").encode("latin-1"))
        at = after.end()
