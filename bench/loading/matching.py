"""Which of a model's outputs each label of the data means, for images and texts alike."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.data.sampling import Indices
from bench.errors import BenchError, unknown
from bench.loading.labels import Column, distinct_names, encode_labels, is_numbered

Reading = dict[str, int]
"""An output for each class."""

_SHORT_FORMS = {"neg": "negative", "neu": "neutral", "pos": "positive"}
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[\s_/-]+(?=[^\W_])")
# As in ImageNet's "tabby, tabby cat", and in "n02123045 tabby, tabby cat" with its WordNet id.
_BETWEEN_SYNONYMS = re.compile(r"[,\t]|(?<=^n[0-9]{8}) ")
_ADVICE = "Name the model's outputs in order, as the data spells them, with --classes or class_names."


@dataclass(frozen=True)
class Outputs:
    count: int
    names: Sequence[str] | None = None
    declared: bool = False
    """Whether the user or a run gave the names. Otherwise they were found in the model's id2label."""


@dataclass(frozen=True)
class Match:
    labels: Indices
    """The output that is right for each test example."""
    data_labels: Indices
    """Each test example's class in the data's own order, whatever the model."""
    class_names: list[str]
    """A name for each output, which is the data's if it has one."""
    how: str


def match_labels(columns: Sequence[Column], outputs: Outputs) -> Match:
    """`columns` has each split's labels, the test split's last. Refuses labels that can be read in two ways."""
    if outputs.names and len(outputs.names) != outputs.count:
        raise BenchError(
            f"{len(outputs.names)} class names were given, but the model has {outputs.count} outputs."
        )
    known = outputs.names if outputs.declared or columns[-1].kind != "indices" else None
    encoded, classes = encode_labels(columns, known or ())
    tested = [classes[label] for label in np.unique(encoded[-1])]
    readings = _readings(columns[-1], classes, tested, outputs)
    if not readings:
        raise _mismatch(classes, tested, outputs)

    how, reading = readings[0]
    for other_how, other in readings[1:]:
        for name in tested:
            if other[name] != reading[name]:
                raise BenchError(
                    f"The class '{name}' is output {reading[name]} if matched {how}, and output "
                    f"{other[name]} if matched {other_how}. {_ADVICE}"
                )

    class_names = list(outputs.names or map(str, range(outputs.count)))
    if not (is_numbered(classes) and _has_names(outputs)):
        for name, output in reading.items():
            class_names[output] = name
    places = np.array([reading.get(name, -1) for name in classes])
    return Match(places[encoded[-1]], encoded[-1], class_names, how)


def read_class_names(path: Path) -> list[str]:
    """A file with a line for each of a model's outputs."""
    try:
        lines = path.read_text(encoding="utf-8-sig").strip().split("\n")
    except (OSError, ValueError) as error:
        raise BenchError(
            f"Cannot read the class names in {path}: {error}. "
            "List the names, or give a UTF-8 file with one on each line."
        ) from None
    names = [line.strip() for line in lines]
    if "" in names:
        raise BenchError(
            f"{path}, line {names.index('') + 1} is empty. Each line must name one of the outputs."
        )
    return names


def _readings(
    column: Column, classes: list[str], tested: list[str], outputs: Outputs
) -> list[tuple[str, Reading]]:
    """Every way in which the labels may be meant, with words for it."""
    numbered = is_numbered(classes)
    # Unlike the name of a folder or of a declared class, a bare number may be the index of an output.
    bare_numbers = numbered and column.kind != "folders" and not column.names
    indices = bare_numbers and column.kind == "indices"
    names_decide = not bare_numbers or (outputs.declared and not indices)

    by_name = _by_name(classes, outputs.names or ())
    all_named = len({by_name[name] for name in tested if name in by_name}) == len(tested)
    named = [("by name", by_name)] if all_named else []
    if indices and not outputs.declared:
        named = []
    if named and names_decide:
        return named
    if not numbered and _has_names(outputs):
        return []
    if outputs.declared and is_numbered(outputs.names or ()) and not indices:
        return []
    return named + _by_position(column, classes, outputs)


