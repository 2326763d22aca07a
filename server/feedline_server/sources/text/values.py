"""Recognizes how numbers and missing values are spelled in whole columns of text."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.sources.text.files import shown
from feedline_server.sources.text.spellings import MISSING

_MISSING_CELLS = pa.array(sorted(MISSING))
UNITS = "$€£¥₹%"
EXACT_IN_FLOAT = 2**53
_SPACES = " \u00a0\u202f"
_APOSTROPHES = "'\u2019"
WantedKind = Literal["text", "integer", "uint64", "float"]


def without_missing(cells: pa.Array) -> pa.Array:
    missing = pc.is_in(cells, _MISSING_CELLS)
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))


@dataclass(frozen=True)
class Notation:
    """One way to write numbers: a decimal sign, and a sign between thousands."""

    decimal: str
    thousands: str | None
    """The sign between thousands, or None for any that goes with the decimal sign."""

    @cached_property
    def _separators(self) -> str:
        if self.thousands is None:
            return ",.".replace(self.decimal, "") + _SPACES + _APOSTROPHES
        return {" ": _SPACES, "'": _APOSTROPHES}.get(self.thousands, self.thousands)

    @cached_property
    def pattern(self) -> str:
        """A regular expression for a number, with or without a currency or percent sign."""
        point, space, sign = re.escape(self.decimal), f"[{_SPACES}]*", "[-+\u2212]"
        groups = [rf"|[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+" for separator in self._separators]
        if "," in self._separators:
            groups.append(r"|[1-9]\d?(?:,\d\d)+,\d{3}")  # Lakhs and crores.
        digits = rf"(?:(?:\d+{''.join(groups)})(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"
        unit = f"[{UNITS}]"
        forms = [
            f"{sign}?{digits}(?:{space}{unit})?",
            f"(?:{sign}?{unit}{space}|{unit}{space}{sign}){digits}",
            f"{sign}?(?i:inf|infinity)",
        ]
        return f"^{space}(?:{'|'.join(forms)}){space}$"

    def plain(self, cells: pa.Array) -> pa.Array:
        """Respells numbers in this notation so that Arrow can parse them."""
        cells = pc.replace_substring_regex(cells, f"[{self._separators}{_SPACES}{UNITS}+]", "")
        return pc.replace_substring(pc.replace_substring(cells, "\u2212", "-"), self.decimal, ".")


def wanted_kind(dtype: np.dtype[Any] | None) -> WantedKind | None:
    """Returns what a type under `dtypes:` asks of a field, as far as that changes how text is read."""
    if dtype is None:
        return None
    if dtype == "uint64":
        return "uint64"
    return "text" if dtype.kind in "OUST" else "float" if dtype.kind == "f" else "integer"


def text_advice(name: str) -> str:
    return f"set `dtypes: {{{shown(name)}: str}}`"
