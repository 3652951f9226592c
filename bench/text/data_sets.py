"""The built-in text data sets, whose copies on the Hub and in `BENCH_DATA` may be laid out differently."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bench.core.examples import Examples, Source, Text
from bench.errors import BenchError
from bench.loading.hub_data import load_splits


@dataclass(frozen=True)
class TextSet:
    hub_id: str
    hub_config: str | None = None
    fields: tuple[str, ...] = ("text",)
    label: str = "label"
    class_names: tuple[str, ...] = ()
    """For a copy whose labels are bare numbers."""
    first_label: int = 0
    """Where the Hub copy's own label column starts counting."""
    pooled: bool = True
    """Whether the splits are pooled for a new stratified split (fedEAT, A.2.3), or validation is the test."""


def _glue(task: str, *fields: str) -> TextSet:
    return TextSet("nyu-mll/glue", task, fields, pooled=False)


_CONDITIONS = (
    "neoplasms",
    "digestive system diseases",
    "nervous system diseases",
    "cardiovascular diseases",
    "general pathological conditions",
)
TEXT_SETS = {
    "ag_news": TextSet("fancyzhx/ag_news"),
    "bbc_news": TextSet("SetFit/bbc-news"),
    "echr": TextSet(
        "coastalcph/lex_glue", "ecthr_a", label="labels", class_names=("no_violation", "violation")
    ),
    "glue_mnli": _glue("mnli", "premise", "hypothesis"),
    "glue_qnli": _glue("qnli", "question", "sentence"),
    "glue_qqp": _glue("qqp", "question1", "question2"),
    "glue_sst2": _glue("sst2", "sentence"),
    "imdb": TextSet("stanfordnlp/imdb"),
    "medical_abstracts": TextSet(
        "TimSchopf/medical_abstracts", None, ("medical_abstract",), "condition_label", _CONDITIONS, 1
    ),
    "pubmed_rct": TextSet("pietrolesci/pubmed-200k-rct", label="labels"),
    "reuters_r8": TextSet("yangwang825/reuters-21578"),
    "scotus": TextSet("coastalcph/lex_glue", "scotus"),
}
_VALIDATION = ("validation", "validation_matched")


def load_text_set(name: str) -> Source:
    """The rows as they come, repeats included, and with no hash yet."""
    spec = TEXT_SETS[name]
    # GLUE's test labels are all −1.
    wanted = ("train", *_VALIDATION, *(["test"] if spec.pooled else []))
    # The other splits are small, and only a whole data set is found in the cache while offline.
    whole = load_splits(name, spec.hub_id, spec.hub_config)
    splits = {split: table for split, table in whole.items() if split in wanted}
    held = [] if spec.pooled else [splits.pop(split) for split in _VALIDATION if split in splits]
    if not splits or not (spec.pooled or held):
        needed = "'train' split" if spec.pooled else "'train' and a 'validation' split"
        raise BenchError(f"The data set '{name}' needs a {needed}.")
    parts = [_read(name, tables) for tables in (list(splits.values()), held) if tables]
    names = _class_names(name, [*splits.values(), *held], [label for _, labels in parts for label in labels])
    train, *test = (Examples.from_texts(texts, labels) for texts, labels in parts)
    return Source(train, test[0] if test else None, names, "")


def _read(name: str, tables: Sequence[Any]) -> tuple[list[Text], list[int]]:
    spec = TEXT_SETS[name]
    texts: list[Text] = []
    labels: list[int] = []
    for table in tables:
        fields = ("text",) if len(spec.fields) == 1 and "text" in table.column_names else spec.fields
        label = _label_column(name, table)
        if missing := [column for column in (*fields, label) if column not in table.column_names]:
            raise BenchError(
                f"The data set '{name}' has no column '{missing[0]}', only {', '.join(table.column_names)}."
            )
        columns = table.select_columns([*fields, label]).to_dict()
        # LexGLUE gives a case as a list of paragraphs, and its label as the list of violated articles.
        for *cells, value in zip(*(columns[column] for column in (*fields, label)), strict=True):
            text = tuple("\n".join(cell) if isinstance(cell, list) else cell for cell in cells)
            number = bool(value) if isinstance(value, list) else value
            if not isinstance(number, int) or not all(isinstance(field, str) for field in text):
                raise BenchError(
                    f"Row {len(texts) + 1} of '{name}' needs a text and a whole number as its label."
                )
            texts.append(text)
            labels.append(number - (spec.first_label if label == spec.label else 0))
    return texts, labels


def _label_column(name: str, table: Any) -> str:
    return "label" if "label" in table.column_names else TEXT_SETS[name].label


def _class_names(name: str, tables: Sequence[Any], labels: Sequence[int]) -> list[str]:
    declared = getattr(tables[0].features[_label_column(name, tables[0])], "names", None)
    if names := declared or TEXT_SETS[name].class_names:
        return list(names)
    spelled = {
        label: text
        for table in tables
        if {"label", "label_text"} <= set(table.column_names)
        for label, text in zip(table["label"], table["label_text"], strict=True)
    }
    return [spelled.get(label, str(label)) for label in range(max(labels, default=0) + 1)]
