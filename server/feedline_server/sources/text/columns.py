"""Surveys all cells of each CSV column, chooses the column's type, and converts its cells to that type."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.digits import words_of
from feedline_server.sources.text.files import shown
from feedline_server.sources.text.options import CsvOptions
from feedline_server.sources.text.spellings import is_placeholder
from feedline_server.sources.text.tokenizer import Positions
from feedline_server.sources.text.values import (
    EXACT_IN_FLOAT,
    UNITS,
    Notation,
    matches,
    text_advice,
    wanted_kind,
    without_missing,
)

_MAX_STRAYS = 12
"""How many spellings of things other than numbers are kept, to be judged and shown."""
_ONLY_WITH_POINT = re.compile(r"-?(0\.\d+|\d+\.(\d{1,2}|\d{4,}))(e.*)?")
_LETTERED_CODE = r"^[A-Z]([A-Z\d\W][^,]{0,15})?\d{3}$"
_QUALIFIED_NUMBER = r"^\d+ \pL{3,}ed$"  # This takes over a millisecond to compile, which Arrow does at each call.
_TRUTH_VALUES = ["true", "True", "TRUE", "false", "False", "FALSE"]
Convert = Callable[[pa.Array], pa.Array]
_FEW = 5
_LONGEST_NUMBER = 1 << 16
_NAMES_OF_CODES = {"id", "no", "nr", "code", "sku", "zip", "zipcode", "postcode", "isbn", "invoice", "ticket", "serial"}
_CODE = re.compile(r"(?=.*\d)[A-Za-z\d]+([./ -]+\d+)*")


@dataclass(frozen=True)
class _ExampleCell:
    """A cell that a message can point to."""

    file: str
    line: int
    text: str

    def describe(self, column: str) -> str:
        return f"{self.file}: line {self.line}: column {shown(column)} has {shown(self.text)}"


@dataclass(frozen=True)
class _ColumnBlock:
    cells: pa.Array
    file: str
    lines: Positions

    def at(self, row: int) -> _ExampleCell:
        return _ExampleCell(self.file, int(self.lines[row]), self.cells[row].as_py())

    def first(self, wanted: NDArray[np.bool_]) -> _ExampleCell | None:
        return self.at(int(wanted.argmax())) if wanted.any() else None


@dataclass
class _NumberReading:
    """What a column holds when it is read in one notation. Each example cell is the first of its kind."""

    notation: Notation
    numbers: int = 0
    strays: dict[str, _ExampleCell] = field(default_factory=dict)
    """The cells that are not numbers, by their spelling."""
    codes: int = 0
    """How many stray cells are values of their own, such as `C536379`, `PC 17599` or `977 combined`."""
    proof: _ExampleCell | None = None
    """A cell that is a number in this notation and not in the other."""
    fractional: bool = False
    long: _ExampleCell | None = None
    """A whole number that a float would round."""
    huge: _ExampleCell | None = None
    """A whole number beyond int64."""

    def add(self, block: _ColumnBlock, numbers: NDArray[np.bool_], valid: NDArray[np.bool_]) -> None:
        self.numbers += int(numbers.sum())
        others = block.cells.filter(valid & ~numbers)
        short = others.filter(pc.less(pc.binary_length(others), 24))
        self.codes += int(matches(short, _LETTERED_CODE).sum())
        self.codes += int(matches(short.filter(pc.ends_with(short, "ed")), _QUALIFIED_NUMBER).sum())
        if len(self.strays) < _MAX_STRAYS:
            for stray in pc.unique(others)[:_MAX_STRAYS].to_pylist():
                if stray not in self.strays and len(self.strays) < _MAX_STRAYS:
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
            beyond = (row for row in edge if not -(2**63) <= Decimal(plain[row].as_py()) < 2**63)
            self.huge = next(map(block.at, beyond), None)


class ColumnSurvey:
    """Gathers what one column holds, over all of its cells, before any is converted."""

    def __init__(self, notations: list[Notation]) -> None:
        self.readings = {notation.decimal: _NumberReading(notation) for notation in notations}
        self.values = 0
        """The number of cells that are not missing."""
        self.empty = True
        self.truth_values = 0
        self.plain = True
        """Whether Arrow can convert all values as they are."""
        self.code: _ExampleCell | None = None
        """A whole number with a leading zero."""
        self.marked: _ExampleCell | None = None
        """A number with a point or a comma in it."""
        self.units: dict[str, _ExampleCell] = {}

    def add(self, cells: pa.Array, file: str, lines: Positions) -> None:
        self.empty = self.empty and cells.null_count == len(cells)
        block = _ColumnBlock(without_missing(_abridged(cells)), file, lines)
        if count := len(cells) - block.cells.null_count:
            self.values += count
            if not (self.plain and self._add_plain(block, count)):
                self._add_any(block)

    def _add_plain(self, block: _ColumnBlock, count: int) -> bool:
        """Adds plain numbers without regular expressions. Returns False if the block needs a closer look."""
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

    def _add_any(self, block: _ColumnBlock) -> None:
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


def _abridged(cells: pa.Array) -> pa.Array:
    """Shortens the cells that are too long to be anything but text, since the survey makes many copies of each."""
    if cells.get_total_buffer_size() <= _LONGEST_NUMBER:
        return cells
    offsets = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)
    if not (long := np.diff(offsets) > _LONGEST_NUMBER).any():
        return cells
    data = cells.buffers()[2]
    starts = [data[at : at + 256].to_pybytes().decode(errors="ignore") + " ..." for at in offsets[:-1][long].tolist()]
    return pc.replace_with_mask(cells.take(pa.array(np.arange(len(cells)), mask=long)), long, pa.array(starts))


def notations(options: CsvOptions) -> list[Notation]:
    """Returns the notations that the options leave open."""
    return [Notation(sign, options.thousands) for sign in options.decimal or ".," if sign != options.thousands]


def find_decimal(surveys: Mapping[str, ColumnSurvey], options: CsvOptions, delimiters: set[str]) -> str:
    """Returns the decimal sign of the whole source. A cell such as 1,234 proves nothing, so other cells have to."""
    if len(possible := notations(options)) == 1:
        return possible[0].decimal
    proofs: dict[str, str] = {}
    doubts = []
    for name, survey in surveys.items():
        best = max(survey.readings.values(), key=lambda reading: reading.numbers)
        if wanted_kind(options.dtype_of(name)) == "text" or not _mostly_numbers(name, survey, best):
            continue
        if best.proof:
            proofs.setdefault(best.notation.decimal, best.proof.describe(name))
        elif survey.marked and ("," in survey.marked.text or ";" in delimiters):
            doubts.append(survey.marked.describe(name))
    if len(proofs) > 1:
        raise PipelineError(
            f'{proofs[","]}, with a decimal comma, but {proofs["."]}, with a decimal point. Set `decimal: "."` or '
            '`decimal: ","`; a column in the other notation is then text'
        )
    if doubts and not proofs:
        raise PipelineError(
            f'{doubts[0]}, which may be a fraction or thousands. Set `decimal: "."` or `decimal: ","` to say which '
            "sign begins the fraction"
        )
    return next(iter(proofs), ".")


def converter(name: str, survey: ColumnSurvey, decimal: str, options: CsvOptions, notes: list[str]) -> Convert:
    """Returns the function that converts a column's cells, or refuses a column whose type is unclear."""
    wanted, reading = wanted_kind(options.dtype_of(name)), survey.readings[decimal]
    if wanted == "text":
        return lambda cells: cells
    if not survey.values:
        return lambda cells: pa.nulls(len(cells))
    if survey.truth_values == survey.values:
        return lambda cells: pc.equal(pc.ascii_lower(without_missing(cells)), "true")
    if not wanted and (reason := _why_text(name, survey, reading)) is not None:
        if reason:
            notes.append(f"column {shown(name)} is text: {reason}")
        return lambda cells: cells
    if reading.numbers < survey.values:
        strays = list(reading.strays.values())
        raise PipelineError(
            f"{strays[0].describe(name)}, which is not a number. If it stands for a missing value, set `missing: "
            f"[{', '.join(map(shown, [*options.missing, *reading.strays]))}]`. If the column is text, "
            f"{text_advice(name)}. If the row holds totals or units, remove it"
        )
    if reading.long and reading.fractional and not wanted:
        raise PipelineError(
            f"{reading.long.describe(name)}, which would be rounded, since the column also has fractions. To accept "
            f"that, set `dtypes: {{{shown(name)}: float64}}`. To keep every digit, {text_advice(name)}"
        )
    if reading.huge and wanted == "integer":
        raise PipelineError(f"{reading.huge.describe(name)}, which is beyond int64. To keep it, {text_advice(name)}")
    if "%" in survey.units and not options.percent:
        raise PipelineError(
            f"{survey.units['%'].describe(name)}. Set `percent: fraction` to read 45% as 0.45, or `percent: points` "
            f"to read it as 45. If the column is text, {text_advice(name)}"
        )
    if signs := [unit for unit in survey.units if unit != "%"]:
        notes.append(f"column {shown(name)} is read as numbers, without its {' and '.join(signs)}")
    elif survey.marked and "," in survey.marked.text and decimal == ".":
        notes.append(f"column {shown(name)} has commas between thousands, as in {shown(survey.marked.text)}")
    # The index converts text to uint64 itself, and names the row that does not fit.
    whole = pa.string() if wanted == "uint64" else pa.float64() if reading.huge else pa.int64()
    return partial(
        _numbers,
        notation=None if survey.plain and decimal == "." else reading.notation,
        arrow_type=pa.float64() if reading.fractional else whole,
        hundredths="%" in survey.units and options.percent == "fraction",
    )


