from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_federations import federation
from torch import nn
from torch.nn.functional import cross_entropy

from bench import BenchError, Defence, Server, Update
from bench.plugins.registry import Registry
from bench.training.augment import crop_and_flip
from bench.training.local import batches


def test_batchnorm_statistics_are_averaged_by_size_and_the_counter_stays_an_integer():
    server = Server({})
    updates = [
        Update(0, 1, 0.0, {"mean": torch.tensor(0.0), "count": torch.tensor(1)}, {}),
        Update(1, 3, 0.0, {"mean": torch.tensor(4.0), "count": torch.tensor(2)}, {}),
    ]
    Defence().aggregate(updates, server)
    assert server.weights["mean"] == 3
    assert server.weights["count"].dtype == torch.int64 and server.weights["count"] == 2


@pytest.mark.parametrize("changes", list(permutations([1, 2, -1])))
def test_clients_start_from_the_global_model_in_any_order(changes):
    class Adds(Defence):
        name = "adds"

        def loss(self, model, batch, client):
            return -changes[client.index] * model.head.bias.sum()

    run = federation([4, 4, 4], Adds(), lr=1, momentum=0)
    nn.init.ones_(run.model.head.bias)
    server = run.start()
    run.run_round(server)
    assert server.weights["head.bias"].tolist() == pytest.approx([5 / 3] * 3)


@pytest.mark.parametrize(("averaging", "equal"), [("weighted", True), ("uniform", False)])
def test_one_full_batch_step_per_client_is_a_centralised_step(averaging, equal):
    run = federation([3, 9, 20], body=nn.Flatten(), lr=0.5, momentum=0, averaging=averaging)
    server = run.start()
    gradient = torch.autograd.grad(
        cross_entropy(run.model(run.examples.inputs), run.examples.labels), run.model.head.weight
    )
    expected = server.weights["head.weight"] - 0.5 * gradient[0]
    report = run.run_round(server)
    assert torch.allclose(server.weights["head.weight"], expected, atol=1e-6) == equal
    assert report.bytes_sent == 3 * (3 * 16 + 3) * 4


@pytest.mark.parametrize("method", Registry().defences)
def test_clients_of_0_1_and_33_examples_give_finite_weights_and_a_round_repeats_exactly(method):
    results = []
    for _ in range(2):
        run = federation(
            [0, 1, 33], Registry().defence(method, {}), batch_size=32, rounds=2, augment="crop-flip"
        )
        server = run.start()
        torch.manual_seed(len(results))
        run.run_round(server), run.run_round(server)
        results.append(run.defence.deploy(server))
    assert run.cohort(0) == [1, 2]
    assert all(
        tensor.isfinite().all() and torch.equal(tensor, results[1][name])
        for name, tensor in results[0].items()
    )


@given(st.integers(1, 200), st.integers(1, 50))
def test_an_epoch_has_every_example_once(n, size):
    parts = batches(n, size)
    assert sorted(torch.cat(parts).tolist()) == list(range(n))
    assert max(map(len, parts)) <= size + 1
    assert n == 1 or size == 1 or min(map(len, parts)) > 1


@pytest.mark.parametrize(
    ("clients", "share", "size"), [(5, 0.1, 1), (5, 0.5, 2), (5, 0.7, 3), (20, 0.7, 14), (5, 1, 5)]
)
def test_participation(clients, share, size):
    run = federation([2] * clients, participation=share)
    cohorts = [run.cohort(index) for index in range(60)]
    assert {len(set(cohort)) for cohort in cohorts} == {size}
    assert {client for cohort in cohorts for client in cohort} == set(range(clients))


def test_a_diverged_loss_is_named():
    run = federation([20], body=nn.Flatten(), lr=1e38, batch_size=2)
    with pytest.raises(BenchError, match=r"diverged: the loss of client 0 is not finite in round 1"):
        run.run_round(run.start())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"loss": lambda self, model, batch, client: model(batch.x).sum(1)}, "one number"),
        ({"loss": lambda self, model, batch, client: model(batch.x).sum().detach()}, "no gradient"),
        ({"aggregate": lambda self, updates, server: next(iter(updates))}, "all of its updates"),
    ],
)
def test_a_defence_that_breaks_the_contract_is_told_how(override, message):
    run = federation([4, 4], type("Broken", (Defence,), {"name": "broken", **override})())
    with pytest.raises(BenchError, match=message):
        run.run_round(run.start())


def test_updates_that_a_server_rule_keeps_stay_each_clients_own():
    @dataclass
    class Median(Defence):
        name = "median"

        def loss(self, model, batch, client):
            return -[1, 5, 30][client.index] * model.head.bias.sum()

        def aggregate(self, updates, server):
            kept = list(updates)
            server.weights = {
                name: torch.stack([u.weights[name] for u in kept]).median(0).values for name in server.weights
            }

    run = federation([4, 4, 4], Median(), lr=1, momentum=0)
    nn.init.zeros_(run.model.head.bias)
    server = run.start()
    run.run_round(server)
    assert server.weights["head.bias"].tolist() == [5, 5, 5]


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_gives_every_crop_of_the_padded_image_and_nothing_else(flip):
    torch.manual_seed(0)
    image = torch.arange(1, 2 * 8 * 8 + 1, dtype=torch.uint8).view(2, 8, 8)
    padded = np.pad(image.numpy(), ((0, 0), (1, 1), (1, 1)))
    crops = [padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    crops += [crop[..., ::-1] for crop in crops] * flip
    produced = crop_and_flip(image.expand(400, 2, 8, 8), flip=flip)
    assert {each.numpy().tobytes() for each in produced} == {crop.tobytes() for crop in crops}
