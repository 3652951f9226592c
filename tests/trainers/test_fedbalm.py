"""The plug-in defence in examples/, against values worked out by hand."""

import math
from pathlib import Path

import pytest
import torch
from fixed_logits import KL, P_ADV, SETTINGS, FixedAttack, Logits, P, Y

from bench import Batch, Server, Threat, Update
from bench.plugins.registry import Registry


def fedbalm(**fields):
    return Registry([Path(__file__).parents[2] / "examples/fedbalm.py"]).defence("fedbalm", fields)


def test_the_loss():
    counts, shifts = [90.0, 15.0, 0.0], [math.sqrt(90), math.sqrt(15), math.exp(-4)]
    weights = [each * 105 / (90 / 10 + 15 / 5) for each in (1 / 10, 1 / 5)]

    def adjusted(row, y):
        return row[y] * shifts[y] / sum(p * shift for p, shift in zip(row, shifts, strict=True))

    expected = sum(
        weights[y]
        * (-math.log(adjusted(P[y], y)) + 2 * (1 - math.sqrt(adjusted(P_ADV[y], y))) / 0.5 + 3 * KL[y])
        for y in Y
    )
    client = FixedAttack(0, [], torch.tensor(counts), 0, Threat("linf", 0.1), SETTINGS)
    defence = fedbalm(natural_weight=1, adversarial_weight=2, kl_weight=3, bound=0.5, reweighting=0.5)
    loss = defence.loss(Logits(), Batch(torch.tensor(P).log(), torch.tensor(Y)), client)
    assert loss.item() == pytest.approx(expected / 2, rel=1e-5)


def test_clients_count_by_their_classes_and_only_parameters_get_momentum():
    defence, model = fedbalm(server_momentum=0.5, refine=False), Logits()
    model.register_buffer("mean", torch.zeros(3))
    server = Server({name: torch.zeros_like(tensor) for name, tensor in model.shared().items()})
    defence.setup(model, server)

    def update(step, classes):
        weights = {name: tensor + step for name, tensor in server.weights.items()}
        return Update(0, 10, 0.0, weights, {f"prototype.{c}": torch.zeros(1) for c in range(classes)})

    # Each round's mean step is (1 · 4 + 2 · 1) / 3 = 2, and the second adds half of the first.
    for _ in range(2):
        defence.aggregate([update(4, classes=2), update(1, classes=3)], server)
    assert server.weights["head.bias"].tolist() == pytest.approx([5] * 3)
    assert server.weights["mean"].tolist() == pytest.approx([4] * 3)
