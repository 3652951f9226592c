"""Each local loss against values worked out by hand or in plain Python."""

import math
from dataclasses import replace

import pytest
import torch
from fixed_logits import KL, LN, P_ADV, SETTINGS, FixedAttack, Logits, P, Y
from torch.nn.functional import cross_entropy

from bench import Batch, Client, Examples, Server, Threat, Update
from bench.images.networks import mlp
from bench.plugins.registry import Registry
from bench.runs.plan import plan
from bench.trainers.fedcart import supervised_contrastive
from bench.trainers.refinement import head_gradients

# The inputs are the logits, so these are the predicted probabilities.
NATURAL, ADVERSARIAL = -(LN(0.5) + LN(0.7)) / 2, -(LN(0.2) + LN(0.6)) / 2


def loss_of(method, round=9, **fields):
    client = FixedAttack(0, [], torch.tensor([8.0, 2.0, 0.0]), round, Threat("linf", 0.1), SETTINGS)
    batch = Batch(torch.tensor(P).log(), torch.tensor(Y))
    return Registry().defence(method, fields).loss(Logits(), batch, client).item(), client.examples


def adjusted(scale):
    weights = [[count * p**scale for count, p in zip([8, 2, 1], row, strict=True)] for row in P_ADV]
    return -sum(LN(row[y] / sum(row)) for row, y in zip(weights, Y, strict=True)) / 2


def taet():
    by_class = [-LN(0.2), -LN(0.6), 0]
    mean = sum(by_class) / 3
    return 0.1 * (
        mean
        + sum((each - mean) ** 2 for each in by_class) / 3
        + sum((each / (3 * mean)) ** 2 for each in by_class)
    )


def contrastive(vectors, labels, temperature):
    def similarity(a, b):
        return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b) / temperature

    total = 0
    for i, anchor in enumerate(vectors):
        others = {j: math.exp(similarity(anchor, other)) for j, other in enumerate(vectors) if j != i}
        positives = [value for j, value in others.items() if labels[j] == labels[i]]
        total -= sum(LN(value / sum(others.values())) for value in positives) / len(positives)
    return total / len(vectors)


TRADES = NATURAL + 6 * sum(KL) / 2
MART = ADVERSARIAL - (LN(1.0001 - 0.5) + LN(1.0001 - 0.2)) / 2 + 5 * (KL[0] * 0.5 + KL[1] * 0.3) / 2
ALIGN = contrastive([[LN(p) for p in row] for row in P + P_ADV], Y + Y, 0.25)
CART = {"iota": 3, "temperature": 0.25}


@pytest.mark.parametrize(
    ("method", "fields", "expected"),
    [
        ("fedavg", {}, NATURAL),
        ("fedpgd", {}, ADVERSARIAL),
        ("sfat", {}, ADVERSARIAL),
        ("fat", {}, -(LN(0.2) + LN(0.7)) / 2),
        ("fat", {"adversarial_share": 0}, NATURAL),
        ("fedtrades", {}, TRADES),
        ("trades-fedcart", {}, TRADES),
        ("fedmart", {}, MART),
        ("mart-fedcart", {}, MART),
        ("fedtaet", {"round": 3}, NATURAL),
        ("fedtaet", {"round": 4}, taet()),
        ("taet-fedcart", {}, taet()),
        ("calfat", {}, adjusted(10)),
        ("at-bsl", {"strong_augmentation": False}, adjusted(1)),
        # One of the two predictions changes under attack, so γ = ι / 2.
        ("fedcart", CART, NATURAL + ADVERSARIAL + 1.5 * ALIGN),
        ("fedcart", {"align": False}, NATURAL + ADVERSARIAL),
        ("fedcart", CART | {"natural_loss": False}, ADVERSARIAL + 1.5 * ALIGN),
        ("fedcart", CART | {"adversarial_loss": False}, NATURAL + 1.5 * ALIGN),
        ("fedcart", {"adversarial_loss": False, "align": False}, NATURAL),
    ],
)
def test_local_losses(method, fields, expected):
    assert loss_of(method, **fields)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("method", "power"), [("fedtrades", 0), ("calfat", 0.1)])
def test_the_kl_attacks_raise_the_papers_divergence(method, power):
    def shifted(row):
        weights = [p * count**power for p, count in zip(row, [8, 2, 1], strict=True)]
        return [weight / sum(weights) for weight in weights]

    (objective,) = loss_of(method)[1]
    expected = sum(p * LN(p / q) for p, q in zip(shifted(P[1]), shifted(P_ADV[1]), strict=True))
    assert objective(torch.tensor(P_ADV[1:]).log(), slice(1, 2)).item() == pytest.approx(expected, rel=1e-4)