def _by_position(column: Column, classes: list[str], outputs: Outputs) -> list[tuple[str, Reading]]:
    numbered = is_numbered(classes)
    readings = []
    if numbered and not (column.kind == "indices" and column.names):
        numbers = {name: int(name) for name in classes}
        if max(numbers.values()) < outputs.count and len(set(numbers.values())) == len(classes):
            readings.append(("by number", numbers))

    orders = []
    if column.names:
        orders = [("in the order that the data declares", classes)]
    elif not numbered:
        orders = [("in sorted order", classes)]
    elif column.kind == "folders" and not _has_names(outputs):
        orders = _folder_orders(classes, outputs.count)
    elif column.kind != "indices" and list(map(int, classes)) == list(range(1, outputs.count + 1)):
        orders = [("by number, counting from 1", classes)]
    for how, order in orders:
        if len(order) == outputs.count and set(classes) <= set(order):
            readings.append((how, {name: output for output, name in enumerate(order)}))
    return readings


def _folder_orders(classes: list[str], count: int) -> list[tuple[str, list[str]]]:
    """A test set may lack some of the folders that the model was trained on, which count from 0 or 1."""
    width = max((len(name) for name in classes if name.startswith("0")), default=1)
    numbers = [str(number).zfill(width) for number in range(count + 1)]
    orders = []
    for folders in (classes, numbers[:-1], numbers[1:]):
        span = f"among the folders {folders[0]} to {folders[-1]}"
        orders.append((f"by its place {span}", folders))
        orders.append((f"as torchvision's ImageFolder sorts it {span}", sorted(folders)))
    return orders


def _has_names(outputs: Outputs) -> bool:
    """A model that was saved without names has stand-ins, such as LABEL_0 and LABEL_1."""
    for output, name in enumerate(outputs.names or ()):
        if outputs.declared or not re.fullmatch(rf"(label|class)?[ _]?{output}", name, re.IGNORECASE):
            return True
    return False


def _by_name(classes: Sequence[str], names: Sequence[str]) -> Reading:
    """The closest spelling wins. A class that names no output, or several, is left out."""
    exact = defaultdict(set)
    alike = defaultdict(set)
    synonyms = defaultdict(set)
    for output, name in enumerate(distinct_names(names)):
        exact[name].add(output)
    for output, name in enumerate(names):
        alike[_key(name)].add(output)
        for synonym in _BETWEEN_SYNONYMS.split(name):
            synonyms[_key(synonym)].add(output)
    reading = {}
    for name in classes:
        found = exact[name] or alike[_key(name)] or synonyms[_key(name)]
        if len(found) == 1:
            reading[name] = min(found)
    return reading


def _key(name: str) -> str:
    """Letter case and what stands between words do not count. Symbols do: C is not C++."""
    plain = unicodedata.normalize("NFKC", name).replace("\N{VARIATION SELECTOR-16}", "").casefold().strip()
    if is_numbered([plain]):
        return plain.lstrip("0") or "0"
    return _SHORT_FORMS.get(plain, _BETWEEN_WORDS.sub("", plain))


def _mismatch(classes: list[str], tested: list[str], outputs: Outputs) -> BenchError:
    if not outputs.names or not _has_names(outputs):
        return BenchError(
            f"The model has {outputs.count} outputs, and the data has {len(classes)} classes, from "
            f"'{classes[0]}' to '{classes[-1]}'. {_ADVICE}"
        )
    by_name = _by_name(tested, outputs.names)
    for name in tested:
        if name not in by_name:
            hint = unknown("class", name, outputs.names)
            return BenchError(f"A class of the data names no single output. {hint!s:.400} {_ADVICE}")
    return BenchError(f"Two classes of the data are spelled so alike that they name one output. {_ADVICE}")
