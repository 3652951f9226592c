"""Tables as people save them: CSV, JSON Lines, Parquet, or a split of a Hub data set."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.errors import BenchError, unknown
from bench.loading.csv_files import read_csv

LABEL_NAMES = (
    "label",
    "labels",
    "class",
    "category",
    "target",
    "fine_label",
    "condition_label",
    "sentiment",
    "y",
)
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
    notes: tuple[str, ...] = ()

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


def read_table(path: Path, label_column: str | None) -> Table:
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
        return _read_csv(path, text, label_column)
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
    columns: dict[str, str] = {}
    cells = []
    for row in rows:
        cells.append({columns.setdefault(column_key(key), key): value for key, value in row.items()})
        if len(cells[-1]) < len(row):
            raise BenchError(
                f"{path}: example {len(cells)} has two keys of one name, among {', '.join(row)!a}."
            )
    return Table(str(path), list(columns.values()), lambda column: [row.get(column) for row in cells], lines)


def _read_csv(path: Path, text: str, label_column: str | None) -> Table:
    label_keys = {column_key(name) for name in ([label_column] if label_column else LABEL_NAMES)}

    def is_header(cells: list[str]) -> bool:
        return bool(label_column or {"text", "sentence", "filename"} & set(map(column_key, cells)))

    header, rows = read_csv(path, text, lambda cell: column_key(cell) in label_keys, is_header)

    def values(column: str) -> list[Any]:
        index = header.index(column)
        return [cells[index] for cells in rows.values()]

    return Table(str(path), [name for name in header if name], values, list(rows))
