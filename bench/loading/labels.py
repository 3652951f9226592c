"""From the labels and clients in a user's data to numbers."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bench.data.sampling import Indices
from bench.errors import BenchError

_BLANKS = ("", "nan", "n/a", "#n/a", "null")
_BLANKS_AMONG_WORDS = ("-", "?")
_BLANKS_AMONG_NUMBERS = ("na", "none")
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]0*)?")
_EXPONENT = re.compile(r"[+-]?[0-9](\.[0-9]+)?[eE][+-][0-9]{2}")
_FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]+")
_SURROGATE = re.compile("[\ud800-\udfff]")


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


def is_numbered(class_names: Collection[str]) -> bool:
    return all(name.isascii() and name.isdigit() and len(name) < 100 for name in class_names)


def distinct_names(names: Sequence[str]) -> list[str]:
    """ImageNet has two classes called "crane". Each gets its position, so that they stay two."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({position})" for position, name in enumerate(names)]


def check_characters(text: str, place: str) -> None:
    if found := _SURROGATE.search(text):
        raise BenchError(f"{place}: {found[0]!a} is half of a character (a lone surrogate). Remove it.")


def encode_labels(columns: Sequence[Column], known: Sequence[str] = ()) -> tuple[list[Indices], list[str]]:
    """Each split's labels, and the class names: in the declared order, by value or in sorted order.

    Declared classes, folders and the `known` names of a model's outputs are taken letter for letter.
    """
    declared = distinct_names(next((column.names for column in columns if column.names), ()))
    exact = set(known)
    for column in columns:
        exact.update(column.values if column.kind == "folders" else distinct_names(column.names or ()))

    spelled = []
    for column in columns:
        names = _spell_labels(column, () if column.names else exact)
        if column.names:
            names = _named(column, names, distinct_names(column.names))
        elif declared and is_numbered(set(names)) and not is_numbered(declared):
            names = _named(column, names, declared)
        spelled.append(names)

    if not declared and len({is_numbered(set(names)) for names in spelled}) > 1:
        raise BenchError(
            f"{columns[-1].place(0)}: one split's labels are numbers, and the other's are names."
        )

    class_of = _merge_spellings(spelled, exact)
    rest = set(class_of.values()) - set(declared)
    class_names = [*declared, *_in_order(rest)]
    number = {name: label for label, name in enumerate(class_names)}
    labels = [np.array([number[class_of[name]] for name in names], np.int64) for names in spelled]
    return labels, class_names


def training_labels(data: str, columns: Sequence[Column]) -> tuple[list[Indices], list[str]]:
    """As `encode_labels`, for a training split and perhaps a test split that a model can be trained for."""
    labels, class_names = encode_labels(columns)
    trained = np.unique(labels[0])
    if len(trained) < 2:
        raise BenchError(f"The training examples of {data} must have at least two classes.")
    if len(labels[0]) > 20 and len(trained) > len(labels[0]) / 2:
        raise BenchError(
            f"{data} has {len(trained)} classes for {len(labels[0])} examples, such as "
            f"{class_names[trained[0]]!r:.60}. Set label_column to the column that holds the classes."
        )
    is_new = ~np.isin(labels[-1], trained) & (labels[-1] >= len(columns[0].names or ()))
    if is_new.any():
        row = int(is_new.argmax())
        examples = ", ".join(repr(class_names[label]) for label in trained[:10])
        raise BenchError(
            f"{columns[-1].place(row)}: the class {class_names[labels[-1][row]]!r:.60} has no training "
            f"examples. Name the classes alike in both splits. The training classes include {examples:.300}."
        )
    return labels, class_names


def class_count(columns: Sequence[Column]) -> int:
    """How many outputs a model for this data is likely to have."""
    names = encode_labels(columns)[1]
    counts_from_zero = columns[-1].kind != "folders" or not names[0].strip("0")
    if is_numbered(names) and counts_from_zero and not columns[-1].names:
        return int(names[-1]) + 1
    return len(names)


def encode_owners(column: Column) -> Indices:
    """Ids are compared letter for letter: 01 and 1 are two clients."""
    ids = []
    for row, value in enumerate(column.values):
        is_whole = isinstance(value, float) and value.is_integer()
        ids.append(_as_text(int(value) if is_whole else value, column, row).strip())
    order = _in_order(set(ids), key=str.casefold)
    _check_missing(column, ids, order, "client")
    _check_strays(column, ids, order, "client")
    number = {name: owner for owner, name in enumerate(order)}
    return np.array([number[name] for name in ids], np.int64)


