import random

import numpy as np
import pytest
import torch
from oracles import Linear, evaluate, exactly_robust, examples_for, flags
from torch import nn

from bench import Attack, BenchError, Examples, Threat
from bench.images.networks import ImageClassifier, calfat_cnn
from bench.records.scores import score


@pytest.mark.parametrize(
    ("classes", "norm"), [(2, "linf"), (3, "linf"), (4, "l2"), (9, "linf"), (10, "linf")]
)
def test_autoattack_equals_the_oracle(classes, norm):
    model = Linear(classes)
    examples, eps = examples_for(model, 40, wrong=3), 0.02 if norm == "linf" else 0.07
    truth = exactly_robust(model, examples, eps, norm)
    states = torch.get_rng_state(), random.getstate()
    evaluation = evaluate(model, examples, ["aa"], eps, norm)

    assert 3 < truth.sum() < 35
    assert evaluation.robust("aa").tolist() == truth.tolist()
    notes = " ".join(evaluation.attacks["aa"].notes)
    assert (f"try {classes - 1} targets" in notes) == (classes < 10)
    assert ("DLR needs four" in notes) == (classes < 4)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.07)])
def test_aa_fast_equals_the_oracle_and_no_attack_beats_it(classes, norm, eps):
    model = Linear(classes)
    examples = examples_for(model, 300, wrong=10)
    truth = exactly_robust(model, examples, eps, norm)
    evaluation = evaluate(model, examples, ["fgsm", "pgd-20", "cw", "aa-fast"], eps, norm)

    assert evaluation.robust("aa-fast").tolist() == truth.tolist()
    for name in evaluation.attacks:
        assert (evaluation.robust(name) >= truth).all()
        assert classes > 2 or evaluation.robust(name).sum() <= truth.sum() + 3
    assert not evaluation.flags


class SumOfTokens(Linear):
    def features(self, x, mask=None):
        return (x * mask[..., None]).sum(1)

    def threat(self, norm, eps, unit="absolute"):
        return Threat(norm, eps, per_token=True)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.07)])
def test_aa_fast_equals_the_oracle_on_padded_embeddings(norm, eps):
    torch.manual_seed(0)
    model, x, lengths = SumOfTokens(), torch.randn(200, 6, 16) / 4, torch.randint(1, 7, (200,))
    nn.init.zeros_(model.head.bias)
    mask = (torch.arange(6) < lengths[:, None]).long()
    y = model(x, mask).argmax(1)
    # Each token adds its own ε, so the radius applies to their mean.
    truth = exactly_robust(model, Examples(model.features(x, mask) / lengths[:, None], y), eps, norm)
    evaluation = evaluate(model, Examples(x, y, mask), ["aa-fast"], eps, norm)
    assert 20 < truth.sum() < 180 and evaluation.robust("aa-fast").tolist() == truth.tolist()


def test_the_scale_of_the_logits_changes_nothing():
    examples = examples_for(Linear(), 200)
    plain, scaled = (
        evaluate(
            Linear(after=lambda z, scale=scale: z * scale), examples, ["fgsm", "pgd-20", "cw", "aa-fast"]
        )
        for scale in (1, 1000)
    )
    assert scaled.worst_case().tolist() == plain.worst_case().tolist()
    assert scaled.robust("pgd-20").sum() <= plain.robust("cw").sum() + 5
    assert "gradient-masking" not in flags(scaled)


def test_fgsm_and_pgd_agree_with_torchattacks():
    torchattacks = pytest.importorskip("torchattacks")
    torch.manual_seed(0)
    model = ImageClassifier(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten()), (3, 8, 8), 10).eval()
    x = torch.rand(300, 3, 8, 8)
    with torch.no_grad():
        model.head.bias -= model(x).mean(0)
    y, eps, kept = model(x).argmax(1), 1 / 255, {}
    evaluation = evaluate(
        model,
        Examples(x, y),
        ["fgsm", "pgd-20"],
        eps,
        keep=lambda n, r, x: kept.update({n: x}),
        shard_size=300,
    )

    theirs = torchattacks.FGSM(model, eps=eps)(x, y)
    assert ((kept["fgsm"] - theirs).abs() > 1e-6).float().mean() < 1e-3
    assert evaluation.robust("fgsm").tolist() == (model(theirs).argmax(1) == y).tolist()
    theirs = (model(torchattacks.PGD(model, eps=eps, alpha=eps / 4, steps=20)(x, y)).argmax(1) == y).sum()
    assert 30 < theirs < 270
    assert abs(evaluation.robust("pgd-20").sum() - int(theirs)) <= 3


