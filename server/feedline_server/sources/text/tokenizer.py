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
from feedline_server.sources.text.files import LONG_BYTES, TextFile, check_text, count_lines, shown

Positions = NDArray[np.intp]
Bytes = NDArray[np.uint8]
_WINDOW_BYTES = 2 << 20
# Each column of a block costs as much as some thousand cells, so wide tables need larger blocks.
_ENOUGH_RECORDS, _MOST_CELLS, _MOST_BYTES = 4096, 8_000_000, 64 << 20
_WIDE = 200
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
        return [cell.strip(self.blanks) for cell in line.split(self.delimiter, MAX_COLUMNS)]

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
    splitter, held = _RecordSplitter(text, dialect, first_line), list[RecordBlock]()
    for block_line, block in text.blocks(advance):
        if block_line < first_line:
            block = b"".join(block.splitlines(keepends=True)[first_line - block_line :])
        check_text(text, max(block_line, first_line), block)
        start = 0
        if len(block) > _WINDOW_BYTES and count_lines(block) == 1:
            while len(block) - start > _WINDOW_BYTES + len(b"\r\n"):
                splitter.add_start_of_line(block[start : start + _WINDOW_BYTES])
                start += _WINDOW_BYTES
        if block := block[start:]:
            held += splitter.add_lines(block)
        if held and _are_enough(held):
            yield _joined(held)
    if held:
        yield _joined(held)
    if splitter.unclosed:
        raise splitter.unclosed


def _are_enough(blocks: list[RecordBlock]) -> bool:
    records, cells = sum(len(block.lines) for block in blocks), sum(int(block.widths.sum()) for block in blocks)
    size = sum(len(block.data) for block in blocks)
    return records >= _ENOUGH_RECORDS or not _WIDE * records < cells < _MOST_CELLS or size >= _MOST_BYTES


def _joined(blocks: list[RecordBlock]) -> RecordBlock:
    """Joins blocks, and empties the list."""
    if len(blocks) == 1:
        return blocks.pop()
    names = "data", "sizes", "lines", "widths", "blank"
    data, sizes, lines, widths, blank = (np.concatenate([getattr(block, name) for block in blocks]) for name in names)
    blocks.clear()
    return RecordBlock(data, sizes.cumsum() - sizes, sizes, lines, widths, blank)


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


