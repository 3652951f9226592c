"""Data without repeated examples, in an order that depends only on its content."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bench.core.examples import Examples, Source, plain
from bench.data.sampling import Indices
from bench.errors import BenchError


def without_repeats(source: Source, name: str) -> Source:
    """Keeps each example once, in the test split if it is in both. One with several labels is left out.

    Texts that differ only in letter case or spacing are one text, as they are to many tokenisers.
    """
    what = "image" if source.train.texts is None else "text"
    held = {} if source.test is None else _one_row_each(source.test, None)
    kept = _one_row_each(source.train, source.owners)
    train_rows = _in_order({key: row for key, row in kept.items() if key not in held})
    test_rows = _in_order(held)
    if not len(train_rows) or (source.test is not None and not len(test_rows)):
        raise BenchError(
            f"'{name}' has no {'test' if len(train_rows) else 'training'} examples once repeated {what}s are "
            f"removed. Test {what}s are left out of training, and {what}s with several labels out of both splits."
        )
    dropped = len(source.train) + len(source.test or ()) - len(train_rows) - len(test_rows)
    one = "an image" if what == "image" else "a text"
    note = f"{dropped} rows of the data are left out: they repeat {one}, or give it several labels."
    return replace(
        source,
        train=source.train[train_rows],
        test=None if source.test is None else source.test[test_rows],
        owners=None if source.owners is None else source.owners[train_rows],
        notes=(*source.notes, note) if dropped else source.notes,
        train_rows=train_rows,
        test_rows=test_rows,
    )


def _one_row_each(examples: Examples, owners: Indices | None) -> dict[bytes, int | None]:
    """For each content, the same row whatever the order of its repeats, or None if their labels differ."""
    labels = examples.labels.tolist()

    def preference(row: int) -> tuple[object, ...]:
        return examples.texts[row] if examples.texts else (), 0 if owners is None else owners[row]

    rows: dict[bytes, int | None] = {}
    for row, content in enumerate(_contents(examples)):
        key = hashlib.sha256(content).digest()
        earlier = rows.get(key, row)
        if earlier is None or labels[earlier] != labels[row]:
            rows[key] = None
        else:
            rows[key] = min(earlier, row, key=preference)
    return rows


def _contents(examples: Examples) -> Iterator[bytes]:
    if examples.texts is None:
        return (image.tobytes() for image in examples.inputs.numpy())
    return (plain(text).encode() for text in examples.texts)


def _in_order(rows: dict[bytes, int | None]) -> Indices:
    return np.array([rows[key] for key in sorted(rows) if rows[key] is not None], np.int64)
