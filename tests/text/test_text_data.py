from dataclasses import replace

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import BenchError, Examples, Settings
from bench.core.examples import Source
from bench.data.split import make_split
from bench.suites.suite import load_suite, suite_names
from bench.text.source import load_text_source, tidy

SUITES = [name for name in suite_names() if load_suite(name, "paper").settings().modality == "text"]


def source_of(train, test=None):
    def examples(rows):
        return Examples.from_texts([(text,) for text, _ in rows], [label for _, label in rows])

    return Source(examples(train), test and examples(test), ["a", "b"], "")


def rows_of(examples):
    return sorted(
        (text, label) for (text,), label in zip(examples.texts, examples.labels.tolist(), strict=True)
    )


def test_repeats_conflicts_and_test_texts_leave_the_training_split():
    train = [
        ("one", 0),
        ("One ", 0),
        ("two", 0),
        ("two", 1),
        ("two", 0),
        ("three", 1),
        ("FOUR", 1),
        ("five", 0),
    ]
    source = tidy(source_of(train, [("four", 1), ("four", 1), ("five", 0), ("five", 1)]), "toy")
    assert rows_of(source.train) == [("One ", 0), ("three", 1)]
    assert rows_of(source.test) == [("four", 1)]
    assert source.notes[0].startswith("9 rows")


ROWS = [("x", 0), ("X", 0), ("y", 1), ("y", 0), ("z", 1), ("w", 0), ("w", 0), ("v", 1)]


@given(st.permutations(ROWS))
def test_the_order_of_rows_changes_nothing(rows):
    shuffled, original = tidy(source_of(rows), "toy"), tidy(source_of(ROWS), "toy")
    assert (shuffled.hash, shuffled.train.texts) == (original.hash, original.train.texts)


def test_the_hash_sees_texts_labels_splits_and_clients():
    sources = [
        source_of([("x", 0), ("y", 1)]),
        source_of([("x", 1), ("y", 1)]),
        source_of([("x", 0), ("z", 1)]),
        source_of([("x", 0)], [("y", 1)]),
        replace(source_of([("x", 0), ("y", 1)]), owners=np.array([0, 1])),
    ]
    assert len({tidy(source, "toy").hash for source in sources}) == len(sources)


def test_texts_keep_their_clients():
    source = tidy(replace(source_of([(str(n), n % 2) for n in range(9)]), owners=np.arange(9) // 3), "toy")
    assert [int(text) // 3 for (text,) in source.train.texts] == source.owners.tolist()


def test_hidden_labels_and_empty_splits_are_refused():
    with pytest.raises(BenchError, match="such as -1"):
        tidy(source_of([("x", 0)], [("y", -1)]), "toy")
    with pytest.raises(BenchError, match="no training examples"):
        tidy(source_of([("x", 0)], [("x", 0)]), "toy")


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Loads a suite's data from a BENCH_DATA folder that holds these splits."""
    monkeypatch.setenv("BENCH_DATA", str(tmp_path))

    def load(suite, names=None, **splits):
        settings = load_suite(suite, "smoke").settings()
        (tmp_path / settings.data).mkdir(exist_ok=True)
        for split, columns in splits.items():
            table = datasets.Dataset.from_dict(columns)
            if names:
                table = table.cast_column("label", datasets.ClassLabel(names=names))
            table.to_parquet(tmp_path / settings.data / f"{split}.parquet")
        return load_text_source(settings)

    return load


def test_the_hubs_layout_and_the_plain_one_are_the_same_data(copy_of):
    hub = copy_of("medical-abstracts", train={"condition_label": [1, 5], "medical_abstract": ["p", "q"]})
    assert rows_of(hub.train) == [("p", 0), ("q", 4)] and hub.class_names[0] == "neoplasms"
    plain = copy_of("medical-abstracts", hub.class_names, train={"text": ["q", "p"], "label": [4, 0]})
    assert plain.hash == hub.hash


def test_lexglues_cases_become_one_text_and_one_verdict(copy_of):
    source = copy_of("echr", train={"text": [["p", "q"], ["r"]], "labels": [[0, 3], []]})
    assert rows_of(source.train) == [("p\nq", 1), ("r", 0)]


def test_splits_are_pooled_and_spelled_labels_name_the_classes(copy_of):
    source = copy_of(
        "bbc-news",
        train={"text": ["p"], "label": [1], "label_text": ["business"]},
        test={"text": ["q"], "label": [0], "label_text": ["tech"]},
    )
    assert (len(source.train), source.test, source.class_names) == (2, None, ["tech", "business"])


def test_glue_is_tested_on_validation_and_not_on_its_hidden_labels(copy_of):
    splits = {"train": (["p", "q"], [0, 1]), "validation": (["r"], [1]), "test": (["s"], [-1])}
    tables = {name: {"sentence": texts, "label": labels} for name, (texts, labels) in splits.items()}
    assert rows_of(copy_of("advglue-sst2", **tables).test) == [("r", 1)]


@pytest.mark.parametrize(
    ("suite", "columns", "message"),
    [
        ("agnews", {"body": ["p"], "label": [0]}, "no column 'text', only body, label"),
        ("agnews", {"text": ["p", None], "label": [0, 1]}, "Row 2"),
        ("agnews", {"text": ["p", "q"], "label": [-1, 1]}, "such as -1"),
        ("advglue-sst2", {"sentence": ["p"], "label": [0]}, "'validation' split"),
    ],
)
def test_a_faulty_copy_is_refused(suite, columns, message, copy_of):
    with pytest.raises(BenchError, match=message):
        copy_of(suite, train=columns)


def test_a_text_suite_that_says_little_gets_a_multi_step_attack_and_no_image_one():
    settings = Settings(data="mine.csv", modality="text", model="any", eps=0.1, optimizer="sgd")
    assert (settings.attacks, settings.lr, settings.optimizer) == (("fgsm", "pgd-20", "cw"), 2e-4, "sgd")
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


def test_the_paper_profile_is_appendix_a2():
    assert len(SUITES) == 12
    expected = {"clients": 5, "beta": 0.5, "rounds": 40, "local_epochs": 1, "batch_size": 8, "lr": 2e-4}
    expected |= {"optimizer": "adamw", "averaging": "uniform", "lora_rank": 8, "lora_alpha": 32}
    expected |= {"max_examples": 2000, "test_share": 0.4, "max_length": 256, "eps_unit": "absolute"}
    for name in SUITES:
        suite = load_suite(name, "paper")
        assert suite.header.seeds == (42,)
        assert suite.settings().model_dump().items() >= expected.items()
        assert suite.settings().eps == (0.01 if name.startswith("advglue") else 0.1)
        assert all(
            "pgd-20" in load_suite(name, each).settings().attacks for each in ("smoke", "small", "paper")
        )


@pytest.mark.parametrize("name", SUITES)
def test_no_real_text_is_in_both_splits(name, real_data):
    settings = load_suite(name, "paper").settings()
    real_data(settings.data)
    source = load_text_source(settings)
    split = make_split(source, settings, 42)
    assert not set(split.train.texts) & set(split.test.texts)
    if source.test is None:
        total = min(2000, len(source.train))
        assert len(split.train) + len(split.test) == total
        assert len(split.test) == pytest.approx(0.4 * total, abs=len(source.class_names) / 2)
