"""Tables as people save them: CSV, JSON Lines, Parquet, or a split of a Hub data set."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from bench.errors import BenchError, unknown

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 30
_LONGEST_CELL = 2**31 - 1
_JSON_FORM = 'Write one object such as {"text": "...", "label": 0} on each line, or one array of them.'


def column_key(name: str) -> str:
    """Columns and arrays answer to their name in any letter case, with spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@dataclass(frozen=True)
class Table:
    origin: str
    columns: list[str]
    values: Callable[[str], list[Any]]
    lines: Sequence[int] | None = None
    """Each row's line in the file."""
    dataset: Any = None
    """The `datasets.Dataset` behind it, if there is one."""

    def place(self, row: int) -> str:
        return f"{self.origin}, {f'line {self.lines[row]}' if self.lines else f'row {row + 1}'}"

    def find(self, names: Iterable[str]) -> str | None:
        """The first of `names` that is a column."""
        for name in names:
            found = [column for column in self.columns if column_key(column) == column_key(name)]
            if len(found) > 1:
                raise BenchError(f"{self.origin} has {len(found)} columns named '{name}'.")
            if found:
                return found[0]
        return None

    def require(self, name: str) -> str:
        if (column := self.find([name])) is None:
            raise BenchError(f"{self.origin}: {unknown('column', name, self.columns)}")
        return column

    def feature(self, column: str) -> Any:
        return None if self.dataset is None else self.dataset.features[column]


def from_dataset(origin: str, dataset: Any) -> Table:
    def values(column: str) -> list[Any]:
        return list(dataset.select_columns(column).with_format("arrow")[:][column].to_pylist())

    return Table(origin, dataset.column_names, values, dataset=dataset)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")


def read_table(path: Path, label_names: Sequence[str]) -> Table:
    """The header of a CSV file is its first row that has one of `label_names`."""
    if not is_table(path):
        raise BenchError(f"Cannot read {path}: a table must be a .csv, .tsv, .jsonl, .json or .parquet file.")
    try:
        if path.suffix.lower() == ".parquet":
            return _read_parquet(path)
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise BenchError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise BenchError(f"Cannot read {path}: {error}") from None
    if path.suffix.lower() in (".csv", ".tsv"):
        return _read_csv(path, text, label_names)
    return _read_json(path, text)


def _read_parquet(path: Path) -> Table:
    import datasets
    from pyarrow import parquet

    return from_dataset(str(path), datasets.Dataset(parquet.read_table(path), fingerprint="file"))


def _read_json(path: Path, text: str) -> Table:
    """One object on each line, or one array of them."""
    rows = []
    lines = []
    try:
        if text.lstrip().startswith("["):
            rows = json.loads(text)
        else:
            for number, line in enumerate(text.split("\n"), 1):
                if line.strip():
                    lines.append(number)
                    rows.append(json.loads(line))
    except (ValueError, RecursionError) as error:
        place = f"{path}, line {lines[-1]}" if lines else path
        raise BenchError(f"{place} is not valid JSON: {error}. {_JSON_FORM}") from None
    if not all(isinstance(row, dict) for row in rows):
        raise BenchError(f"{path} has an example that is not an object. {_JSON_FORM}")
    columns = {column_key(key): key for key in dict.fromkeys(key for row in rows for key in row)}
    rows = [{columns[column_key(key)]: value for key, value in row.items()} for row in rows]
    return Table(str(path), list(columns.values()), lambda column: [row.get(column) for row in rows], lines)


def _read_csv(path: Path, text: str, label_names: Sequence[str]) -> Table:
    """Not by pandas, which joins the rows after a stray quotation mark, or else fails without naming the line."""
    csv.field_size_limit(_LONGEST_CELL)
    physical = list(io.StringIO(text))
    top, separator, header = _find_header(path, physical, label_names)
    try:
        rows, lines = _split(path, physical, top, separator, header, quoted=True)
    except BenchError:
        if separator != "\t":
            raise
        # Tab-separated files, such as GLUE's, often give quotation marks no meaning.
        rows, lines = _split(path, physical, top, separator, header, quoted=False)
    names = [name for name in header if name]
    return Table(str(path), names, lambda column: [row[header.index(column)] for row in rows], lines)


def _find_header(path: Path, physical: list[str], label_names: Sequence[str]) -> tuple[int, str, list[str]]:
    keys = {column_key(name) for name in label_names}
    for top, line in enumerate(islice(physical, _ROWS_ABOVE_HEADER)):
        for separator in _SEPARATORS:
            cells = [
                cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
            if sum(map(bool, cells)) > 1 and keys & set(map(column_key, cells)):
                return top, separator, cells
    first = next((line.strip() for line in physical if line.strip()), "")
    raise BenchError(
        f"{path} has no header row with a column named {' or '.join(label_names[:3])}; "
        f"it begins {first!r:.80}. Add a header, or set label_column."
    )


def _split(
    path: Path, physical: list[str], top: int, separator: str, header: list[str], *, quoted: bool
) -> tuple[list[list[str]], list[int]]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        physical[top + 1 :], delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    width = max(index for index, name in enumerate(header) if name) + 1
    rows, lines, line = [], [], top + 2
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != header:
                if any(stripped[width:]):
                    raise csv.Error(f"it has {len(cells)} cells, and the header has {width}")
                rows.append(cells + [""] * (width - len(cells)))
                lines.append(line)
            line = top + 2 + reader.line_num
    except csv.Error as error:
        raise BenchError(
            f"{path}, line {line}: {error}. Put a text that holds {separator!r} in quotation marks, and "
            "double the quotation marks inside it."
        ) from None
    return rows, lines
