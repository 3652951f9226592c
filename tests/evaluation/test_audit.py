import numpy as np
import pytest
import torch
from oracles import Linear, evaluate, exactly_robust, examples_for, flags

from bench import Examples
from bench.evaluation.flags import find_flags
from bench.records.record import Evaluation, Verdicts

STANDARD = ["fgsm", "pgd-20", "cw"]


def rounded(x):
    return (x * 255).round() / 255


def with_gradient(gradient_of):
    """The identity, whose gradient is replaced."""
    return lambda x: x.detach() + (gradient_of(x) - gradient_of(x).detach())


def test_a_sound_model_is_not_flagged():
    evaluation = evaluate(Linear(), examples_for(Linear(), 200, wrong=20), [*STANDARD, "aa-fast"])
    assert not evaluation.flags and "bpda-square" not in evaluation.attacks


@pytest.mark.parametrize("before", [rounded, torch.Tensor.detach])
@pytest.mark.parametrize("attacks", [STANDARD, ["aa-fast"]])
def test_a_weak_model_without_gradients_is_flagged_and_ranked_by_the_black_box_attack(before, attacks):
    model = Linear(before=before)
    examples = examples_for(model, 40)
    evaluation = evaluate(model, examples, attacks, eps=0.2)

    assert not exactly_robust(model, examples, 0.19).any()
    assert "the gradient is zero" in flags(evaluation)["gradient-masking"]
    assert "may change anything" in flags(evaluation)["gradient-masking"]
    assert "bpda-square" in evaluation.attacks
    assert not evaluation.robust("bpda-square").any() and not evaluation.worst_case().any()


def test_misleading_gradients_lose_to_the_black_box_attack():
    model = Linear(before=with_gradient(lambda x: -x))
    evaluation = evaluate(model, examples_for(model, 40), STANDARD, eps=0.2)
    assert "a black-box attack breaks" in flags(evaluation)["gradient-masking"]
    assert not evaluation.worst_case().any()


def test_one_step_beating_many_is_flagged():
    examples = examples_for(Linear(), 60)
    examples = Examples(rounded(examples.inputs), examples.labels)
    # The gradient is true at images as they are stored, and reversed anywhere else.
    model = Linear(before=with_gradient(lambda x: x * torch.where(x.detach() == rounded(x.detach()), 1, -1)))
    assert "one step breaks more" in flags(evaluate(model, examples, STANDARD, eps=0.2))["gradient-masking"]


def test_noise_at_inference_is_detected_and_hides_nothing():
    model = Linear(before=lambda x: x + 0.02 * torch.randn_like(x))
    examples = examples_for(model, 400)
    evaluation = evaluate(model, examples, STANDARD)

    torch.manual_seed(0)
    one_query = np.mean(
        [(model(examples.inputs).argmax(1) == examples.labels).float().mean() for _ in range(200)]
    )
    assert set(flags(evaluation)) == {"random-inference"}
    assert one_query < 0.93
    assert evaluation.clean.mean() == pytest.approx(one_query, abs=0.025)
    assert evaluation.worst_case().mean() <= evaluate(Linear(), examples, STANDARD).worst_case().mean() + 0.02


def test_a_model_that_reads_the_label_from_the_perturbation_is_flagged():
    # Wrong on every clean input. Its gradient makes FGSM write the label into the input, where it is read.
    def leak(z):
        return z.detach().flip(1) * 2 + (z - z.detach())

    model = Linear(2, after=leak)
    examples = examples_for(model, 50)
    evaluation = evaluate(model, examples, ["fgsm"], eps=0.2)
    assert evaluation.attacks["fgsm"].right.mean() > 0.9
    assert {"label-leaking", "below-chance"} <= set(flags(evaluation))
    assert not evaluation.worst_case().any()


def test_a_model_with_one_answer_has_collapsed_and_masks_nothing():
    model = Linear(after=lambda z: 0 * z + torch.arange(10.0))
    assert set(flags(evaluate(model, examples_for(model, 100), ["fgsm"]))) - {"below-chance"} == {
        "class-collapse"
    }


@pytest.mark.parametrize(("cw_survivors", "flagged"), [(57, False), (40, True)])
def test_a_large_gap_between_pgd_and_the_worst_case_is_flagged(cw_survivors, flagged):
    rows = np.arange(100)
    attacks = {"pgd-20": Verdicts(right=rows < 60), "cw": Verdicts(right=rows < cw_survivors)}
    evaluation = Evaluation(class_names=["a", "b"], labels=rows % 2, clean=rows < 90, attacks=attacks)
    assert [flag.name for flag in find_flags(evaluation, rows % 2, [], random=False)] == ["pgd-gap"] * flagged


@pytest.mark.parametrize(("right", "n", "flagged"), [(72, 200, True), (90, 200, False), (3, 6, False)])
def test_answers_that_ignore_the_input_are_at_chance(right, n, flagged):
    rows = np.arange(n)
    predictions = (rows + (rows >= right)) % 3
    evaluation = Evaluation(class_names=list("abc"), labels=rows % 3, clean=rows < right)
    found = find_flags(evaluation, predictions, [], random=False)
    assert [flag.name for flag in found] == ["at-chance"] * flagged


def test_a_sound_model_under_a_short_attack_is_not_taken_for_a_masked_one():
    evaluation = evaluate(Linear(), examples_for(Linear(), 100), ["pgd-1"])
    assert (
        evaluation.robust("pgd-1").sum()
        > exactly_robust(Linear(), examples_for(Linear(), 100), 0.02).sum() + 5
    )
    assert "gradient-masking" not in flags(evaluation) and "bpda-square" not in evaluation.attacks


@pytest.mark.parametrize(
    "before", [rounded, lambda x: torch.floor(x * 255 + 0.5) / 255, lambda x: (x * 255).round_() / 255]
)
def test_rounding_leaves_the_exact_robust_accuracy(before):
    examples = examples_for(Linear(), 30)
    examples = Examples(rounded(examples.inputs), examples.labels)
    evaluation = evaluate(Linear(before=before), examples, ["bpda"], eps=5 / 255)
    assert evaluation.robust("bpda").tolist() == exactly_robust(Linear(), examples, 5 / 255).tolist()
