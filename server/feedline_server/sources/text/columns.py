"""What type each CSV column has, and how its cells become that."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.digits import words_of
from feedline_server.sources.text.files import shown
from feedline_server.sources.text.numerals import Notation, is_placeholder, without_missing
from feedline_server.sources.text.options import CsvOptions
from feedline_server.sources.text.survey import Reading, Survey
from feedline_server.sources.text.wanted import text_advice, wanted_kind

Convert = Callable[[pa.Array], pa.Array]
_FEW = 5
_NAMES_OF_CODES = {"id", "no", "nr", "code", "sku", "zip", "zipcode", "postcode", "isbn", "invoice", "ticket", "serial"}
_CODE = re.compile(r"(?=.*\d)[A-Za-z\d]+([./ -]+\d+)*")


def notations(options: CsvOptions) -> list[Notation]:
    """The notations that the options leave open."""
    return [Notation(sign, options.thousands) for sign in options.decimal or ".," if sign != options.thousands]


def find_decimal(surveys: Mapping[str, Survey], options: CsvOptions, delimiters: set[str]) -> str:
    """The decimal sign of the whole source. 1,234 alone proves nothing, so other cells have to."""
    if len(possible := notations(options)) == 1:
        return possible[0].decimal
    proofs: dict[str, str] = {}
    doubts = []
    for name, survey in surveys.items():
        best = max(survey.readings.values(), key=lambda reading: reading.numbers)
        if wanted_kind(options, name) == "text" or not _mostly_numbers(name, survey, best):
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


def converter(name: str, survey: Survey, decimal: str, options: CsvOptions, notes: list[str]) -> Convert:
    wanted, reading = wanted_kind(options, name), survey.readings[decimal]
    if wanted == "text":
        return _text
    if not survey.values:
        return lambda cells: pa.nulls(len(cells))
    if survey.truth_values == survey.values:
        return lambda cells: pc.equal(pc.ascii_lower(without_missing(cells)), "true")
    if not wanted and (reason := _why_text(name, survey, reading)) is not None:
        if reason:
            notes.append(f"column {shown(name)} is text: {reason}")
        return _text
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


def _mostly_numbers(name: str, survey: Survey, reading: Reading) -> bool:
    return reading.numbers > 0 and 2 * reading.numbers >= survey.values and not _has_codes(name, survey, reading)


def _has_codes(name: str, survey: Survey, reading: Reading) -> bool:
    """Such cells, as among invoice numbers, are values of their own. Listing them under `missing:` would lose them."""
    if reading.fractional:
        return False
    if _NAMES_OF_CODES.intersection(words_of(name)[-1:]) and any(map(_CODE.fullmatch, reading.strays)):
        return True
    return len(reading.strays) > _FEW and 10 * reading.codes >= 9 * (survey.values - reading.numbers)


def _why_text(name: str, survey: Survey, reading: Reading) -> str | None:
    """None for a column of numbers, even with strays; "" for one that nobody would take for numbers."""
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


def _text(cells: pa.Array) -> pa.Array:
    return cells


def _numbers(cells: pa.Array, notation: Notation | None, arrow_type: pa.DataType, hundredths: bool) -> pa.Array:
    cells = without_missing(cells)
    numbers = (notation.plain(cells) if notation else cells).cast(pa.float64() if hundredths else arrow_type)
    if hundredths:
        return pc.divide(numbers, np.where(pc.match_substring(cells, "%").fill_null(False), 100.0, 1.0))
    return numbers