def test_the_contrastive_loss_with_several_positives():
    torch.manual_seed(0)
    features, labels = torch.randn(8, 5), [0, 0, 0, 1, 1, 2, 2, 0]
    actual = supervised_contrastive(features, torch.tensor(labels), 0.3)
    assert actual.item() == pytest.approx(contrastive(features.tolist(), labels, 0.3), rel=1e-5)


def test_sfat_weights_the_lowest_loss_by_1_4():
    server = Server({})
    updates = [
        Update(k, 1, loss, {"w": torch.tensor(w)}, {})
        for k, (loss, w) in enumerate([(2, 0.0), (1, 17.0), (3, 0.0)])
    ]
    Registry().defence("sfat", {}).aggregate(updates, server)
    assert server.weights["w"].item() == pytest.approx(17 * 1.4 / 3.4)


def prescribed(method, profile, suite="cifar10-lt"):
    """The defence and the settings that a shipped suite gives a method."""
    (job,) = plan(suite, profile, methods=[method])
    return Registry().defence(method, job.hyperparameters), job.settings


@pytest.mark.parametrize(
    ("profile", "round", "convolution", "batch_norm"),
    [("paper", 0, 17 / 3, 17 / 3), ("paper", 1, 7, 17 / 3), ("small", 0, 7, 7)],
)
def test_sfat_at_paper_spares_the_first_round_and_batch_norm(profile, round, convolution, batch_norm):
    names = ["body.0.weight", "body.1.weight", "body.1.running_mean", "body.10.weight"]
    updates = [
        Update(k, 1, loss, dict.fromkeys(names, torch.tensor(w)), {})
        for k, (loss, w) in enumerate([(2, 0.0), (1, 17.0), (3, 0.0)])
    ]
    server = Server({}, round=round)
    prescribed("sfat", profile)[0].aggregate(updates, server)
    actual = [server.weights[name].item() for name in names]
    assert actual == pytest.approx([convolution, batch_norm, batch_norm, convolution])


def test_the_paper_profile_takes_sfats_averaging_and_taets_optimiser():
    assert prescribed("sfat", "paper")[1].averaging == "uniform"
    for method in ("fedtaet", "taet-fedcart"):
        settings = prescribed(method, "paper")[1]
        assert (settings.lr, settings.momentum, settings.weight_decay) == (0.1, 0.9, 5e-4)


def inputs_seen(defence, batch, model, eps):
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().clone()))
    torch.manual_seed(0)
    defence.loss(model, batch, Client(0, None, torch.ones(3), 9, Threat("linf", eps), SETTINGS))
    return seen


@pytest.mark.parametrize("method", ["fedmart", "mart-fedcart", "fedtaet", "taet-fedcart", "at-bsl"])
@pytest.mark.parametrize(("profile", "spread"), [("paper", 0.001), ("small", 0.1 / math.sqrt(3))])
def test_the_attack_starts_beside_the_input_at_paper_and_anywhere_in_the_ball_at_small(
    method, profile, spread
):
    defence = prescribed(method, profile)[0]
    defence.strong_augmentation = False
    batch = Batch(torch.zeros(1000, 3), torch.zeros(1000, dtype=torch.long))
    start = inputs_seen(defence, batch, Logits(), eps=0.1)[0]
    assert start.std().item() == pytest.approx(spread, rel=0.05)


@pytest.mark.parametrize(("profile", "fewest", "most"), [("paper", 12, 16), ("small", 1, 2)])
def test_at_bsl_at_paper_draws_an_augmentation_for_each_image(profile, fewest, most):
    torch.manual_seed(0)
    copies = Batch(torch.rand(1, 3, 16, 16).repeat(16, 1, 1, 1), torch.zeros(16, dtype=torch.long))
    defence = prescribed("at-bsl", profile)[0]
    augmented = inputs_seen(defence, copies, mlp((3, 16, 16), 3), eps=0)[0]
    assert fewest <= len(augmented.unique(dim=0)) <= most


@pytest.mark.parametrize("profile", ["paper", "small"])
def test_freelb_divides_each_gradient_by_its_largest_entry(profile, monkeypatch):
    monkeypatch.setattr(Threat, "random_point", lambda self, x, mask: x.clone())
    defence = prescribed("freelb", profile, "agnews")[0]
    batch = Batch(torch.tensor(P).log(), torch.tensor(Y))
    first, second, _ = inputs_seen(defence, batch, Logits(), eps=0.1)
    # The gradients are p − onehot(y): (−0.5, 0.3, 0.2) and (0.1, −0.3, 0.2). A step is ε / 2.
    torch.testing.assert_close(second - first, 0.05 * torch.tensor([[-1, 0.6, 0.4], [1 / 3, -1, 2 / 3]]))


