"""The options of a CSV source."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from feedline_server.core.definition import Count, definition
from feedline_server.sources.tabular.source import FileSource
from feedline_server.sources.text.files import Encoding


def _sign(value: str) -> str:
    value = "\t" if value in ("\\t", "tab") else value
    if len(value) != 1 or not value.isascii() or value.isalnum() or value in "\0\r\n":
        raise ValueError(f"expected one ASCII character other than a letter, a digit or a line end, not {value!r}")
    return value


def _quote(value: str) -> str:
    if value.isspace():
        raise ValueError("a quote cannot be blank")
    return value and _sign(value)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


def _distinct(names: Sequence[str]) -> Sequence[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f'the column "{repeated[0]}" is listed twice')
    return names


Spellings = Annotated[Sequence[str], BeforeValidator(_listed)]


@definition
class CsvOptions(FileSource):
    """The options of `Csv`, which are detected where they are None.

    Attributes:
        delimiter: The character between cells. A space stands for any run of spaces and tabs.
        quote: The character that encloses cells, or `""` if quotes are ordinary text.
        encoding: Any encoding that Python knows. Only Unicode and Windows-1252 are read without it.
        header: Whether the first row names the columns.
        columns: Names for the columns, in place of the header's or of `c0`, `c1` and so on.
        skip_rows: The number of lines above the table.
        comment: The text that begins lines to be left out.
        keep_blank_rows: Whether a blank line is a sample with every value missing.
        totals: Whether the last row of each file holds totals, and is left out.
        missing: Further spellings of a missing value. Outside text columns, `NA`, `null` and the like always count.
        decimal: The decimal sign.
        thousands: The sign between groups of digits, or `""` for none.
        percent: Whether `45%` is read as 0.45 (`fraction`) or as 45 (`points`).
    """

    _: KW_ONLY
    delimiter: Annotated[str, AfterValidator(_sign)] | None = None
    quote: Annotated[str, AfterValidator(_quote)] | None = None
    encoding: Encoding | None = None
    header: bool | None = None
    columns: Annotated[Sequence[str], BeforeValidator(_listed), AfterValidator(_distinct)] | None = None
    skip_rows: Count | None = None
    comment: Annotated[str, Field(min_length=1)] | None = None
    keep_blank_rows: bool | None = None
    totals: bool | None = None
    missing: Spellings = ()
    decimal: Literal[".", ","] | None = None
    thousands: Literal[",", ".", " ", "'", ""] | None = None
    percent: Literal["fraction", "points"] | None = None

    def __post_init__(self) -> None:
        if self.decimal is not None and self.decimal == self.thousands:
            raise ValueError("decimal and thousands must differ")