def _in_order(names: set[str], key: Callable[[str], Any] = str) -> list[str]:
    return sorted(sorted(names), key=int if is_numbered(names) else key)


def _as_text(value: object, column: Column, row: int) -> str:
    if isinstance(value, list | dict):
        raise BenchError(f"{column.place(row)}: one value is needed, but there is {value!r:.60}.")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def _spell_labels(column: Column, exact: Collection[str]) -> list[str]:
    spellings: dict[str, str] = {}
    names = []
    for row, value in enumerate(column.values):
        text = _as_text(value, column, row)
        if text not in spellings:
            check_characters(
                text, ascii(column.place(row)) if column.kind == "folders" else column.place(row)
            )
            spellings[text] = text if text in exact else _spelling(text)
        names.append(spellings[text])

    doubtful = [name for name in dict.fromkeys(names) if name not in exact]
    _check_missing(column, names, doubtful, "label")
    _check_strays(column, names, doubtful, "label")
    for name in doubtful:
        if _FRACTION.fullmatch(name) or re.search("^-[0-9]+$|[\0-\x1f]", name):
            why = "-1 marks a label that is withheld" if name == "-1" else "it is not a class"
            raise BenchError(
                f"{column.place(names.index(name))}: the label is {repr(name)[1:-1]:.60}, and {why}. "
                "Labels are names, or whole numbers from 0."
            )
    return names


def _check_strays(column: Column, names: list[str], doubtful: Collection[str], what: str) -> None:
    """A lone word among numbers is a slip, or a spreadsheet's error such as #REF!."""
    counts = Counter(names)
    if sum(count for name, count in counts.items() if is_numbered([name]) and count > 1) <= len(names) / 2:
        return
    for name in doubtful:
        is_number = _FRACTION.fullmatch(name) or _WHOLE.fullmatch(name) or is_numbered([name])
        if not is_number and (counts[name] == 1 or name.startswith("#")):
            raise BenchError(f"{column.place(names.index(name))}: the {what} is {name!r:.60}, among numbers.")


def _check_missing(column: Column, names: list[str], doubtful: Collection[str], what: str) -> None:
    """A dash is a blank among words and a class among symbols. "None" is a blank among numbers only."""
    blanks: tuple[str, ...] = _BLANKS
    others = {name for name in set(names) if name.casefold() not in _BLANKS + _BLANKS_AMONG_WORDS}
    if any(char.isalnum() for name in others for char in name):
        blanks += _BLANKS_AMONG_WORDS
    if is_numbered([name for name in others if name.casefold() not in _BLANKS_AMONG_NUMBERS]):
        blanks += _BLANKS_AMONG_NUMBERS
    if missing := {name for name in doubtful if name.casefold() in blanks}:
        rows = [row for row, name in enumerate(names) if name in missing]
        raise BenchError(f"{column.place(rows[0])}: the {what} is missing ({len(rows)} such in all).")


def _spelling(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").split())
    if _EXPONENT.fullmatch(text):  # As numpy.savetxt writes numbers.
        text = f"{float(text):f}"
    whole = _WHOLE.fullmatch(text)
    return str(int(whole[1])) if whole else text


def _named(column: Column, positions: list[str], names: Sequence[str]) -> list[str]:
    for row, position in enumerate(positions):
        if not is_numbered([position]) or int(position) >= len(names):
            raise BenchError(
                f"{column.place(row)}: the label is {position}, but there are {len(names)} classes."
            )
    return [names[int(position)] for position in positions]


def _merge_spellings(spelled: Sequence[list[str]], exact: Collection[str]) -> dict[str, str]:
    """Spellings that differ in letter case or a full stop are one class, under the most common of them."""
    counts = Counter(name for names in spelled for name in names)
    exact_alike = defaultdict(list)
    for name in sorted(exact):
        exact_alike[_folded(name)].append(name)
    usual: dict[str, str] = {}
    class_of = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        alike = exact_alike[_folded(name)]
        if name in exact or len(alike) > 1:
            class_of[name] = name
        elif alike:
            class_of[name] = alike[0]
        else:
            class_of[name] = usual.setdefault(_folded(name), name)
        if len(name) == 1 and name != class_of[name] and class_of[name] in counts:
            raise BenchError(
                f"The labels '{name}' and '{class_of[name]}' may be one class, or two as in handwriting. "
                "Spell them alike, or give them names that differ in more than letter case."
            )
    return class_of


def _folded(name: str) -> str:
    return _spelling(name).casefold().removesuffix(".")
