"""What can be set on a CSV source."""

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
    """An option that is None is detected.

    Attributes:
        delimiter: What lies between cells. A space stands for any run of spaces and tabs.
        quote: What encloses a cell that holds a delimiter or a line end; "" for nothing.
        encoding: Any that Python knows.
        header: Whether the first row names the columns.
        columns: The names of the columns, in place of any in the file.
        skip_rows: How many lines lie above the table.
        comment: What a line begins with if it is to be left out.
        keep_blank_rows: Whether a blank line, or one of delimiters alone, is a sample with every value missing.
        totals: Whether the last row of each file holds totals, and is to be left out.
        missing: More spellings of a missing value. They hold in text columns too.
        decimal: The decimal sign.
        thousands: What lies between groups of digits; "" for nothing.
        percent: Whether 45% is 0.45 ("fraction") or 45 ("points").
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
