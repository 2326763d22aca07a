"""Splits CSV text into records and cells. Only this module knows how cells are quoted.

Arrow can only skip a bad row or fail on it, knows no line numbers, accepts an unclosed quote and cannot tell padding
from quoted spaces. Records are therefore found here, with array operations, and Arrow converts only the sound ones.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.chunks import MAX_COLUMNS, MAX_RECORD_BYTES
from feedline_server.sources.text.files import TextFile, check_text, count_lines, shown

Positions = NDArray[np.intp]
Bytes = NDArray[np.uint8]
_LF, _CR = b"\n\r"
_LINE_END = re.compile(r"\r\n?|\n")
_ESCAPED_TEXT = r'(?:[^"\\]++|\\.)*+'
_ESCAPED_CELL = re.compile(f'"({_ESCAPED_TEXT})("?)'.encode(), re.DOTALL)


@dataclass(frozen=True)
class SampledRow:
    """One of the first rows of a file, from which its layout is detected."""

    line: int
    next_line: int
    cells: list[str]

    @property
    def is_remark(self) -> bool:
        return self.cells[0] == "#" or self.cells[0].startswith("# ")


@dataclass(frozen=True)
class Dialect:
    """A delimiter and a quote, and the grammar of the cells that follows from them."""

    delimiter: str
    """The character between cells. A space stands for any run of spaces and tabs."""
    quote: str

    @property
    def blanks(self) -> str:
        return " " if self.delimiter == "\t" else " \t"

    def split_rows(self, text: str, line: int) -> Iterator[SampledRow]:
        """Yields the rows of `text`, which begins at `line`. A cell that is quoted wrongly is taken as it stands."""
        cells: list[str] = []
        start = 0
        for match in self._any_cell.finditer(text):
            _, quoted, _, plain, line_end = match.groups()
            cells.append(plain.rstrip(self.blanks) if quoted is None else quoted.replace(2 * self.quote, self.quote))
            if line_end is not None or len(cells) > MAX_COLUMNS:
                next_line = line + len(_LINE_END.findall(text, start, match.end()))
                yield SampledRow(line, next_line, cells)
                line, start, cells = next_line, match.end(), []

    def split_ignoring_quotes(self, line: str) -> list[str]:
        return [cell.strip(self.blanks) for cell in line.split(self.delimiter)]

    def find_quotes(self, data: bytes) -> tuple[list[int], int | None]:
        """Returns the positions of the quotes that open and close cells, which are odd in number if the last is open.

        The search stops at a cell that goes on after its closing quote. The second result is then where that cell
        opens.
        """
        found: list[int] = []
        for match in self._quoted_cell.finditer(data):
            if match[4]:
                return found, match.start(1)
            found += [match.start(1), match.start(3)] if match[3] else [match.start(1)]
        return found, None

    def encloses(self, cell: str) -> bool:
        """Returns whether `cell` is one quoted cell that is properly closed."""
        match = self._quoted.fullmatch(cell)
        return bool(match and match[3])

    def is_escaped_row(self, line: str) -> bool:
        """Returns whether `line` is a sound row if a backslash escapes quotes."""
        cell = rf'(?:"{_ESCAPED_TEXT}"|[^"{self._delimiters}]*+)'
        return re.fullmatch(rf"(?:{cell}[{self._delimiters}])*+{cell}", line) is not None

    @cached_property
    def _delimiters(self) -> str:
        return r" \t" if self.delimiter == " " else re.escape(self.delimiter)

    @cached_property
    def _quoted(self) -> re.Pattern[str]:
        """The one definition of a quoted cell. Its groups are the opening quote, the text, and any closing quote."""
        q = re.escape(self.quote)
        return re.compile(rf"({q})((?:[^{q}]++|{q}{q})*+)({q})?" if q else "(?!)()()()")

    @cached_property
    def _quoted_cell(self) -> re.Pattern[bytes]:
        ends, pad = self._delimiters + r"\r\n", "" if self.delimiter == " " else f"[{self.blanks}]*+"
        return re.compile(rf"(?<![^{ends}]){pad}{self._quoted.pattern}(?(3){pad}([^{ends}])?)".encode())

    @cached_property
    def _any_cell(self) -> re.Pattern[str]:
        d, pad, line_end = self._delimiters, f"[{self.blanks}]*+", r"(\r\n?|\n|\Z)"
        end = rf"(?:{pad}{line_end}|[{d}])" if self.delimiter == " " else rf"{pad}(?:{line_end}|{d})"
        return re.compile(rf"{pad}(?:{self._quoted.pattern}(?(3)|(?!))|([^{d}\r\n]*+)){end}")


@dataclass(frozen=True)
class RecordBlock:
    """Whole records, without the padding round their cells. Each array but `data` has an entry for each record."""

    data: Bytes
    starts: Positions
    sizes: Positions
    """The bytes in each record, with its line end."""
    lines: Positions
    widths: Positions
    """The number of cells in each record."""
    blank: NDArray[np.bool_]
    """Marks the records that have nothing but delimiters."""

    def begin_with(self, prefix: bytes) -> NDArray[np.bool_]:
        found = self.sizes > len(prefix)
        for offset, byte in enumerate(prefix):
            found &= self.data.take(self.starts + offset, mode="clip") == byte
        return found

    def only(self, wanted: NDArray[np.bool_]) -> Bytes:
        return self.data if wanted.all() else self.data[np.repeat(wanted, self.sizes)]


def read_records(
    text: TextFile, dialect: Dialect, first_line: int, advance: Callable[[int], None]
) -> Iterator[RecordBlock]:
    """Yields a file's records from `first_line` on, and refuses a quote that is not closed."""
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
    """Returns the first blank line that has rows below it. Blank lines that CR CR LF line ends make do not count."""
    found, after_cr = None, False
    for records in read_records(text, dialect, first_line, lambda _: None):
        ends_in_cr = records.data[records.starts + records.sizes - 1] == _CR
        doubled = np.append(after_cr, ends_in_cr[:-1]) & ~ends_in_cr
        blank, filled = records.lines[records.blank & ~doubled], records.lines[~records.blank]
        found, after_cr = found or (int(blank[0]) if len(blank) else None), ends_in_cr[-1]
        if found and len(filled) and filled[-1] > found:
            return found
    return None


