"""A user's own tables: finding their splits and columns, and reading them as texts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from bench.core.examples import Text
from bench.errors import BenchError
from bench.loading.hub_data import load_splits, local_folder
from bench.loading.labels import Column, check_characters
from bench.loading.splits import role, train_and_test, unused_note
from bench.loading.table_files import LABEL_NAMES, Table, from_dataset, is_table, read_table
from bench.settings import Settings

_TEXT_NAMES = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text",),
    ("sentence",),
)
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")


def locate(data: str, built_in: Sequence[str] = ()) -> Path | None:
    """The file or folder that `data` names, here or under BENCH_DATA. None if it is a Hub id."""
    path = Path(data).expanduser()
    if path.exists():
        return path
    if not path.is_absolute() and (folder := local_folder(data)):
        return folder
    if _HUB_ID.fullmatch(data) and not is_table(path) and path.suffix.lower() != ".npz":
        return None
    close = get_close_matches(data.lower(), built_in, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    raise BenchError(f"There is no file, folder or built-in data set '{data}', and it is no Hub id.{hint}")


def open_tables(data: str, settings: Settings) -> list[Table]:
    """The training and test splits, or the only one."""
    path = locate(data)
    files = _split_files(path) if path else {}
    loaded = {}
    if not files:
        hub_id, _, config = data.partition(":")
        loaded = load_splits(hub_id, hub_id, config or None, folder=path)

    @cache
    def table_of(split: str) -> Table:
        if files:
            return read_table(files[split], settings.label_column)
        return from_dataset(f"{data} ({split})", loaded[split])

    splits = list(files or loaded)
    labelled = list(splits)
    chosen = train_and_test(data, labelled)
    # Test labels are often withheld. A validation split then stands in.
    while labelled[1:] and _is_withheld(table_of(chosen[-1]), table_of(chosen[0]), settings):
        labelled.remove(chosen[-1])
        chosen = train_and_test(data, labelled)
    tables = [table_of(split) for split in chosen]
    for table in tables:
        if not table.columns or not len(label_column(table, settings).values):
            raise BenchError(f"{table.origin} holds no examples.")

    notes = unused_note([split for split in splits if split not in chosen])
    if not settings.label_column and not tables[0].find(LABEL_NAMES):
        notes += (f"The classes are the column '{_label_name(tables[0], settings)}', whose values repeat.",)
    return [replace(table, notes=notes) for table in tables]


def label_column(table: Table, settings: Settings) -> Column:
    name = _label_name(table, settings)
    return Column(table.values(name), table.place, getattr(table.feature(name), "names", None))


def client_column(table: Table, settings: Settings) -> Column | None:
    if settings.client_column is None:
        return None
    return Column(table.values(table.require(settings.client_column)), table.place)


def texts_of(table: Table, settings: Settings) -> list[Text]:
    columns = []
    for name in _text_names(table, settings):
        texts = []
        for row, value in enumerate(table.values(name)):
            if value is None or isinstance(value, list | dict | bytes) or not str(value).strip():
                raise BenchError(f"{table.place(row)}: '{name}' must hold a text, but it is {value!r:.60}.")
            check_characters(str(value), table.place(row))
            texts.append(unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").strip())
        columns.append(texts)
    return list(zip(*columns, strict=True))


def _split_files(path: Path) -> dict[str, Path]:
    """The table files by split. Empty if `datasets` has to find them, or to join Parquet shards."""
    if path.is_file():
        return {"train": path}
    files: dict[str, Path] = {}
    for file in sorted(filter(is_table, path.glob("[!.]*"))):
        if files.setdefault(file.stem, file) != file:
            raise BenchError(f"{path} holds both {files[file.stem].name} and {file.name}. Keep one.")
    for name, file in files.items():
        if name.lower() == "metadata":
            return {"train": file}
    parquet = [name for name, file in files.items() if file.suffix.lower() == ".parquet"]
    in_shards = any(re.search(r"[-_][0-9]", name) for name in parquet) or not any(map(role, files))
    return {} if parquet and in_shards and len(files) > 1 else files


def _is_withheld(test: Table, other: Table, settings: Settings) -> bool:
    name = test.find([_label_name(other, settings)])
    if name is None:
        return len(test.columns) < len(other.columns)
    return set(map(str, test.values(name))) == {"-1"}


def _label_name(table: Table, settings: Settings) -> str:
    if settings.label_column:
        return table.require(settings.label_column)
    found = [column for name in LABEL_NAMES if (column := table.find([name]))]
    if not found and len(table.columns) == 2 and not settings.client_column and table.dataset is None:
        found = [column for column in table.columns if _repeats(table.values(column))]
    if len(found) == 1 or (found and table.find(["label"])):
        return found[0]
    raise BenchError(
        f"{table.origin}: set label_column to the column of classes, among {', '.join(table.columns)}."
    )


def _repeats(values: Sequence[object]) -> bool:
    """A first value that never comes again may be the true header, under a title."""
    counts = Counter(map(str, values))
    return 1 < len(counts) <= len(values) / 2 and counts[str(values[0])] > 1


def _text_names(table: Table, settings: Settings) -> list[str]:
    if settings.input_columns:
        if len(settings.input_columns) > 2:
            raise BenchError("input_columns takes one column of texts, or two for pairs.")
        return [table.require(name) for name in settings.input_columns]
    for names in _TEXT_NAMES:
        if all(table.find([name]) for name in names):
            return [table.require(name) for name in names]
    taken = (
        _label_name(table, settings),
        table.find([settings.client_column or ""]),
        table.find(["id", "idx"]),
    )
    rest = [column for column in table.columns if column not in taken]
    if len(rest) == 1 and any(char.isalpha() for value in table.values(rest[0])[:100] for char in str(value)):
        return rest
    raise BenchError(
        f"{table.origin}: set input_columns to the column of texts, among {', '.join(table.columns)}."
    )
