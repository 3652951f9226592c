"""Which output each label means. Labels that can be read in two ways are refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import BenchError
from bench.loading.labels import Column
from bench.loading.matching import Outputs, match_labels

AS_TEXT = sorted(map(str, range(12)))


def outputs_of(values, outputs, **about):
    if isinstance(outputs, list):
        outputs = Outputs(len(outputs), outputs)
    return match_labels([Column(values, str, **about)], outputs).labels.tolist()


def declared(names):
    return Outputs(len(names), names, declared=True)


@pytest.mark.parametrize(
    ("values", "names", "right"),
    [
        (["neg", "pos"], ["POSITIVE", "NEGATIVE"], [1, 0]),
        (["entailment", "not_entailment"], ["not entailment", "entailment"], [1, 0]),
        (["sci-tech", "sport", "sports"], ["Sports", "Sport", "Sci/Tech"], [2, 1, 0]),
        (["C#", "c", "c++"], ["c", "c++", "c#"], [2, 0, 1]),
        (["📷", "🔥", "❤"], ["🔥", "❤️", "📷"], [2, 0, 1]),
        (["tabby", "beagle"], ["Beagle", "tabby, tabby cat", "tiger"], [1, 0]),
        (["spam", "ham"], ["LABEL_0", "LABEL_1"], [1, 0]),
        (["LABEL_10", "LABEL_2"], [f"LABEL_{n}" for n in range(12)], [10, 2]),
        ([1, 0], ["spam", "ham"], [1, 0]),
        ([2, 3, 1], ["bad", "fair", "good"], [1, 2, 0]),
        ([1, 3], ["1", "2", "3"], [0, 2]),
    ],
)
def test_labels_that_have_one_reading(values, names, right):
    assert outputs_of(values, names) == right


@pytest.mark.parametrize(
    ("values", "names", "message"),
    [
        (["neg", "pos"], ["joy", "anger"], "Unknown class 'neg'"),
        (["car", "cat"], ["carpet", "cattle"], "Unknown class 'car'"),
        (["c++", "java"], ["c", "java"], r"Unknown class 'c\+\+'"),
        (["crane"], ["crane", "crane"], "no single output"),
        (["a", "b", "c"], ["LABEL_0", "LABEL_1"], "has 2 outputs"),
        ([0, 1], ["1", "0"], "output 1 if matched by name, and output 0 if matched by number"),
        ([0, 1, 5], ["LABEL_0", "LABEL_1", "LABEL_2"], "has 3 outputs"),
        ([1, 2], ["1", "2", "3"], "--classes"),
    ],
)
def test_labels_with_no_reading_or_two_are_refused(values, names, message):
    with pytest.raises(BenchError, match=message):
        outputs_of(values, names)


@given(st.permutations(["World", "Sports", "Sport", "c", "c#", "🔥"]), st.sets(st.integers(0, 5), min_size=1))
def test_an_absent_class_changes_nothing_about_the_others(names, tested):
    assert outputs_of([names[output] for output in tested], names) == list(tested)


def test_indices_ignore_the_names_that_a_model_was_saved_with():
    assert outputs_of([2, 11], AS_TEXT, kind="indices") == [2, 11]
    assert outputs_of([2, 11], declared(AS_TEXT)) == [4, 3]
    with pytest.raises(BenchError, match="by number"):
        outputs_of([2, 11], declared(AS_TEXT), kind="indices")


@pytest.mark.parametrize(
    ("folders", "count", "right"),
    [
        (["0", "3", "9"], 10, [0, 3, 9]),
        (["0", "1"], 12, [0, 1]),
        (["1", "2", "3"], 3, [0, 1, 2]),
        (AS_TEXT, 12, None),
        (["0", "1", "2"], 12, None),
        (["1", "2"], 3, None),
        ([str(n) for n in range(1, 13)], 12, None),
    ],
)
def test_numbered_folders_are_asked_about_only_if_the_orders_differ(folders, count, right):
    if right:
        assert outputs_of(folders, Outputs(count), kind="folders") == right
    else:
        with pytest.raises(BenchError, match="--classes"):
            outputs_of(folders, Outputs(count), kind="folders")
    assert outputs_of(folders, declared(folders[::-1]), kind="folders") == list(range(len(folders)))[::-1]


def test_a_declared_order_counts_with_its_absent_classes():
    assert outputs_of([2, 0], Outputs(3), names=["z", "y", "x"]) == [2, 0]
    assert outputs_of([2, 0], Outputs(3), names=["1", "2", "3"]) == [2, 0]
    with pytest.raises(BenchError, match="by number"):
        outputs_of([2, 0], Outputs(12), names=AS_TEXT)


def test_the_training_split_tells_of_a_class_that_the_test_split_lacks():
    match = match_labels([Column(["ant", "bee", "cow"], str), Column(["cow", "ant"], str)], Outputs(3))
    assert (match.labels.tolist(), match.class_names) == ([2, 0], ["ant", "bee", "cow"])
