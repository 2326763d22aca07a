"""Finds where a table begins below any titles, and judges whether its first row names the columns or is data."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from feedline_server.sources.text.spellings import MISSING, is_placeholder, is_value
from feedline_server.sources.text.tokenizer import SampledRow

_JUDGED_COLUMNS = 2_000
_NAME = re.compile(r"[^\W\d][\w.-]*( [\w()/%-]+){0,3}")
_FILE = re.compile(r".+\.(jpe?g|png|bmp|gif|tiff?|webp|wav|mp[34]|flac|ogg|txt|npy|json|pdf|com|org|net)", re.I)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_USUAL_WORDS = """
    abstract address annotation answer article audio author body caption category chosen city class code col column
    comment company completion content context country date definition description doc document email emotion en english
    entity file filename filepath first full gender genre group headline hypothesis id image img input instruction
    intent item key keyword label lang language last lemma link location message name note output paragraph passage path
    phrase premise product prompt query question rejected reply response review sentence sentiment source speaker
    species split src state status subject summary tag target term text tgt title token topic transcript transcription
    translation tweet type url user username utterance value word x y
"""
_USUAL = frozenset(_USUAL_WORDS.split())
# Sentences as short as names, with which lists of phrases and dialogues begin.
_SAYINGS = frozenset({"hello", "hi", "hey", "thanks", "thank you", "good morning", "goodbye", "welcome"})
_LONGEST_NAME = 40
_ENOUGH_ROWS = 5
"""With fewer rows than this, a short first cell differs from those below it by chance."""


def find_top(rows: Sequence[SampledRow], width: int, missing: Collection[str], known_header: list[str] | None) -> int:
    """Returns the index of the table's first row. A row that may be damaged data is never taken for a title."""
    cells = [row.cells for row in rows]

    def is_header(index: int) -> bool:
        verdict = judge_header(cells[index], cells[index + 1 :], missing) if len(cells[index]) == width else None
        return verdict == HeaderVerdict(True, sure=True) and (width == 1 or sum(map(bool, cells[index])) > 1)

    # The first row that fills the table's width, unless it stands apart above a header.
    full = len(rows) - 1
    for index, row in enumerate(rows[:-1]):
        if known_header and sorted(row.cells) == sorted(known_header):
            return index
        fitted = fit_to_width(row.cells, cells[index + 1 :], width)
        if fitted and not row.is_remark and 2 * sum(map(bool, fitted)) > width:
            apart = rows[index + 1].line > row.next_line and not any(map(is_value, cells[index + 1]))
            if not (apart and is_header(index + 1)):
                full = index
                break
    if is_header(full):
        return full
    for index, row in enumerate(rows[:full]):
        if row.is_remark:
            names_columns = is_commented_header(row, width) or (row.cells[0] == "#" and len(row.cells) == width + 1)
            if names_columns and index == full - 1:
                return index
        elif any(row.cells[1:]) or is_value(row.cells[0]) or row.cells[0] in missing:
            return index
        elif len(row.cells) == width:
            # A padded title, or a row with one value? Only text above numbers, or text that stands apart, is a title.
            above_numbers = width > 2 and is_value(cells[full][0])
            verdict = judge_header(cells[full], cells[full + 1 :], missing)
            apart = rows[full].line > rows[full - 1].next_line
            if not (above_numbers or apart or (width > 2 and verdict and verdict.header)):
                return index
    return full


def is_commented_header(row: SampledRow, width: int) -> bool:
    """Returns whether a row may be a header behind a comment sign, as NumPy writes it."""
    return row.cells[0].startswith("# ") and len(row.cells) == width > 1 and all(row.cells)


def fit_to_width(cells: list[str], below: Sequence[list[str]], width: int) -> list[str] | None:
    """Returns a row at the table's width if the two differ only by delimiters at the line's end, and else None."""
    if len(cells) >= width:
        return None if any(cells[width:]) else cells[:width]
    ends = [row[-1] for row in below if len(row) == width]
    return [*cells, ""] if len(cells) == width - 1 and 10 * sum(map(bool, ends)) < len(ends) + 5 else None