class _RecordSplitter:
    """Finds the records in a text that comes a window at a time, so that a long record costs only its own bytes.

    A window that begins within a cell gets a character put before it which opens a cell of that kind.
    """

    def __init__(self, text: TextFile, dialect: Dialect, line: int) -> None:
        self._text, self._dialect = text, dialect
        self.unclosed: PipelineError | None = None
        """The error to raise if the quoted cell that is open never closes."""
        self._line = line
        self._opening = b""
        self._undecided = b""  # The last window's final blanks and quote, whose meaning depends on what follows.
        # These describe the record that has begun.
        self._first_line = line
        self._begun = bytearray()
        self._delimiters = 0

    def add_start_of_line(self, window: bytes) -> None:
        """Takes a part of a line that goes on."""
        window = self._opening + self._undecided + window
        quotes = self._quotes(window + b"\n")
        end = len(window) if len(quotes) % 2 else len(window.rstrip(self._dialect.blanks.encode()))
        if len(quotes) % 2 == 0 and len(quotes) and quotes[-1] == end - 1:
            end, quotes = end - 1, quotes[:-1]
        window, self._undecided = window[:end], window[end:]
        if len(self._undecided) > LONG_BYTES:
            cause = f"there are over {LONG_BYTES:,} blanks in a row outside quotes, which is the limit"
            raise self._text.error(self._line, cause)
        data, _, delimiters = self._cleaned(window + b"\n", quotes, np.empty(0, np.intp))
        self._keep(data[len(self._opening) : -1], len(delimiters))
        self._end_window(window + b"\n", quotes, b"" if window[-1:] in self._dialect.delimiter.encode() else b"x")

    def add_lines(self, window: bytes) -> list[RecordBlock]:
        """Takes text that ends with a line. Returns the records that end in it as one block, if there are any."""
        window, self._undecided = self._opening + self._undecided + window, b""
        quotes, raw = self._quotes(window), np.frombuffer(window, np.uint8)
        is_end = raw == _LF
        if b"\r" in window:
            is_end[:-1] |= (raw[:-1] == _CR) & ~is_end[1:]
            is_end[-1] = True
        line_ends = np.flatnonzero(is_end)
        last_lines = np.flatnonzero(_outside(quotes, line_ends))
        data, ends, delimiters = self._cleaned(window, quotes, line_ends[last_lines] + 1)
        records, start, counted = [], len(self._opening), 0
        if len(ends):
            counts = delimiters.searchsorted(ends)
            widths = np.diff(counts, prepend=-self._delimiters) + 1
            lines = np.append(self._first_line, self._line + last_lines + 1)
            sizes, whole = np.diff(ends, prepend=start - len(self._begun)), data[start : ends[-1]]
            if self._begun:
                self._begun += whole.data
                whole = np.frombuffer(self._begun, np.uint8)
            stops = sizes.cumsum()
            crlf = (sizes > 1) & (whole.take(stops - 2, mode="clip") == _CR)
            records.append(RecordBlock(whole, stops - sizes, sizes, lines[:-1], widths, sizes - crlf == widths))
            self._first_line, self._begun, self._delimiters = int(lines[-1]), bytearray(), 0
            start, counted = int(ends[-1]), int(counts[-1])
        self._keep(data[start:], len(delimiters) - counted)
        self._end_window(window, quotes, b"")
        self._line += len(line_ends)
        return records

    def _keep(self, data: Bytes, delimiters: int) -> None:
        self._begun += data.data
        self._delimiters += delimiters
        if len(self._begun) > MAX_RECORD_BYTES:
            cause = f"a quote in this row is not closed within {MAX_RECORD_BYTES:,} bytes"
            raise self._text.error(self._first_line, cause)

    def _end_window(self, window: bytes, quotes: Positions, unquoted_opening: bytes) -> None:
        self.unclosed = self._not_closed(window, _opening_quote(quotes)) if len(quotes) % 2 else None
        self._opening = self._dialect.quote.encode() if self.unclosed else unquoted_opening

    def _cleaned(self, window: bytes, quotes: Positions, ends: Positions) -> tuple[Bytes, Positions, Positions]:
        """Returns a window without its padding, the places of `ends` in that, and the places of its delimiters."""
        dialect, data = self._dialect, np.frombuffer(window, np.uint8)
        if len(quotes) % 2 and not _opening_quote(quotes):  # All of the window lies within one quoted cell.
            return data, ends, np.empty(0, np.intp)
        if any(blank.encode() in window for blank in dialect.blanks) and len(
            padding := _padding(data, dialect, quotes)
        ):
            data = np.delete(data, padding)
            ends, quotes = ends - padding.searchsorted(ends), quotes - padding.searchsorted(quotes)
        if dialect.delimiter == " ":
            tabs = np.flatnonzero(data == ord("\t"))
            data = data.copy()
            data[tabs[_outside(quotes, tabs)]] = ord(" ")
        delimiters = np.flatnonzero(data == ord(dialect.delimiter))
        return data, ends, delimiters[_outside(quotes, delimiters)] if len(quotes) else delimiters

    def _quotes(self, window: bytes) -> Positions:
        """Returns the places of the quotes that open and close cells, which are odd in number if the last is open."""
        dialect = self._dialect
        if not dialect.quote or dialect.quote.encode() not in window:
            return np.empty(0, np.intp)
        data = np.frombuffer(window, np.uint8)
        quotes = np.flatnonzero(data == ord(dialect.quote))
        # A doubled quote reads as one that closes and one that opens. Index -1 is the window's final line end.
        edges = dialect.delimiter + dialect.quote + "\r\n"
        if _among(data[quotes[0::2] - 1], edges).all() and _among(data[quotes[1::2] + 1], edges).all():
            return quotes
        # Some quotes follow padding, or lie within a cell as in 5" nail.
        found, faulty = dialect.find_quotes(window)
        if faulty is not None:
            raise self._not_closed(window, faulty)
        return np.array(found, np.intp)

    def _not_closed(self, window: bytes, at: int) -> PipelineError:
        if self.unclosed and not at:  # The cell opened in an earlier window.
            return self.unclosed
        cell = window[at + 1 : at + 200].splitlines()[0].decode(errors="ignore")
        return self._text.error(
            self._line + count_lines(window[:at]),
            f"the quote before {shown(cell)} is not closed at the end of a cell. Close it, and write each quote within "
            'the cell twice; or set `quote: ""` if quotes are ordinary characters in this file',
        )


def _opening_quote(quotes: Positions) -> int:
    """Returns the place of the quote that opened the last cell, passing over doubled ones."""
    apart = np.flatnonzero(quotes[2::2] - quotes[1::2] > 1)
    return int(quotes[2 * apart[-1] + 2] if len(apart) else quotes[0])


def _outside(quotes: Positions, positions: Positions) -> NDArray[np.bool_]:
    return np.asarray(quotes.searchsorted(positions) & 1 == 0)


def _among(data: Bytes, characters: str) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.logical_or.reduce([data == byte for byte in characters.encode()])
    return found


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
            if b"\\\0" in cell[1]:  # The file will be refused for its NUL.
                return cell[0]
            # A NUL shields each escaped backslash from a quote after it. Splitting there would take far more memory.
            text = cell[1].replace(b"\\\\", b"\\\0").replace(b'\\"', b'""').replace(b"\\\0", b"\\")
            return b"".join([b'"', text, cell[2]])

        for line, block in super().blocks(advance, size):
            added = len(opening)  # A cell may go on from the block before.
            yield line, _ESCAPED_CELL.sub(doubled, opening + block)[added:]
