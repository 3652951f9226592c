"""Text data, without repeats and in an order that depends only on its content."""

import hashlib
import json
from dataclasses import replace
from functools import lru_cache

from bench.core.examples import Examples, Source
from bench.errors import BenchError
from bench.loading.hub_data import local_folder
from bench.loading.image_cache import fingerprint
from bench.loading.labels import encode_owners, training_labels
from bench.loading.repeats import without_repeats
from bench.loading.splits import with_test_data
from bench.loading.tables import client_column, label_column, locate, open_tables, texts_of
from bench.settings import Settings
from bench.text.data_sets import TEXT_SETS, load_text_set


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
    labels, class_names = training_labels(settings.data, [label_column(table, settings) for table in tables])
    train = Examples.from_texts(texts_of(tables[0], settings), labels[0])
    test = Examples.from_texts(texts_of(tables[1], settings), labels[1]) if tables[1:] else None
    clients = client_column(tables[0], settings)
    notes = tuple(dict.fromkeys(tables[0].notes + tables[-1].notes))
    return Source(train, test, class_names, "", encode_owners(clients) if clients else None, notes)


@lru_cache(maxsize=1)
def _built_in(name: str, version: str | None) -> Source:
    return tidy(load_text_set(name), name)


def tidy(source: Source, name: str) -> Source:
    """The source without repeats, and with its hash."""
    for examples in filter(None, (source.train, source.test)):
        _check_labels(examples, len(source.class_names), name)
    source = without_repeats(source, name)
    hasher = hashlib.sha256(json.dumps([source.class_names, len(source.train)]).encode())
    for examples in filter(None, (source.train, source.test)):
        owners = [0] * len(examples)
        if examples is source.train and source.owners is not None:
            owners = source.owners.tolist()
        for row in zip(examples.texts or (), examples.labels.tolist(), owners, strict=True):
            hasher.update(json.dumps(row).encode())
    return replace(source, hash=hasher.hexdigest()[:16])


def _check_labels(examples: Examples, classes: int, name: str) -> None:
    labels = examples.labels
    if len(wrong := labels[(labels < 0) | (labels >= classes)]):
        raise BenchError(
            f"{len(wrong)} labels of '{name}' are outside 0 to {classes - 1}, such as {int(wrong[0])}. "
            "Splits whose labels are hidden have −1: use a labelled one."
        )
