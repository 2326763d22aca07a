"""Whether a row names the columns or is data, judged by the rows below it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from feedline_server.sources.text.names import are_names, is_name
from feedline_server.sources.text.numerals import MISSING, is_placeholder
from feedline_server.sources.text.sample import is_value

_JUDGED_COLUMNS = 2_000


@dataclass(frozen=True)
class Verdict:
    header: bool
    sure: bool
    """Whether it rests on words or numbers above numbers. If not, the source's first file has the last word."""
    corrected: bool = field(default=False, compare=False)
    """Whether release 0.1.0 took the row for the opposite."""


def judge(first: Sequence[str], below: Sequence[Sequence[str]], missing: Collection[str]) -> Verdict | None:
    """None if the row may as well be names as data."""

    def says_something(cell: str) -> bool:
        return cell not in MISSING and cell not in missing and not is_placeholder(cell)

    below = [row for row in below if row != first and len(row) == len(first)]
    if not below:
        if any(map(is_value, first)):
            return Verdict(False, sure=False)
        return Verdict(True, sure=False) if all(is_name(cell) for cell in first if cell) else None
    columns = list(zip(*(row[:_JUDGED_COLUMNS] for row in below), strict=True))
    has_prose = any(says_something(cell) and not (is_name(cell) or is_value(cell)) for cell in first)
    words = values = 0
    texts, mixed = [], False
    for cell, column in zip(first, columns, strict=False):
        filled = list(filter(says_something, column))
        numbers = sum(map(is_value, filled))
        if not filled or 2 * numbers < len(filled):
            texts.append((cell, filled))
        elif is_value(cell):
            values += 1
        elif says_something(cell):
            # Among answers that are mostly numbers, the first may be one of the words.
            is_answer = has_prose and len({other for other in filled if not is_value(other)}) > len(filled) // 10
            mixed |= is_answer
            words += not is_answer
    if words:
        return Verdict(True, sure=not values) if words > values or _counts_up(first) else None
    if mixed:
        return None
    if _counts_up(first) and (values or (len(first) > 1 and all(map(is_value, first)))):
        verdict = _judge_numbers(first, columns)
        return None if verdict and verdict.header and any(cell in filled for cell, filled in texts) else verdict
    if values:
        return Verdict(False, sure=True)
    if not any(map(says_something, first)) and any(cell in MISSING or cell in missing for cell in first):
        return Verdict(False, sure=False)
    header = are_names([(cell, filled) for cell, filled in texts if says_something(cell)])
    mostly_new = 2 * sum(cell in filled for cell, filled in texts) < len(columns)
    return None if header is None else Verdict(header, sure=False, corrected=header != mostly_new)


def unique_names(cells: Sequence[str]) -> list[str]:
    """An empty name becomes c and the column's index. A repeated one gets _2, _3 and so on."""
    cells = [cell.strip() for cell in cells]
    taken, names = set(cells), []
    counts: dict[str, int] = {}
    for index, cell in enumerate(cells):
        name = stem = cell or f"c{index}"
        if not cell or cell in counts:
            while name in taken:
                counts[stem] = counts.get(stem, 1) + 1
                name = f"{stem}_{counts[stem]}"
        counts.setdefault(cell, 1)
        taken.add(name)
        names.append(name)
    return names


def _whole(cell: str) -> int | None:
    return int(cell) if cell.isdecimal() and len(cell) < 7 else None


def _counts_up(cells: Sequence[str]) -> bool:
    """Whether the numbers in a row are 0, 1, 2 as pandas names columns, 1, 2, 3 after a name, or rising years."""
    found = [_whole(cell) for cell in cells if is_value(cell)]
    numbers = [number for number in found if number is not None]
    if len(numbers) < len(found):
        return False
    years = len(numbers) > 1 and numbers == sorted(set(numbers)) and numbers[0] >= 1900 and numbers[-1] <= 2100
    start = int(numbers[:2] == [1, 2] and not is_value(cells[0]))
    return years or numbers == list(range(start, start + len(numbers)))


def _judge_numbers(first: Sequence[str], columns: Sequence[Sequence[str]]) -> Verdict | None:
    """Judges a row whose numbers count up."""
    if not first[0] and list(columns[0]) == [str(row) for row in range(len(columns[0]))]:
        return Verdict(True, sure=False)
    numbered = [(int(name), column) for name, column in zip(first, columns, strict=False) if is_value(name)]
    under = [cell for _, column in numbered for cell in column if cell]
    if not numbered:
        return Verdict(False, sure=True)
    if numbered[0][0] > 1:
        years = sum(1900 <= (_whole(cell) or 0) <= 2100 for cell in under)
        if 2 * years > len(under):
            return Verdict(False, sure=False)
        near = sum(1700 <= (_whole(cell) or 0) <= 2200 for cell in under)
        return Verdict(True, sure=False, corrected=years > 0) if 4 * near <= len(under) else None
    has_whole = any(cell.lstrip("-").isdecimal() for cell in under)
    if any(any(column) and not any(map(is_value, column)) for _, column in numbered):
        return Verdict(True, sure=False, corrected=has_whole)
    if not has_whole and len(numbered) == len(first) < 3:
        # Columns that pandas has numbered, unless they may be a curve that begins at 0.
        is_scattered = len(numbered) == 2 and len(under) >= 16 and not any(_is_sorted(one) for _, one in numbered)
        return Verdict(True, sure=False) if is_scattered else None
    if len(first) == 1 and not _is_within(*numbered[0]):
        return None  # pandas calls a lone column 0.
    if not has_whole or len(numbered) == 1:
        return Verdict(len(numbered) > 1, sure=False)
    rows = [[_whole(cell) for cell in row] for row in zip(*(column for _, column in numbered), strict=True)]
    if len(numbered) > 4:
        # So long a count is no chance, unless the table holds ranks or counts on.
        if not any(len(set(row)) == len(row) == _span(row) for row in rows):
            return Verdict(True, sure=False, corrected=True)
        return Verdict(False, sure=False) if all(len(set(row)) == len(row) == _span(row) for row in rows) else None
    in_range = all(_is_within(name, column) for name, column in numbered)
    counts_on = all(len(row) == _span(row) for row in rows)
    return Verdict(False, sure=False) if counts_on or (in_range and len(numbered) == 2) else None


def _is_sorted(column: Sequence[str]) -> bool:
    try:
        numbers = [float(cell.replace(",", ".")) for cell in column if cell]
    except ValueError:
        return False
    return sorted(numbers) in (numbers, numbers[::-1])


def _span(numbers: Sequence[int | None]) -> int:
    known = [number for number in numbers if number is not None]
    return max(known) - min(known) + 1 if len(known) == len(numbers) else 0


def _is_within(number: int, column: Sequence[str]) -> bool:
    """Whether a column has this whole number or comes close to it."""
    return any(abs(other - number) <= 2 for other in map(_whole, column) if other is not None)
