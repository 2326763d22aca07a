"""Tells what one cell of text looks like. It needs no Arrow, which a server of photos never imports."""

import re

MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None", "\\N"]
)
"""The spellings that are missing values in a column of numbers or truth values, and text elsewhere."""
_PLACEHOLDER = re.compile(r"[\W_]+|#[A-Z/0]+[!?]|n\.?[ad]\.?|missing|unknown|none|null|nil", re.IGNORECASE)
_VALUE = re.compile(
    r"[-+\u2212(]?[$€£¥]? ?[.,]?\d([\d.,:/'T\s+-]*\d)?\.?(e[-+]?\d+)? ?[Z%$€£¥)]?|[-+]?inf|true|false", re.I
)


def is_placeholder(cell: str) -> bool:
    """Returns whether a cell looks like someone's own way to write a missing value."""
    return _PLACEHOLDER.fullmatch(cell) is not None


def is_value(cell: str) -> bool:
    """Returns whether a cell looks like a number, a date or a truth value, as column names seldom do."""
    return _VALUE.fullmatch(cell) is not None