def test_marts_loss_is_exact_for_a_confident_mistake_in_mixed_precision():
    batch = Batch(torch.tensor([[0.0, 8.0, 0.0]]), torch.tensor([0]))
    client = Client(0, None, torch.ones(3), 0, Threat("linf", 0), SETTINGS)
    with torch.autocast("cpu", torch.bfloat16):
        loss = Registry().defence("fedmart", {}).loss(Logits(), batch, client)
    total = math.exp(8) + 2
    assert loss.item() == pytest.approx(LN(total) - LN(1.0001 - math.exp(8) / total), rel=1e-4)


def refinement(labels, features, **fields):
    model, defence = Logits(), Registry().defence("fedcart", fields)
    server = Server({name: tensor.clone() for name, tensor in model.shared().items()})
    defence.setup(model, server)
    counts = labels.bincount(minlength=3).float()
    return (
        model,
        defence,
        server,
        Client(0, Examples(features, labels), counts, 0, Threat("linf", 0), SETTINGS),
    )


def test_a_prototype_is_the_gradient_of_the_auxiliary_head():
    torch.manual_seed(0)
    labels, features = torch.tensor([0, 2, 2, 0, 2]), torch.randn(5, 3)
    model, defence, server, client = refinement(labels, features)
    head = server.state["auxiliary"] = torch.randn(3, 4)
    message = defence.message(model, client, server)

    assert set(message) == {"prototype.0", "prototype.2"}
    head = head.clone().requires_grad_()
    loss = cross_entropy(features[labels == 2] @ head[:, :3].T + head[:, 3], labels[labels == 2])
    torch.testing.assert_close(message["prototype.2"], torch.autograd.grad(loss, head)[0])


def test_virtual_features_match_the_mean_prototype_of_the_clients_that_hold_the_class():
    torch.manual_seed(0)
    model, defence, server, client = refinement(torch.tensor([0, 1]), torch.randn(2, 3), matching_steps=600)
    head, unseen = server.state["auxiliary"], server.state["virtual"][2].clone()
    first = defence.message(model, client, server)
    second = defence.message(
        model, replace(client, examples=Examples(torch.randn(1, 3), torch.tensor([0]))), server
    )
    defence.aggregate(
        [Update(0, 1, 0, model.shared(), first), Update(1, 3, 0, model.shared(), second)], server
    )

    expected = torch.stack([(first["prototype.0"] + 3 * second["prototype.0"]) / 4, first["prototype.1"]])
    matched = head_gradients(head, server.state["virtual"][:2], torch.tensor([0, 1]))
    torch.testing.assert_close(matched, expected, atol=0.05, rtol=0)
    assert torch.equal(server.state["virtual"][2], unseen)


@pytest.mark.parametrize(
    ("fields", "refined", "broadcast"),
    [({}, True, False), ({"auxiliary": False}, True, True), ({"refine": False}, False, False)],
)
def test_refinement_rescues_a_class_that_the_averaged_head_never_predicts(fields, refined, broadcast):
    torch.manual_seed(0)
    labels = torch.tensor([0] * 60 + [1] * 20 + [2] * 4)
    features = 2 * torch.eye(3)[labels] + 0.2 * torch.randn(84, 3)
    model, defence, server, client = refinement(labels, features, retraining_lr=0.1, **fields)
    server.weights["head.bias"][2] = -4
    defence.setup(model, server)
    for _ in range(8):
        message = defence.message(model, client, server)
        defence.aggregate([Update(0, 1, 0, server.weights, message)], server)

    for weights, expected in ((defence.deploy(server), refined), (server.weights, broadcast)):
        model.load_shared(weights)
        assert (model(features).argmax(1) == labels).all() == expected


def test_a_head_without_a_bias_is_retrained_without_one():
    model, defence, _, client = refinement(torch.tensor([0, 0, 1]), torch.randn(3, 3), matching_steps=2)
    model.head.bias = None
    server = Server(model.shared())
    defence.setup(model, server)
    defence.aggregate([Update(0, 1, 0, model.shared(), defence.message(model, client, server))], server)
    assert set(defence.deploy(server)) == {"head.weight"} and not server.state["auxiliary"][:, -1].any()
