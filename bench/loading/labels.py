"""From the labels and clients in a user's data to numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bench.data.sampling import Indices
from bench.errors import BenchError

_BLANKS = ("", "nan", "n/a", "#n/a", "null", "-", "?")
_BLANKS_AMONG_NUMBERS = ("na", "none")
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]0*)?")
_EXPONENT = re.compile(r"[+-]?[0-9](\.[0-9]+)?[eE][+-][0-9]{2}")
_FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]+")


@dataclass(frozen=True)
class Column:
    """The label, or the client, of each example in one split."""

    values: Sequence[Any]
    place: Callable[[int], str]
    """Where an example is, for messages."""
    names: Sequence[str] | None = None
    """The classes in order, if the data declares them. `values` are then positions in this list."""
    kind: Literal["values", "folders", "indices"] = "values"
    """What the labels are known to be: the names of folders, or the indices of a model's outputs."""


def is_numbered(class_names: Sequence[str]) -> bool:
    return all(name.isascii() and name.isdigit() for name in class_names)


def encode_labels(columns: Sequence[Column]) -> tuple[list[Indices], list[str]]:
    """Each split's labels, and the class names: in the declared order, by value or in sorted order."""
    declared = [column.names for column in columns]
    spelled = [_spell(column, "label") for column in columns]
    for column, names in zip(columns, spelled, strict=True):
        for name in dict.fromkeys(names):
            if _FRACTION.fullmatch(name) or (name.startswith("-") and _WHOLE.fullmatch(name)):
                why = "-1 marks a label that is withheld" if name == "-1" else "it is not a class"
                raise BenchError(
                    f"{column.place(names.index(name))}: the label is {name}, and {why}. "
                    "Labels are names, or whole numbers from 0."
                )
    if known := next(filter(None, declared), None):
        spelled = [
            _named(column, names, column.names or known) if is_numbered(names) else names
            for column, names in zip(columns, spelled, strict=True)
        ]
        if all(each is None or list(each) == list(known) for each in declared):
            # Declared classes may differ in letter case alone, as in sets of handwritten letters.
            index = {name: label for label, name in enumerate(known)}
            if all(name in index for names in spelled for name in names):
                return [np.array([index[name] for name in names], np.int64) for names in spelled], list(known)
    elif len({is_numbered(names) for names in spelled}) > 1:
        raise BenchError(
            f"{columns[-1].place(0)}: one split's labels are numbers, and the other's are names."
        )
    return _number(spelled, known or ())


def class_count(columns: Sequence[Column]) -> int:
    """How many outputs a model for this data is likely to have."""
    names = encode_labels(columns)[1]
    if is_numbered(names) and columns[-1].kind != "folders" and not columns[-1].names:
        return int(names[-1]) + 1
    return len(names)


def encode_owners(column: Column) -> Indices:
    return _number([[name.casefold() for name in _spell(column, "client")]], ())[0][0]


def check_trainable(data: str, labels: Indices, class_names: Sequence[str]) -> None:
    present = np.unique(labels)
    if len(present) < 2:
        raise BenchError(f"The training examples of {data} must have at least two classes.")
    if len(labels) > 20 and len(present) > len(labels) / 2:
        raise BenchError(
            f"{data} has {len(present)} classes for {len(labels)} examples, such as "
            f"{class_names[present[0]]!r:.60}. Set label_column to the column that holds the classes."
        )


def _spell(column: Column, what: str) -> list[str]:
    spellings: dict[tuple[type, Any], str] = {}
    names = []
    for row, value in enumerate(column.values):
        if isinstance(value, list | dict):
            raise BenchError(f"{column.place(row)}: each example takes one {what}, but it has {value!r:.60}.")
        if (key := (type(value), value)) not in spellings:
            spellings[key] = _spelling(value)
        names.append(spellings[key])
    distinct = set(spellings.values())
    blanks = {name for name in distinct if name.casefold() in _BLANKS}
    doubtful = {name for name in distinct if name.casefold() in _BLANKS_AMONG_NUMBERS}
    if is_numbered(list(distinct - blanks - doubtful)):
        blanks |= doubtful
    if blanks:
        rows = [row for row, name in enumerate(names) if name in blanks]
        raise BenchError(f"{column.place(rows[0])}: the {what} is missing ({len(rows)} such in all).")
    counts = Counter(names)
    if sum(count for name, count in counts.items() if is_numbered([name]) and count > 1) > len(names) / 2:
        for name, count in counts.items():
            is_number = _FRACTION.fullmatch(name) or _WHOLE.fullmatch(name)
            if not is_number and (count == 1 or name.startswith("#")):
                raise BenchError(
                    f"{column.place(names.index(name))}: the {what} is {name!r:.60}, among numbers."
                )
    return names


def _spelling(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else "" if value is None else str(value)
    text = " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").split())
    if _EXPONENT.fullmatch(text):  # As numpy.savetxt writes numbers.
        text = f"{float(text):f}"
    return str(int(whole[1])) if (whole := _WHOLE.fullmatch(text)) else text


def _named(column: Column, positions: list[str], names: Sequence[str]) -> list[str]:
    for row, position in enumerate(positions):
        if int(position) >= len(names):
            raise BenchError(
                f"{column.place(row)}: the label is {position}, but there are {len(names)} classes."
            )
    return [names[int(position)] for position in positions]


def _number(spelled: Sequence[list[str]], first: Sequence[str]) -> tuple[list[Indices], list[str]]:
    """Spellings that differ in letter case or a full stop are one class, under the most common of them."""
    usual = {_folded(name): name for name in first}
    counts = Counter(name for names in spelled for name in names)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        usual.setdefault(_folded(name), name)
    rest = sorted(set(usual.values()) - set(first))
    order = [*first, *(sorted(rest, key=int) if is_numbered(rest) else rest)]
    index = {_folded(name): label for label, name in enumerate(order)}
    return [np.array([index[_folded(name)] for name in names], np.int64) for names in spelled], order


def _folded(name: str) -> str:
    return name.casefold().removesuffix(".")