def test_autoattack_runs_on_a_channels_last_model():
    torch.manual_seed(0)
    model, x = calfat_cnn((3, 20, 20), 10), torch.rand(3, 3, 20, 20)
    y = model(x).topk(2).indices
    with torch.no_grad():
        model.head.bias[y[0, 1]] += float(model(x)[0, y[0, 0]] - model(x)[0, y[0, 1]]) - 1e-3
    assert not evaluate(model, Examples(x, model(x).argmax(1)), ["aa"], 0.3).robust("aa").any()


class Shove(Attack):
    """Proposes what it is given for the chosen examples, in or out of the ball."""

    def __init__(self, name, chosen, value):
        self.name, self.chosen, self.value = name, chosen, value

    def propose(self, target, batch):
        for row in self.chosen:
            batch.x[row] = self.value
        return batch.x


def threshold_model():
    model = Linear(2)
    with torch.no_grad():
        model.head.weight.copy_(torch.stack([torch.ones(16), torch.zeros(16)]))
        model.head.bias.copy_(torch.tensor([0.0, 8.0]))
    return model, Examples(torch.full((10, 1, 4, 4), 0.6), torch.zeros(10, dtype=torch.long))


def test_two_attacks_that_break_different_examples():
    attacks = [Shove("first", range(3), 0.0), Shove("second", range(3, 6), 0.0)]
    scores = score(evaluate(*threshold_model(), attacks, eps=0.2))
    assert scores.attacks == {"first": 0.7, "second": 0.7}
    assert scores.worst_case == 0.4


def test_an_attack_cannot_leave_the_ball_even_by_writing_to_its_batch():
    assert evaluate(*threshold_model(), [Shove("cheat", range(10), 0.0)], eps=0.05).robust("cheat").all()


def test_proposals_that_are_not_numbers_are_refused():
    with pytest.raises(BenchError, match="'nan' returned inputs that are not finite"):
        evaluate(*threshold_model(), [Shove("nan", [0], torch.nan)])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error(value):
    with pytest.raises(BenchError, match="not finite"):
        evaluate(Linear(after=lambda z: z * value), examples_for(Linear()), ["fgsm"])


def test_no_radius_leaves_the_natural_accuracy():
    evaluation = evaluate(
        Linear(), examples_for(Linear(), 20, wrong=5), ["fgsm", "cw", "aa", "aa-fast", "square"], 0
    )
    assert evaluation.worst_case().tolist() == evaluation.clean.tolist() == [False] * 5 + [True] * 15


def test_kept_examples_are_inside_the_threat_and_give_the_same_verdicts():
    model, kept = Linear(), torch.zeros(60, 1, 4, 4)
    examples = examples_for(model)
    examples.inputs[:, 0, 0] = torch.tensor([0.0, 1.0, 0.0, 1.0])
    evaluation = evaluate(model, examples, ["cw"], keep=lambda _, rows, x: kept[rows].copy_(x), shard_size=16)
    assert (kept - examples.inputs).abs().max() <= 0.02 + 1e-7 and kept.min() >= 0 and kept.max() <= 1
    assert np.array_equal((model(kept).argmax(1) == examples.labels).numpy(), evaluation.robust("cw"))


def test_a_model_in_train_mode_is_judged_in_eval_mode_and_given_back_as_it_was():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.5), nn.Flatten())
    model, x = ImageClassifier(body, (1, 4, 4), 3), torch.rand(64, 1, 4, 4)
    y = model.eval()(x).argmax(1)
    model.train().head.eval().bias.requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for size in (1, 7, 64):
        assert evaluate(model, Examples(x, y), ["fgsm"], shard_size=size).clean.all()
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert body[2].training and not model.head.training
    assert model.head.weight.requires_grad and not model.head.bias.requires_grad
    assert all(parameter.grad is None for parameter in model.parameters())


def test_autoattack_takes_smaller_batches_when_memory_runs_out():
    def scarce(x):
        if x.requires_grad and len(x) > 4:
            raise torch.OutOfMemoryError
        return x

    model = Linear(before=scarce)
    examples = examples_for(model, 12)
    assert not evaluate(model, examples, ["aa"], eps=0.2).robust("aa").any()


def test_an_attack_on_a_16_bit_model_does_not_stop_within_its_rounding():
    # The answer moves by 1% with the size of the batch, as it may in bf16.
    model, exact = Linear(2, after=lambda z: z + 0.01 * torch.tensor([len(z) % 2 - 0.5, 0.0])), Linear(2)
    model.coarse = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    examples = examples_for(exact, 600)
    assert (
        evaluate(model, examples, ["pgd-20"], eps=0.03).robust("pgd-20")
        <= exactly_robust(exact, examples, 0.029)
    ).all()
