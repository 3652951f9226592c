"""CSV and TSV files as people save them.

The standard library splits the lines. pandas joins the rows after a stray quotation mark, or else fails
without naming the line.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.errors import BenchError

Rows = dict[int, list[str]]
"""Each row's cells, by its line in the file."""

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 30
_SAMPLE_LINES = 300
_LONGEST_CELL = 2**31 - 1
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]*)?")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def read_csv(
    path: Path, text: str, is_label: Callable[[str], bool], is_header: Callable[[list[str]], bool]
) -> tuple[list[str], Rows]:
    """The header and the rows. `is_label` knows the names of a label column, and `is_header` a sure header."""
    csv.field_size_limit(_LONGEST_CELL)
    lines = list(io.StringIO(text))
    samples = {separator: _sample(lines, separator) for separator in _SEPARATORS}
    separator, top = _named_header(samples, is_label, is_header) or _first_full_row(path, samples, lines)
    header = samples[separator][top]
    width = max(index for index, name in enumerate(header) if name) + 1

    rows = {}
    for line, cells in _split(path, lines, top, separator, width).items():
        stripped = [cell.strip() for cell in cells]
        if any(stripped[width:]):
            raise _misquoted(path, line, separator, f"it has {len(cells)} cells, and the header has {width}")
        if stripped != header:  # Files that were joined repeat it.
            rows[line] = cells + [""] * (width - len(cells))
    _refuse_totals(path, rows)
    return header, rows


def _refuse_totals(path: Path, rows: Rows) -> None:
    """The sum of a column of labels would be one more class."""
    last = max(rows, default=0)
    cells = [cell.strip() for cell in rows.get(last, [])]
    new_numbers = [
        _NUMBER.fullmatch(cell) and not _recurs(rows, last, column) for column, cell in enumerate(cells)
    ]
    if any(new_numbers) and any(map(_TOTAL.fullmatch, cells)):
        raise BenchError(f"{path}, line {last} seems to be a row of totals. Remove it.")


def _sample(lines: list[str], separator: str) -> Rows:
    """The first lines that have two cells or more. Each is split alone, since a title may open a quotation."""
    rows = {}
    for number, line in enumerate(lines[:_SAMPLE_LINES], 1):
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
        if sum(map(bool, cells)) > 1:
            rows[number] = cells
    return rows


def _named_header(
    samples: dict[str, Rows], is_label: Callable[[str], bool], is_header: Callable[[list[str]], bool]
) -> tuple[str, int] | None:
    """The first row that names a label column, unless that word is a label itself, as y is beside n."""
    for top in range(1, _ROWS_ABOVE_HEADER + 1):
        for separator, rows in samples.items():
            cells = rows.get(top, [])
            named = [column for column, cell in enumerate(cells) if is_label(cell)]
            if named and (is_header(cells) or not _may_be_data(rows, top, named[0])):
                return separator, top
    return None


def _may_be_data(rows: Rows, top: int, column: int) -> bool:
    """Whether the row lies right under a possible header, or its column repeats a value from there or above."""
    so_far = [line for line in rows if line <= top and len(rows[line]) == len(rows[top])]
    under_names = top - 1 in so_far and all(cell and not _NUMBER.fullmatch(cell) for cell in rows[top - 1])
    if under_names and "label" not in rows[top][column].casefold():
        return True
    return any(_recurs(rows, line, column) for line in so_far)


def _first_full_row(path: Path, samples: dict[str, Rows], lines: list[str]) -> tuple[str, int]:
    """The first row that is as wide as most, under the separator that gives most rows one width."""
    widths = Counter(
        (separator, len(cells)) for separator in "\t|;," for cells in samples[separator].values()
    )
    for (separator, width), _ in widths.most_common(1):
        rows = samples[separator]
        top = min(line for line, cells in rows.items() if len(cells) == width)
        has_number = any(_NUMBER.fullmatch(cell) for cell in rows[top])
        is_first = not any(_recurs(rows, line, -1) for line in rows if line < top)
        if is_first and not has_number and not any(_recurs(rows, top, column) for column in range(width)):
            return separator, top
    first = next((line.strip() for line in lines if line.strip()), "")
    raise BenchError(f"{path} has no header row; it begins {first!r:.80}. Add one, such as text,label.")


def _recurs(rows: Rows, line: int, column: int) -> bool:
    """Whether another row has the same cell, as rows of data do."""
    cell = rows[line][column]
    others = [cells for cells in rows.values() if cells != rows[line] and column < len(cells)]
    return bool(cell) and any(cells[column] == cell for cells in others)


def _split(path: Path, lines: list[str], top: int, separator: str, width: int) -> Rows:
    """Tab-separated files, such as GLUE's, often give quotation marks no meaning."""
    literal = _parse(path, lines, top, separator, csv.QUOTE_NONE)
    try:
        quoted = _parse(path, lines, top, separator, csv.QUOTE_MINIMAL)
    except BenchError:
        if separator != "\t":
            raise
        return literal
    each_line_is_a_row = all(
        len(cells) >= width and not "".join(cells[width:]).strip() for cells in literal.values()
    )
    joined = [line for line, cells in literal.items() if len(quoted.get(line, ())) != len(cells)]
    if not each_line_is_a_row or not joined:
        return quoted
    # A quoted text may hold separators and line breaks too. Its lines then bring labels that no other row has.
    are_rows = any(_holds_labels(literal, quoted, column) for column in range(width))
    if are_rows and separator == "\t":
        return literal
    if not are_rows and separator != "\t":
        return quoted
    raise _misquoted(path, joined[0], separator, "it may be a row, or part of a quoted text")


def _holds_labels(literal: Rows, quoted: Rows, column: int) -> bool:
    sure = {cells[column].strip() for cells in quoted.values() if cells[column:]}
    counts = Counter(cells[column].strip() for cells in literal.values())
    return all(value and (value in sure or count > 1) for value, count in counts.items())


def _parse(path: Path, lines: list[str], top: int, separator: str, quoting: Any) -> Rows:
    reader = csv.reader(lines[top:], delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    rows = {}
    line = top + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows[line] = cells
            line = top + 1 + reader.line_num
    except csv.Error as error:
        raise _misquoted(path, line, separator, str(error)) from None
    return rows


def _misquoted(path: Path, line: int, separator: str, fault: str) -> BenchError:
    return BenchError(
        f"{path}, line {line}: {fault}. Put a text that holds {separator!r} or a quotation mark in quotation "
        "marks, and double the quotation marks inside it. Or save the table as JSON Lines."
    )