@dataclass(frozen=True)
class HeaderVerdict:
    """Whether a row is a header, and how certain that is."""

    header: bool
    sure: bool
    """Whether the verdict rests on words or numbers above numbers. If not, the source's first file overrules it."""
    corrected: bool = field(default=False, compare=False)
    """Whether release 0.1.0 took the row for the opposite."""


def judge_header(
    first: Sequence[str], below: Sequence[Sequence[str]], missing: Collection[str]
) -> HeaderVerdict | None:
    """Judges a row by the rows below it. Returns None if it may as well be names as data."""

    def says_something(cell: str) -> bool:
        return cell not in MISSING and cell not in missing and not is_placeholder(cell)

    below = [row for row in below if row != first and len(row) == len(first)]
    if not below:
        if any(map(is_value, first)):
            return HeaderVerdict(False, sure=False)
        return HeaderVerdict(True, sure=False) if all(_is_name(cell) for cell in first if cell) else None
    columns = list(zip(*(row[:_JUDGED_COLUMNS] for row in below), strict=True))
    has_prose = any(says_something(cell) and not (_is_name(cell) or is_value(cell)) for cell in first)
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
        return HeaderVerdict(True, sure=not values) if words > values or _counts_up(first) else None
    if mixed:
        return None
    if _counts_up(first) and (values or (len(first) > 1 and all(map(is_value, first)))):
        verdict = _judge_numbers(first, columns)
        return None if verdict and verdict.header and any(cell in filled for cell, filled in texts) else verdict
    if values:
        return HeaderVerdict(False, sure=True)
    if not any(map(says_something, first)) and any(cell in MISSING or cell in missing for cell in first):
        return HeaderVerdict(False, sure=False)
    header = _are_names([(cell, filled) for cell, filled in texts if says_something(cell)])
    mostly_new = 2 * sum(cell in filled for cell, filled in texts) < len(columns)
    return None if header is None else HeaderVerdict(header, sure=False, corrected=header != mostly_new)


def unique_names(cells: Sequence[str]) -> list[str]:
    """Names an empty cell `c` and its column's index, and adds `_2`, `_3` and so on to repeated names."""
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
    """Returns whether a row's numbers are 0, 1, 2 as pandas names columns, 1, 2, 3 after a name, or rising years."""
    found = [_whole(cell) for cell in cells if is_value(cell)]
    numbers = [number for number in found if number is not None]
    if len(numbers) < len(found):
        return False
    years = len(numbers) > 1 and numbers == sorted(set(numbers)) and numbers[0] >= 1900 and numbers[-1] <= 2100
    start = int(numbers[:2] == [1, 2] and not is_value(cells[0]))
    return years or numbers == list(range(start, start + len(numbers)))


def _judge_numbers(first: Sequence[str], columns: Sequence[Sequence[str]]) -> HeaderVerdict | None:
    """Judges a row whose numbers count up."""
    if not first[0] and list(columns[0]) == [str(row) for row in range(len(columns[0]))]:
        return HeaderVerdict(True, sure=False)
    numbered = [(int(name), column) for name, column in zip(first, columns, strict=False) if is_value(name)]
    under = [cell for _, column in numbered for cell in column if cell]
    if not numbered:
        return HeaderVerdict(False, sure=True)
    if numbered[0][0] > 1:
        years = sum(1900 <= (_whole(cell) or 0) <= 2100 for cell in under)
        if 2 * years > len(under):
            return HeaderVerdict(False, sure=False)
        near = sum(1700 <= (_whole(cell) or 0) <= 2200 for cell in under)
        return HeaderVerdict(True, sure=False, corrected=years > 0) if 4 * near <= len(under) else None
    has_whole = any(cell.lstrip("-").isdecimal() for cell in under)
    if any(any(column) and not any(map(is_value, column)) for _, column in numbered):
        return HeaderVerdict(True, sure=False, corrected=has_whole)
    if not has_whole and len(numbered) == len(first) < 3:
        # Columns that pandas has numbered, unless they may be a curve that begins at 0.
        is_scattered = len(numbered) == 2 and len(under) >= 16 and not any(_is_sorted(one) for _, one in numbered)
        return HeaderVerdict(True, sure=False) if is_scattered else None
    if len(first) == 1 and not _is_within(*numbered[0]):
        return None  # pandas calls a lone column 0.
    if not has_whole or len(numbered) == 1:
        return HeaderVerdict(len(numbered) > 1, sure=False)
    rows = [[_whole(cell) for cell in row] for row in zip(*(column for _, column in numbered), strict=True)]
    if len(numbered) > 4:
        # So long a count is no chance, unless the table holds ranks or counts on.
        if not any(len(set(row)) == len(row) == _span(row) for row in rows):
            return HeaderVerdict(True, sure=False, corrected=True)
        return (
            HeaderVerdict(False, sure=False) if all(len(set(row)) == len(row) == _span(row) for row in rows) else None
        )
    in_range = all(_is_within(name, column) for name, column in numbered)
    counts_on = all(len(row) == _span(row) for row in rows)
    return HeaderVerdict(False, sure=False) if counts_on or (in_range and len(numbered) == 2) else None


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
    """Returns whether a column has this whole number or one close to it."""
    return any(abs(other - number) <= 2 for other in map(_whole, column) if other is not None)


