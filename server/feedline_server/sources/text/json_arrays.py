"""A JSON array, as lines with one item each."""

import json
import re
from collections.abc import Iterator
from itertools import chain

from feedline_server.host.progress import Advance
from feedline_server.sources.tabular.chunks import MAX_RECORD_BYTES
from feedline_server.sources.text.files import TextFile
from feedline_server.sources.text.json_types import TOO_DEEP

_OPENING = re.compile(r"\ufeff?\s*+\[")
_SPACE = re.compile(r"\s*+")
_AFTER_ITEM = re.compile(r"\s*+(?:,|(?=\]))")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)  # Only the end of each item is wanted.
_LONGEST_TOKEN = 16


def item_blocks(text: TextFile, advance: Advance) -> Iterator[tuple[int, bytes]]:
    """Blocks of lines, each with the number of its first item. Faulty JSON hides where items end, so is refused."""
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
    """The whole items and their end. If the array goes on, also the fault there and whether more data may mend it."""
    items: list[str] = []
    while True:
        at = _SPACE.match(data, at).end()  # type: ignore[union-attr]
        if data.startswith("]", at):
            return items, at, None
        try:
            _, end = _DECODER.raw_decode(data, at)
        except json.JSONDecodeError as error:
            cut = error.pos > len(data) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
            return items, at, (f"not JSON: {error.msg.removesuffix(' at').lower()}", cut)
        except RecursionError:
            return items, at, (TOO_DEEP, False)
        if not (after := _AFTER_ITEM.match(data, end)):
            return items, at, ("no comma follows it", not data[end:].strip().strip(".eE+-"))
        items.append(data[at:end].replace("\n", " ").replace("\r", " "))
        at = after.end()
