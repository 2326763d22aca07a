"""Whether a row names the columns or is data, judged by the rows below it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from feedline_server.sources.text.numerals import MISSING, is_placeholder
from feedline_server.sources.text.sample import is_value

_JUDGED_COLUMNS = 2_000


@dataclass(frozen=True)
class Verdict:
    header: bool
    sure: bool


def judge(first: Sequence[str], below: Sequence[Sequence[str]], missing: Collection[str]) -> Verdict | None:
    """None if the row looks like both."""

    def says_something(cell: str) -> bool:
        return cell not in MISSING and cell not in missing and not is_placeholder(cell)

    below = [row for row in below if row != first and len(row) == len(first)]
    if not below:
        return Verdict(not any(map(is_value, first)), sure=False)
    words = values = recurring = 0
    columns = list(zip(*(row[:_JUDGED_COLUMNS] for row in below), strict=True))
    for cell, column in zip(first, columns, strict=False):
        filled = list(filter(says_something, column))
        if filled and 2 * sum(map(is_value, filled)) >= len(filled):
            values += is_value(cell)
            words += says_something(cell) and not is_value(cell)
        else:
            recurring += cell in filled
    if words:
        return Verdict(True, sure=not values) if words > values or _counts_up(first) else None
    if values:
        return Verdict(_numbers_are_names(first, columns), sure=False) if _counts_up(first) else Verdict(False, True)
    if not any(map(says_something, first)) and any(cell in MISSING or cell in missing for cell in first):
        return Verdict(False, sure=False)
    return Verdict(2 * recurring < len(columns), sure=False)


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


def _numbers_are_names(first: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    if not first[0] and list(columns[0]) == [str(row) for row in range(len(columns[0]))]:
        return True
    under = [cell for name, column in zip(first, columns, strict=False) if is_value(name) for cell in column if cell]
    if "1" in first or "0" in first:
        return sum(map(is_value, first)) > 1 and not any(cell.lstrip("-").isdecimal() for cell in under)
    return not any(1900 <= (_whole(cell) or 0) <= 2100 for cell in under)