def _is_name(cell: str) -> bool:
    return len(cell) <= _LONGEST_NAME and bool(_NAME.fullmatch(cell)) and cell[-1] != "." and not _FILE.fullmatch(cell)


def _are_names(columns: Sequence[tuple[str, Sequence[str]]]) -> bool | None:
    """Judges text above text, given each column's first cell and the filled cells below it. None means unclear."""
    count = len(columns)
    recurring = sum(cell in below for cell, below in columns)
    usual = sum(_is_usual_name(cell, below) for cell, below in columns)
    unlike = [below for cell, below in columns if _is_name(cell) and _is_unlike(cell, below)]
    all_names = all(_is_name(cell) for cell, _ in columns)
    if recurring and usual <= recurring:
        return None if usual == count or (usual and all_names and 2 * recurring < count) else False
    if usual == count:
        return True
    if not usual and any(cell.lower() in _SAYINGS for cell, _ in columns):
        return None
    if all_names:
        distinct = len({cell for cell, _ in columns}) == count
        telling = 2 * usual >= count or 2 * len(unlike) > count or (usual and unlike)
        return True if distinct and (telling or any(len(below) >= _ENOUGH_ROWS for below in unlike)) else None
    if 2 * usual > count or (usual and 2 * len(unlike) >= count):
        return True
    # Long names, such as the questions of a survey, stand out from their columns. Data does not.
    blends_in = all(_is_name(cell) or _blends_in(cell, below) for cell, below in columns)
    return False if blends_in and not usual and not unlike else None


def is_usual(cell: str) -> bool:
    """Returns whether a name ends in a word that many tables use, as "review_text", "Labels" and "sentence1" do."""
    words = [word.lower() for word in _WORD.findall(cell)]
    if not (words and _is_name(cell) and cell.isascii()):
        return False
    # "Product name" is a name, and "great product" a review.
    return all(word in _USUAL or word.removesuffix("s") in _USUAL for word in (words if " " in cell else words[-1:]))


def _is_usual_name(first: str, below: Sequence[str]) -> bool:
    ending = " " + first.rpartition(" ")[2]
    alike = (is_usual(cell) or (" " in first and cell.endswith(ending)) for cell in below)
    return is_usual(first) and 2 * sum(alike) <= len(below)


def _is_unlike(name: str, below: Sequence[str]) -> bool:
    if name in below or len(below) < (_ENOUGH_ROWS if " " in name else 1):
        return False
    once = sum(count == 1 for count in Counter(below).values())
    is_categorical = len(below) >= 8 and 10 * once <= len(below)
    return is_categorical or 10 * sum(_resembles(name, cell) for cell in below) < len(below)


def _resembles(name: str, cell: str) -> bool:
    return (
        _is_name(cell)
        and name[0].isupper() == cell[0].isupper()
        and ("_" in cell or "_" not in name)
        and any(map(str.isdigit, name)) == any(map(str.isdigit, cell))
        and cell.count(" ") < name.count(" ") + 2
        and len(cell) < (2 * len(name) + 6 if len(name) > 1 else 2)
    )


def _blends_in(first: str, below: Sequence[str]) -> bool:
    def kind(cell: str) -> tuple[bool, bool, bool]:
        return _is_name(cell), is_value(cell), cell.endswith(("?", ":"))

    return 10 * sum(kind(cell) == kind(first) for cell in below) >= max(len(below), 1)
