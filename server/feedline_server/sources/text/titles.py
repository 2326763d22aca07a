"""Where a table begins, below any titles and comments."""

from collections.abc import Collection, Sequence

from feedline_server.sources.text.header import Verdict, judge
from feedline_server.sources.text.sample import Row, is_value


def find_top(rows: Sequence[Row], width: int, missing: Collection[str], known_header: list[str] | None) -> int:
    """The index of the table's first row. What may be a damaged row of data is never taken for a title."""
    cells = [row.cells for row in rows]

    def is_header(index: int) -> bool:
        verdict = judge(cells[index], cells[index + 1 :], missing) if len(cells[index]) == width else None
        return verdict == Verdict(True, sure=True) and (width == 1 or sum(map(bool, cells[index])) > 1)

    # The first row that fills the table's width, unless it stands apart above a header.
    full = len(rows) - 1
    for index, row in enumerate(rows[:-1]):
        if known_header and sorted(row.cells) == sorted(known_header):
            return index
        fitted = fit(row.cells, cells[index + 1 :], width)
        if fitted and not row.is_remark and 2 * sum(map(bool, fitted)) > width:
            apart = rows[index + 1].line > row.next_line and not any(map(is_value, cells[index + 1]))
            if not (apart and is_header(index + 1)):
                full = index
                break
    if is_header(full):
        return full
    for index, row in enumerate(rows[:full]):
        if row.is_remark:
            names_columns = is_marked(row, width) or (row.cells[0] == "#" and len(row.cells) == width + 1)
            if names_columns and index == full - 1:
                return index
        elif any(row.cells[1:]) or is_value(row.cells[0]) or row.cells[0] in missing:
            return index
        elif len(row.cells) == width:
            # A padded title, or a row with one value? Only text above numbers, or text that stands apart, is a title.
            above_numbers = width > 2 and is_value(cells[full][0])
            verdict = judge(cells[full], cells[full + 1 :], missing)
            apart = rows[full].line > rows[full - 1].next_line
            if not (above_numbers or apart or (width > 2 and verdict and verdict.header)):
                return index
    return full


def is_marked(row: Row, width: int) -> bool:
    """Whether a row may be a header as NumPy writes it, behind a comment sign."""
    return row.cells[0].startswith("# ") and len(row.cells) == width > 1 and all(row.cells)


def fit(cells: list[str], below: Sequence[list[str]], width: int) -> list[str] | None:
    """A row at the table's width, if it differs by no more than delimiters at the end of either."""
    if len(cells) >= width:
        return None if any(cells[width:]) else cells[:width]
    ends = [row[-1] for row in below if len(row) == width]
    return [*cells, ""] if len(cells) == width - 1 and 10 * sum(map(bool, ends)) < len(ends) + 5 else None
