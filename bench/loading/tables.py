"""A user's own tables: finding their splits and columns, and reading them as texts."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

from bench.core.examples import Text
from bench.errors import BenchError
from bench.loading.hub_data import load_splits, local_folder
from bench.loading.labels import Column
from bench.loading.table_files import Table, from_dataset, is_table, read_table
from bench.settings import Settings

T = TypeVar("T")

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
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "validation", "validation_matched", "valid", "val", "dev")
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


def with_test_data(splits: list[T], test_splits: list[T] | None) -> list[T]:
    """The training split, and then the test split if there is one. `test_data` wins over the data's own."""
    return splits if test_splits is None else [splits[0], test_splits[-1]]


def train_and_test(origin: str, splits: Mapping[str, T]) -> list[T]:
    """The training and test splits among named ones, or the only one that there is."""
    lowered = {name.lower(): split for name, split in splits.items()}
    found = [
        next((lowered[name] for name in names if name in lowered), None)
        for names in (TRAIN_NAMES, TEST_NAMES)
    ]
    if chosen := [split for split in found if split is not None]:
        return chosen
    if len(splits) != 1:
        raise BenchError(
            f"{origin} has no split named train or test. It has: {', '.join(splits) or 'nothing'}."
        )
    return list(splits.values())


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
    path = locate(data)
    names = [settings.label_column] if settings.label_column else LABEL_NAMES
    if path and path.is_file():
        splits = {"train": read_table(path, names)}
    elif path and (files := _split_files(path)):
        splits = {name: read_table(file, names) for name, file in files.items()}
    else:
        hub_id, _, config = data.partition(":")
        loaded = load_splits(hub_id, hub_id, config or None, folder=path)
        splits = {name: from_dataset(f"{data} ({name})", dataset) for name, dataset in loaded.items()}
    if len(splits) > 1:  # Test labels are often withheld; the validation split then stands in.
        splits = {name: table for name, table in splits.items() if not _is_withheld(name, table, names)}
    tables = train_and_test(data, splits)
    for table in tables:
        if not table.columns or not len(label_column(table, settings).values):
            raise BenchError(f"{table.origin} holds no examples.")
    return tables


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
            texts.append(unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").strip())
        columns.append(texts)
    return list(zip(*columns, strict=True))


def _split_files(folder: Path) -> dict[str, Path]:
    """A folder's table files by split, unless it is laid out in shards that `datasets` must join."""
    files = {file.stem.lower(): file for file in sorted(folder.glob("[!.]*")) if is_table(file)}
    if any(name.startswith(("train-", "test-")) for name in files):
        return {}
    named = {name: file for name, file in files.items() if name in TRAIN_NAMES + TEST_NAMES}
    if "metadata" in files:
        return {"train": files["metadata"]}
    return named or (files if len(files) == 1 else {})


def _is_withheld(split: str, table: Table, label_names: Sequence[str]) -> bool:
    name = table.find(label_names)
    return split == "test" and (name is None or all(each in (-1, "-1") for each in table.values(name)))


def _label_name(table: Table, settings: Settings) -> str:
    if settings.label_column:
        return table.require(settings.label_column)
    found = [column for name in LABEL_NAMES if (column := table.find([name]))]
    if len(found) == 1 or (found and table.find(["label"])):
        return found[0]
    raise BenchError(
        f"{table.origin}: set label_column to the column of classes, among {', '.join(table.columns)}."
    )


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