def _split(text: TextFile, dialect: Dialect, line: int, block: bytes) -> tuple[RecordBlock | None, int, bytes]:
    """Returns the whole records in a block, the number of the line after them, and the bytes that are left."""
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
    return RecordBlock(data, ends - sizes, sizes, lines[:-1], widths, sizes - crlf == widths), int(lines[-1]), rest


def _outside(quotes: Positions, positions: Positions) -> NDArray[np.bool_]:
    return np.asarray(quotes.searchsorted(positions) & 1 == 0)


def _among(data: Bytes, characters: str) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.logical_or.reduce([data == byte for byte in characters.encode()])
    return found


def _quotes(text: TextFile, dialect: Dialect, line: int, block: bytes) -> Positions:
    """Returns the positions of the quotes that open and close cells, which are odd in number if the last is open."""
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
    found, faulty = dialect.find_quotes(block)
    if faulty is not None:
        raise _unclosed(text, line, block, faulty)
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
    """Returns the positions of the blanks that lie round cells."""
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


class EscapedTextFile(TextFile):
    """Reads a CSV file that escapes quotes and backslashes with a backslash as if it doubled its quotes."""

    def blocks(
        self, advance: Callable[[int], None] | None = None, size: int | None = None
    ) -> Iterator[tuple[int, bytes]]:
        opening = b""

        def doubled(cell: re.Match[bytes]) -> bytes:
            nonlocal opening
            opening = b"" if cell[2] else b'"'
            return b'"' + b"\\".join(part.replace(b'\\"', b'""') for part in cell[1].split(b"\\\\")) + cell[2]

        for line, block in super().blocks(advance, size):
            added = len(opening)  # A cell may go on from the block before.
            yield line, _ESCAPED_CELL.sub(doubled, opening + block)[added:]
