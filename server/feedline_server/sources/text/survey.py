"""What a CSV column holds, gathered over all of its cells before any is converted."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.sources.text.files import shown
from feedline_server.sources.text.numerals import EXACT_IN_FLOAT, UNITS, Notation, matches, without_missing
from feedline_server.sources.text.records import Positions

MAX_STRAYS = 12
"""How many spellings of other things than numbers are kept, to be judged and shown."""

_ONLY_WITH_POINT = re.compile(r"-?(0\.\d+|\d+\.(\d{1,2}|\d{4,}))(e.*)?")
_CODE = r"^([A-Z]([A-Z\d\W][^,]{0,15})?\d{3}|\d+ \pL{3,}ed)$"
_TRUTH_VALUES = ["true", "True", "TRUE", "false", "False", "FALSE"]


@dataclass(frozen=True)
class Cell:
    file: str
    line: int
    text: str

    def describe(self, column: str) -> str:
        return f"{self.file}: line {self.line}: column {shown(column)} has {shown(self.text)}"


@dataclass(frozen=True)
class _Block:
    cells: pa.Array
    file: str
    lines: Positions

    def at(self, row: int) -> Cell:
        return Cell(self.file, int(self.lines[row]), self.cells[row].as_py())

    def first(self, wanted: NDArray[np.bool_]) -> Cell | None:
        return self.at(int(wanted.argmax())) if wanted.any() else None


@dataclass
class Reading:
    """A column as it would read in one notation. Each cell here is the first of its kind."""

    notation: Notation
    numbers: int = 0
    strays: dict[str, Cell] = field(default_factory=dict)
    """What is no number, by spelling."""
    codes: int = 0
    """How many of those cells are values of their own, such as `C536379`, `PC 17599` or `977 combined`."""
    proof: Cell | None = None
    """A number that is none in the other notation."""
    fractional: bool = False
    long: Cell | None = None
    """A whole number that a float would round."""
    huge: Cell | None = None
    """A whole number beyond int64."""

    def add(self, block: _Block, numbers: NDArray[np.bool_], valid: NDArray[np.bool_]) -> None:
        self.numbers += int(numbers.sum())
        others = block.cells.filter(valid & ~numbers)
        self.codes += int(matches(others.filter(pc.less(pc.binary_length(others), 24)), _CODE).sum())
        if len(self.strays) < MAX_STRAYS:
            for stray in pc.unique(others)[:MAX_STRAYS].to_pylist():
                if stray not in self.strays and len(self.strays) < MAX_STRAYS:
                    self.strays[stray] = block.at(pc.index(block.cells, stray).as_py())
        if not numbers.any():
            return
        plain = self.notation.plain(pc.if_else(numbers, block.cells, None))
        whole = matches(plain, r"^-?\d+$")
        self.fractional |= bool((numbers & ~whole).any())
        size = np.abs(plain.cast(pa.float64()).to_numpy(zero_copy_only=False))
        self.long = self.long or block.first(whole & (size >= EXACT_IN_FLOAT))
        if self.long and not self.huge:
            edge = np.flatnonzero(whole & (size >= 2.0**63)).tolist()
            beyond = (row for row in edge if size[row] > 2.0**63 or not _fits(plain[row]))
            self.huge = next(map(block.at, beyond), None)


class Survey:
    def __init__(self, notations: list[Notation]) -> None:
        self.readings = {notation.decimal: Reading(notation) for notation in notations}
        self.values = 0
        """How many cells are not missing."""
        self.empty = True
        self.truth_values = 0
        self.plain = True
        """Whether Arrow can convert all values as they are."""
        self.code: Cell | None = None
        """A whole number with a leading zero."""
        self.marked: Cell | None = None
        """A number with a point or a comma in it."""
        self.units: dict[str, Cell] = {}

    def add(self, cells: pa.Array, file: str, lines: Positions) -> None:
        self.empty = self.empty and cells.null_count == len(cells)
        block = _Block(without_missing(cells), file, lines)
        if count := len(cells) - block.cells.null_count:
            self.values += count
            if not (self.plain and self._add_plain(block, count)):
                self._add_any(block)

    def _add_plain(self, block: _Block, count: int) -> bool:
        """The usual case, without regular expressions. False if there is anything to look at more closely."""
        cells = block.cells
        try:
            cells[:8].cast(pa.float64())  # A cast that fails takes much longer than one that works.
            values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            self.plain = False
            return False
        offsets = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)
        data = np.frombuffer(cells.buffers()[2], np.uint8)
        starts, text = offsets[:-1], data[offsets[0] : offsets[-1]].tobytes()
        zeros = starts[(data.take(starts, mode="clip") == ord("0")) & (np.diff(offsets) > 1)]
        if b"+" in text.replace(b"e+", b"") or (np.abs(values) < EXACT_IN_FLOAT).sum() < count:
            self.plain = False
            return False
        if not self.code and (data[zeros + 1] - ord("0") < 10).any():
            return False
        if pointed := b"." in text:
            if (point := self.readings.get(".")) is None:
                self.plain = False
                return False
            if not point.proof:
                firsts = enumerate(cells[:16].to_pylist())
                row = next((row for row, cell in firsts if cell and _ONLY_WITH_POINT.fullmatch(cell)), None)
                if row is None:
                    return False
                point.proof = block.at(row)
            if (comma := self.readings.get(",")) is not None:
                comma.strays.setdefault(point.proof.text, point.proof)
        for reading in self.readings.values():
            if not pointed or reading.notation.decimal == ".":
                reading.numbers += count
                reading.fractional |= pointed or b"e" in text or b"E" in text
        return True

    def _add_any(self, block: _Block) -> None:
        cells = block.cells
        valid = np.asarray(cells.is_valid())
        self.truth_values += pc.is_in(cells, pa.array(_TRUTH_VALUES)).true_count
        found = {sign: matches(cells, reading.notation.pattern) for sign, reading in self.readings.items()}
        either = np.logical_or.reduce(list(found.values()))
        for sign, reading in self.readings.items():
            reading.add(block, found[sign], valid)
            if len(found) > 1:
                reading.proof = reading.proof or block.first(found[sign] & ~found[",.".replace(sign, "")])
        if not either.any():
            return
        self.code = self.code or block.first(matches(cells, r"^0\d+$"))
        self.marked = self.marked or block.first(either & matches(cells, "[.,]"))
        if (either & matches(cells, f"[{UNITS}]")).any():
            for unit in UNITS:
                if unit not in self.units and (cell := block.first(either & matches(cells, f"[{unit}]"))):
                    self.units[unit] = cell


def _fits(whole: pa.Scalar) -> bool:
    try:
        whole.cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    return True
