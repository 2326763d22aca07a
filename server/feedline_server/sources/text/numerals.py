"""How numbers and missing values are spelled in text."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None", "\\N"]
)
"""What is a missing value in a column of numbers or truth values, and text elsewhere."""
UNITS = "$€£¥₹%"
EXACT_IN_FLOAT = 2**53

_SPACES = " \u00a0\u202f"
_APOSTROPHES = "'\u2019"
_PLACEHOLDER = re.compile(r"[\W_]+|#[A-Z/0]+[!?]|n\.?[ad]\.?|missing|unknown|none|null|nil", re.IGNORECASE)


def is_placeholder(cell: str) -> bool:
    """Whether a cell looks like someone's own way to write a missing value."""
    return _PLACEHOLDER.fullmatch(cell) is not None


def without_missing(cells: pa.Array) -> pa.Array:
    missing = pc.is_in(cells, pa.array(sorted(MISSING)))
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))


@dataclass(frozen=True)
class Notation:
    decimal: str
    thousands: str | None
    """None for whichever signs go with the decimal sign."""

    @cached_property
    def _separators(self) -> str:
        if self.thousands is None:
            return ",.".replace(self.decimal, "") + _SPACES + _APOSTROPHES
        return {" ": _SPACES, "'": _APOSTROPHES}.get(self.thousands, self.thousands)

    @cached_property
    def pattern(self) -> str:
        """Matches a number, with a currency or percent sign or without."""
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
        """Numbers in this notation, as Arrow spells them."""
        cells = pc.replace_substring_regex(cells, f"[{self._separators}{_SPACES}{UNITS}+]", "")
        return pc.replace_substring(pc.replace_substring(cells, "\u2212", "-"), self.decimal, ".")
