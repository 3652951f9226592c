"""What decides a rank, and what must not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_records import first, make_record, save
from sklearn.metrics import balanced_accuracy_score

from bench.records.record import Flag, Verdicts
from bench.report.rendering import render, rows

GRADIENT_ONLY = ("fgsm", "pgd-20", "cw")
WITH_AA = (*GRADIENT_ONLY, "aa")
MASKED = [Flag(name="gradient-masking", detail="Flat.")]
RARE = (np.arange(1000) < 47).astype(int)


def ranks(records):
    return {row["method"]: row["rank"] for row in rows(records)}


def ranking(records, method):
    return next(row for row in rows(records) if row["method"] == method)["rankings"]["worst_case"]


def answering(method, predictions, labels=RARE, **fields):
    """A model whose answers no attack changes."""
    right = predictions == labels
    return make_record(method, labels=labels, clean=right, attacks=dict.fromkeys(WITH_AA, right), **fields)


def test_a_model_no_better_than_a_constant_is_not_ranked(tmp_path):
    index = np.arange(1000)
    records = [
        answering("never", 0),
        answering("always", 1),
        answering("once", index == 0),
        answering("coin", index % 2),
        answering("learned", index < 200),
    ]
    assert ranks(records) == {"learned": 1, "never": None, "always": None, "once": None, "coin": None}
    text = render(save(tmp_path, *records))
    assert "never is not ranked: it is no better than a model with one answer." in text


def test_a_seed_that_is_constant_cannot_lift_its_row():
    records = [answering("unstable", RARE), answering("unstable", 0, seed=1)]
    assert ranks(records) == {"unstable": None}


def test_an_imbalanced_test_set_ranks_by_the_mean_over_classes(tmp_path):
    index = np.arange(1000)
    timid, bold = index < 15, index < 200
    records = [answering("timid", timid), answering("bold", bold)]
    assert [(row["method"], row["worst_case"]) for row in rows(records)] == [
        ("bold", 0.847),
        ("timid", 0.968),
    ]
    assert ranking(records, "timid")["score"] == pytest.approx(balanced_accuracy_score(RARE, timid))
    assert "mean over classes, which have 47 to 953 examples" in " ".join(
        render(save(tmp_path, *records)).split()
    )


def test_a_class_that_is_not_tested_makes_no_imbalance(tmp_path):
    labels = 2 * (np.arange(101) % 2)
    record = answering("fat", np.where(np.arange(101) < 90, labels, 1), labels)
    assert ranking([record], "fat")["score"] == pytest.approx(90 / 101)
    assert "Score" not in render(save(tmp_path, record))


@given(st.sampled_from(["aa-fast", "square", "pgd-100", "bpda-square", "mine"]), st.integers(0, 39))
def test_an_extra_attack_lowers_the_worst_case_and_not_the_rank(extra, left):
    attacks = dict.fromkeys(WITH_AA, first(50)) | {extra: first(left)}
    tried, other = rows([make_record("tried", attacks=attacks), make_record("other", robust=40)])
    assert (tried["method"], tried["rank"], other["rank"]) == ("tried", 1, 2)
    assert (tried["worst_case"], tried["rankings"]["worst_case"]["score"]) == (left / 100, 0.5)


@pytest.mark.parametrize(
    ("protocol", "others", "flags", "score"),
    [
        (WITH_AA, {"bpda": 10}, MASKED, 0.1),
        (WITH_AA, {"bpda": 10}, [], 0.1),
        (WITH_AA, {"bpda": 10, "square": 5}, MASKED, 0.1),
        (WITH_AA, {"bpda-square": 10}, MASKED, 0.1),
        (GRADIENT_ONLY, {"bpda-square": 10}, [], 0.1),
        (GRADIENT_ONLY, {"bpda": 10}, [], 0.5),
        (GRADIENT_ONLY, {"square": 10}, [], 0.5),
        # Asking for Square makes the audit leave it out, and must not hide what it finds.
        (GRADIENT_ONLY, {"square": 10, "bpda": 50}, MASKED, 0.1),
    ],
)
def test_the_audit_s_attacks_count(protocol, others, flags, score):
    attacks = dict.fromkeys(protocol, first(50)) | {name: first(left) for name, left in others.items()}
    record = make_record(attacks=attacks, flags=flags, overrides={"attacks": protocol})
    assert ranking([record], "fat")["score"] == score


@pytest.mark.parametrize(("called_for", "score"), [([], 0.5), (["bpda"], 0.1)])
def test_a_record_that_names_the_audit_s_attacks_is_ranked_by_just_those(called_for, score):
    record = make_record(attacks=dict.fromkeys(WITH_AA, first(50)) | {"bpda": first(10)})
    record.evaluation.called_for = called_for
    assert ranking([record], "fat")["score"] == score


def test_an_extra_threat_does_not_become_the_main_ranking():
    def record(method, edited, **extra):
        attacks = {"textattack:pruthi": Verdicts(threat="text", right=first(edited)), **extra}
        return make_record(
            method, suite="agnews", attacks=attacks, overrides={"attacks": ["textattack:pruthi"]}
        )

    assert ranks([record("a", 50), record("b", 40, fgsm=first(70))]) == {"a": 1, "b": 2}


def over_seeds(method, by_seed):
    return [make_record(method, seed=seed, robust=robust) for seed, robust in by_seed.items()]


def test_a_lucky_seed_does_not_outrank_a_mean(tmp_path):
    records = over_seeds("three", {0: 50, 1: 20, 2: 20}) + over_seeds("lucky", {0: 49})
    assert ranks(records) == {"three": 1, "lucky": 2}
    assert ranking(records, "three")["seeds"] == [0]
    assert "on seed 0, which all ranked rows have" in " ".join(render(save(tmp_path, *records)).split())


def test_a_row_without_the_others_seed_is_not_ranked_and_changes_nothing():
    records = over_seeds("a", {0: 30, 1: 50}) + over_seeds("b", {0: 35, 1: 35})
    records += over_seeds("elsewhere", {7: 70})
    records.append(make_record("incomplete", attacks={"fgsm": first(70)}))
    assert ranks(records) == {"a": 1, "b": 2, "elsewhere": None, "incomplete": None}
    assert ranking(records, "elsewhere")["obstacle"] == "it lacks seed 0, which the ranked rows share"


def test_a_note_says_where_more_seeds_reverse_two_rows(tmp_path):
    records = over_seeds("a", {0: 30, 1: 50}) + over_seeds("b", {0: 35, 1: 35}) + over_seeds("c", {0: 5})
    assert ranks(records) == {"b": 1, "a": 2, "c": 3}
    assert "a is above b in the mean over their shared seeds." in render(save(tmp_path, *records))


def test_one_training_under_several_seeds_counts_once():
    [row] = rows([make_record(seed=seed, weights_hash="same") for seed in range(3)])
    assert row["seeds"] == [0]