def _mostly_numbers(name: str, survey: ColumnSurvey, reading: _NumberReading) -> bool:
    return reading.numbers > 0 and 2 * reading.numbers >= survey.values and not _has_codes(name, survey, reading)


def _has_codes(name: str, survey: ColumnSurvey, reading: _NumberReading) -> bool:
    """Returns whether the stray cells are codes, as among invoice numbers, which `missing:` would lose."""
    if reading.fractional:
        return False
    if _NAMES_OF_CODES.intersection(words_of(name)[-1:]) and any(map(_CODE.fullmatch, reading.strays)):
        return True
    return len(reading.strays) > _FEW and 10 * reading.codes >= 9 * (survey.values - reading.numbers)


def _why_text(name: str, survey: ColumnSurvey, reading: _NumberReading) -> str | None:
    """Returns why a column is text: "" if nobody would take it for numbers, or None if it is numbers despite strays."""
    has_gaps = reading.numbers and all(map(is_placeholder, reading.strays))
    if not (has_gaps or _mostly_numbers(name, survey, reading)):
        if 2 * reading.numbers < survey.values:
            return ""
        stray = next(iter(reading.strays.values()))
        return f"it has numbers, but also such cells as {shown(stray.text)} ({stray.file}, line {stray.line})"
    if survey.code:
        return f"it has codes with leading zeros, such as {shown(survey.code.text)}"
    if reading.huge and not reading.fractional:
        return f"it has whole numbers beyond int64, such as {shown(reading.huge.text)}"
    if len(survey.units) > 1:
        return f"its numbers are in different units: {' and '.join(survey.units)}"
    return None


def _numbers(cells: pa.Array, notation: Notation | None, arrow_type: pa.DataType, hundredths: bool) -> pa.Array:
    cells = without_missing(cells)
    numbers = (notation.plain(cells) if notation else cells).cast(pa.float64() if hundredths else arrow_type)
    if hundredths:
        return pc.divide(numbers, np.where(pc.match_substring(cells, "%").fill_null(False), 100.0, 1.0))
    return numbers
