"""Where the records of a CSV file begin and end.

Arrow can only skip a bad row or fail on it, knows no line numbers, accepts an unclosed quote and cannot tell padding
from quoted spaces. So records are found here first, with array operations, and Arrow gets only sound ones.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.host.progress import Advance
from feedline_server.sources.tabular.chunks import MAX_RECORD_BYTES
from feedline_server.sources.text.files import TextFile, count_lines, shown

Positions = NDArray[np.intp]
Bytes = NDArray[np.uint8]
_LF, _CR = b"\n\r"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    """A space stands for any run of spaces and tabs."""
    quote: str

    @property
    def blanks(self) -> str:
        return " " if self.delimiter == "\t" else " \t"


@dataclass(frozen=True)
class Records:
    """Whole records without padding round their cells. The other arrays have an entry for each."""

    data: Bytes
    starts: Positions
    sizes: Positions
    """With the line end."""
    lines: Positions
    widths: Positions
    """How many cells."""
    blank: NDArray[np.bool_]
    """Whether there is nothing but delimiters."""

    def begin_with(self, prefix: bytes) -> NDArray[np.bool_]:
        found = self.sizes > len(prefix)
        for offset, byte in enumerate(prefix):
            found &= self.data.take(self.starts + offset, mode="clip") == byte
        return found

    def only(self, wanted: NDArray[np.bool_]) -> Bytes:
        return self.data if wanted.all() else self.data[np.repeat(wanted, self.sizes)]


def read_records(text: TextFile, dialect: Dialect, first_line: int, advance: Advance) -> Iterator[Records]:
    pending: list[bytes] = []
    line, size, tried = first_line, 0, 0
    for block_line, block in text.blocks(advance):
        if block_line < first_line:
            block = b"".join(block.splitlines(keepends=True)[first_line - block_line :])
        check_text(text, max(block_line, first_line), block)
        pending.append(block)
        size += len(block)
        # Waiting for twice as much keeps the time linear when one cell spans many blocks.
        if size > min(2 * tried, MAX_RECORD_BYTES):
            records, line, rest = _split(text, dialect, line, b"".join(pending))
            pending, size, tried = [rest] if rest else [], len(rest), len(rest)
            if size > MAX_RECORD_BYTES:
                raise text.error(line, f"a quote in this row is not closed within {MAX_RECORD_BYTES:,} bytes")
            if records:
                yield records
    if size:
        records, line, rest = _split(text, dialect, line, b"".join(pending))
        if rest:
            raise _unclosed(text, line, rest, int(_quotes(text, dialect, line, rest)[-1]))
        if records:
            yield records


def blank_line_within(text: TextFile, dialect: Dialect, first_line: int) -> int | None:
    """The first blank line that has rows below it. Those that a CR too many makes of each line end do not count."""
    found, after_cr = None, False
    for records in read_records(text, dialect, first_line, lambda _: None):
        ends_in_cr = records.data[records.starts + records.sizes - 1] == _CR
        doubled = np.append(after_cr, ends_in_cr[:-1]) & ~ends_in_cr
        blank, filled = records.lines[records.blank & ~doubled], records.lines[~records.blank]
        found, after_cr = found or (int(blank[0]) if len(blank) else None), ends_in_cr[-1]
        if found and len(filled) and filled[-1] > found:
            return found
    return None


def check_text(text: TextFile, line: int, block: bytes) -> None:
    if (at := block.find(b"\0")) >= 0:
        raise text.error(
            line + count_lines(block[:at]),
            "there is a NUL byte, so the file is damaged or is not text. A workbook must be saved as CSV first, and "
            "an archive other than gzip unpacked",
        )
    try:
        if not block.isascii():
            block.decode()
    except UnicodeDecodeError as error:
        line += count_lines(block[: error.start])
        raise text.error(
            line,
            f"the byte 0x{block[error.start]:02X} is not UTF-8. Set `encoding:` to the file's own, such as cp1250, "
            "cp1251, cp1252 or shift_jis; or repair the line, if the rest is UTF-8",
        ) from None


def _split(text: TextFile, dialect: Dialect, line: int, block: bytes) -> tuple[Records | None, int, bytes]:
    """The whole records in a block, the line after them, and what is left."""
    quotes = _quotes(text, dialect, line, block)
    data = np.frombuffer(block, np.uint8)
    is_end = data == _LF
    if b"\r" in block:
        is_end[:-1] |= (data[:-1] == _CR) & ~is_end[1:]
        is_end[-1] = True
    line_ends = np.flatnonzero(is_end)
    last_lines = np.flatnonzero(_outside(quotes, line_ends))
    if not len(last_lines):
        return None, line, block
    ends = line_ends[last_lines] + 1
    data, rest = data[: ends[-1]], block[ends[-1] :]
    if any(blank.encode() in block for blank in dialect.blanks):
        padding = _padding(data, dialect, quotes)
        data = np.delete(data, padding)
        ends, quotes = ends - padding.searchsorted(ends), quotes - padding.searchsorted(quotes)
    if dialect.delimiter == " ":
        tabs = np.flatnonzero(data == ord("\t"))
        data = data.copy()
        data[tabs[_outside(quotes, tabs)]] = ord(" ")
    delimiters = np.flatnonzero(data == ord(dialect.delimiter))
    if len(quotes):
        delimiters = delimiters[_outside(quotes, delimiters)]
    widths = np.diff(delimiters.searchsorted(ends), prepend=0) + 1
    sizes = np.diff(ends, prepend=0)
    crlf = (sizes > 1) & (data.take(ends - 2, mode="clip") == _CR)
    lines = line + np.concatenate([[0], last_lines + 1])
    return Records(data, ends - sizes, sizes, lines[:-1], widths, sizes - crlf == widths), int(lines[-1]), rest


def _outside(quotes: Positions, positions: Positions) -> NDArray[np.bool_]:
    return np.asarray(quotes.searchsorted(positions) & 1 == 0)


def _among(data: Bytes, characters: str) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.logical_or.reduce([data == byte for byte in characters.encode()])
    return found


def _quotes(text: TextFile, dialect: Dialect, line: int, block: bytes) -> Positions:
    """The quotes that open and close cells, in turn. Their number is odd if the last is still open."""
    quote = dialect.quote.encode()
    if not quote or quote not in block:
        return np.empty(0, np.intp)
    data = np.frombuffer(block, np.uint8)
    quotes = np.flatnonzero(data == ord(quote))
    # A doubled quote reads as one that closes and one that opens. Index -1 is the block's final line end.
    edges = dialect.delimiter + dialect.quote + "\r\n"
    if _among(data[quotes[0::2] - 1], edges).all() and _among(data[quotes[1::2] + 1], edges).all():
        return quotes
    # Some quotes follow padding, or lie within a cell as in 5" nail.
    q, ends = re.escape(dialect.quote), re.escape(dialect.delimiter) + r"\r\n"
    ends, pad = (ends + r"\t", "") if dialect.delimiter == " " else (ends, f"[{dialect.blanks}]*+")
    cell = rf"(?<![^{ends}]){pad}({q})(?:[^{q}]++|{q}{q})*+(?:({q}){pad}([^{ends}])?)?"
    found = []
    for match in re.finditer(cell.encode(), block):
        if match[3]:
            raise _unclosed(text, line, block, match.start(1))
        found += [match.start(1), match.start(2)] if match[2] else [match.start(1)]
    return np.array(found, np.intp)


def _unclosed(text: TextFile, line: int, block: bytes, at: int) -> PipelineError:
    quote = block[at : at + 1]
    # Step back over doubled quotes, to the one that opened the cell.
    while at > 0 and block[at - 1 : at] == quote and (before := block.rfind(quote, 0, at - 1)) >= 0:
        at = before
    cell = block[at + 1 : at + 200].splitlines()[0].decode(errors="ignore")
    return text.error(
        line + count_lines(block[:at]),
        f"the quote before {shown(cell)} is not closed at the end of a cell. Close it, and write each quote within "
        'the cell twice; or set `quote: ""` if quotes are ordinary characters in this file',
    )


def _padding(data: Bytes, dialect: Dialect, quotes: Positions) -> Positions:
    """The blanks that lie round cells."""
    blanks = np.flatnonzero(_among(data, dialect.blanks))
    firsts = np.flatnonzero(np.diff(blanks, prepend=-2) > 1)
    lengths = np.diff(firsts, append=len(blanks))
    starts = blanks[firsts]
    edges = dialect.delimiter + "\r\n"
    outside = _outside(quotes, starts)
    at_edge = _among(data[starts - 1], edges) | _among(data[starts + lengths], edges)
    if dialect.delimiter != " ":
        return blanks[np.repeat(outside & at_edge, lengths)]
    unwanted = np.repeat(outside, lengths)
    unwanted[firsts[~at_edge]] = False
    return blanks[unwanted]
