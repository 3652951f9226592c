"""Text data, without repeats and in an order that depends only on its content."""

import hashlib
import json
from collections.abc import Container
from functools import lru_cache

import numpy as np

from bench.core.examples import Examples, Source, Text, plain
from bench.errors import BenchError
from bench.loading.hub_data import local_folder
from bench.loading.image_cache import fingerprint
from bench.loading.labels import check_trainable, encode_labels, encode_owners
from bench.loading.tables import client_column, label_column, locate, open_tables, texts_of, with_test_data
from bench.settings import Settings
from bench.text.data_sets import TEXT_SETS, load_text_set

_Row = tuple[Text, int, int]
"""A text, its label and its client."""


def load_text_source(settings: Settings) -> Source:
    if settings.data not in TEXT_SETS:
        return tidy(load_user_texts(settings), settings.data)
    settings.refuse_own_data_keys()
    folder = local_folder(settings.data)
    return _built_in(settings.data, fingerprint(folder) if folder else None)


def load_user_texts(settings: Settings) -> Source:
    """A Hub data set, a table file or a folder of them, in its own order and with repeats."""
    locate(settings.data, list(TEXT_SETS))
    test_tables = open_tables(settings.test_data, settings) if settings.test_data else None
    tables = with_test_data(open_tables(settings.data, settings), test_tables)
    labels, class_names = encode_labels([label_column(table, settings) for table in tables])
    check_trainable(settings.data, labels[0], class_names)
    train = Examples.from_texts(texts_of(tables[0], settings), labels[0])
    test = Examples.from_texts(texts_of(tables[1], settings), labels[1]) if tables[1:] else None
    clients = client_column(tables[0], settings)
    return Source(train, test, class_names, "", encode_owners(clients) if clients else None)


@lru_cache(maxsize=1)
def _built_in(name: str, version: str | None) -> Source:
    return tidy(load_text_set(name), name)


def tidy(source: Source, name: str) -> Source:
    """Keeps each text once, in the test split if it is in both. A text with several labels is left out.

    Texts that differ only in letter case or spacing are one text, as they are to many tokenisers.
    """
    for examples in (source.train, source.test):
        if examples is not None:
            _check_labels(examples, len(source.class_names), name)
    held = _distinct(source.test, None) if source.test is not None else {}
    owners = None if source.owners is None else source.owners.tolist()
    train, test = _in_order(_distinct(source.train, owners), held), _in_order(held, ())
    if not train or (source.test is not None and not test):
        raise BenchError(
            f"'{name}' has no {'test' if train else 'training'} examples once repeated texts are removed. "
            "Test texts are left out of training, and texts with several labels out of both splits."
        )
    hasher = hashlib.sha256(json.dumps([source.class_names, len(train)]).encode())
    for row in (*train, *test):
        hasher.update(json.dumps(row).encode())
    dropped = len(source.train) + len(source.test or ()) - len(train) - len(test)
    note = f"{dropped} rows of the data are left out: they repeat a text, or give it several labels."
    return Source(
        _examples(train),
        _examples(test) if test else None,
        source.class_names,
        hasher.hexdigest()[:16],
        None if owners is None else np.array([owner for _, _, owner in train], np.int64),
        (*source.notes, note) if dropped else source.notes,
    )


def _check_labels(examples: Examples, classes: int, name: str) -> None:
    labels = examples.labels
    if len(wrong := labels[(labels < 0) | (labels >= classes)]):
        raise BenchError(
            f"{len(wrong)} labels of '{name}' are outside 0 to {classes - 1}, such as {int(wrong[0])}. "
            "Splits whose labels are hidden have −1: use a labelled one."
        )


def _distinct(examples: Examples, owners: list[int] | None) -> dict[bytes, _Row | None]:
    """One row for each text, whatever the order of its repeats, or None if they disagree on the label."""
    rows: dict[bytes, _Row | None] = {}
    for row in zip(
        examples.texts or (), examples.labels.tolist(), owners or [0] * len(examples), strict=True
    ):
        key = hashlib.sha256(plain(row[0]).encode()).digest()
        earlier = rows.get(key, row)
        rows[key] = min(earlier, row) if earlier and earlier[1] == row[1] else None
    return rows


def _in_order(rows: dict[bytes, _Row | None], excluded: Container[bytes]) -> list[_Row]:
    return [row for key in sorted(rows) if key not in excluded and (row := rows[key])]


def _examples(rows: list[_Row]) -> Examples:
    return Examples.from_texts([text for text, _, _ in rows], [label for _, label, _ in rows])
