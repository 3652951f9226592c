import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from bench.data.sampling import long_tail_counts
from bench.records.record import Evaluation, Paired, Verdicts
from bench.records.scores import class_groups, clustered_wilson, score, wilson


def bits(text):
    return np.array([char == "1" for char in text])


@given(st.integers(1, 5000), st.floats(0, 1))
def test_intervals_are_scipys(n, share):
    right = round(n * share)
    assert wilson(right, n) == pytest.approx(
        tuple(binomtest(right, n).proportion_ci(method="wilson")), abs=1e-12
    )


def test_groups_follow_the_papers_thresholds_on_cifar100():
    counts = np.array(long_tail_counts(500, 50, range(100)))
    groups = class_groups(counts.tolist())
    assert groups["majority"] == np.flatnonzero(counts > 150).tolist()
    assert groups["minority"] == np.flatnonzero(counts < 45).tolist()
    assert class_groups([1, 9, 8, 7, 6, 5, 4, 3, 2, 2]) == {
        "majority": [1, 2, 3],
        "medium": [4, 5, 6],
        "minority": [7, 8, 9, 0],
    }
    assert class_groups([50, 50, 49]) == class_groups([545, 529, 526]) == {}
    assert class_groups([404, 236])["minority"] == [1]


def test_scores_by_hand():
    attacks = {"fgsm": "1110111010", "cw": "1100111000", "pgd-20": "1010111000", "aa": "1000101000"}
    evaluation = Evaluation(
        class_names=["cat", "dog", "eel", "absent"],
        train_counts=[100, 10, 1, 0],
        labels=[0, 0, 0, 0, 1, 1, 2, 2, 2, 2],
        clean=bits("1111111100"),
        attacks={
            name: Verdicts(right=bits(text), misclassified_attacked=name == "fgsm")
            for name, text in attacks.items()
        }
        | {"typos": Verdicts(threat="text", right=bits("0000000100"))},
    )
    scores = score(evaluation)
    assert scores.natural == 0.8
    assert scores.attacks == {"fgsm": 0.6, "cw": 0.5, "pgd-20": 0.5, "aa": 0.3, "typos": 0.1}
    assert scores.attacked == {"fgsm": 0.7}
    assert scores.asr["cw"] == 0.375
    assert scores.robust_avg == pytest.approx(0.475) and scores.worst_case == 0.3
    assert scores.per_class["cw"] == [0.5, 1.0, 0.25, None]
    assert scores.worst_class["natural"] == ("eel", 0.5)
    assert {group: each["cw"] for group, each in scores.groups.items()} == {
        "majority": 0.5,
        "medium": 1.0,
        "minority": 0.25,
    }

    del evaluation.attacks["aa"]
    assert score(evaluation).robust_avg is None


def test_attack_success_counts_only_rows_whose_original_is_right():
    paired = Paired(
        data_hash="",
        right=bits("10010"),
        has_original=bits("11110"),
        original_right=bits("11100"),
        kinds=list("aabbb"),
        sources=[0, 0, 2, 2, 4],
    )
    scores = score(
        Evaluation(class_names=["a"], labels=[0], clean=[True], paired={"advglue": paired})
    ).paired["advglue"]
    assert (scores.accuracy, scores.clean_right, scores.asr) == (0.4, 3, pytest.approx(2 / 3))
    assert {kind: each.asr for kind, each in scores.by_kind.items()} == {"a": 0.5, "b": 1.0}
    # Clusters of 2, 2 and 1 are worth 25/9 rows; the two rows of kind "a" are worth one.
    assert scores.accuracy_interval == pytest.approx(wilson(0.4 * 25 / 9, 25 / 9))
    assert scores.by_kind["a"].asr_interval == pytest.approx(wilson(0.5, 1))


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.integers(1, 5))
def test_copies_of_a_row_do_not_narrow_an_interval(hits, copies):
    clusters = np.arange(len(hits)).repeat(copies)
    assert clustered_wilson(np.repeat(hits, copies), clusters) == pytest.approx(wilson(sum(hits), len(hits)))


@pytest.mark.parametrize("concentration", [0.3, 2, 1000])
def test_clustered_intervals_cover_the_truth_95_times_in_100(concentration):
    rng = np.random.default_rng(0)
    clusters = np.arange(60).repeat(rng.geometric(0.4, 60))
    draws = (
        rng.random((1000, len(clusters))) < rng.beta(concentration, concentration, (1000, 60))[:, clusters]
    )
    intervals = np.array([clustered_wilson(hits, clusters) for hits in draws])
    assert 0.93 <= ((intervals[:, 0] < 0.5) & (intervals[:, 1] > 0.5)).mean() <= 0.975


@given(st.lists(st.tuples(st.integers(0, 299), st.booleans()), min_size=1, max_size=100))
def test_verdicts_survive_being_packed(rows):
    labels, clean = map(list, zip(*rows, strict=True))
    text = Evaluation(class_names=[""] * 300, labels=labels, clean=clean).model_dump_json()
    read = Evaluation.model_validate_json(text)
    assert (read.labels.tolist(), read.clean.tolist()) == (labels, clean)
    with pytest.raises(ValueError, match="packed bits"):
        Evaluation.model_validate(
            json.loads(text) | {"clean": f"{len(rows) + 8}:{json.loads(text)['clean'].split(':')[1]}"}
        )
