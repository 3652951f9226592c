"""What can be checked of the GPU path without one. Reading a value on the `meta` device is an error."""

from contextlib import nullcontext

import pytest
import torch
from small_federations import federation
from torch import nn

from bench import Batch, Client, Settings, Target, margin
from bench.core import threat
from bench.core.threat import Threat
from bench.images.networks import ImageClassifier, mlp
from bench.plugins.registry import Registry

DEFENCES = ["fedavg", "fat", "fedpgd", "fedtrades", "fedmart", "fedtaet", "calfat", "fedcart", "fedeat"]


def defence(name):
    fields = {"fedcart": {"refine": False}, "fedtaet": {"clean_share": 0}}
    return Registry().defence(name, fields.get(name, {}))


@pytest.mark.parametrize("name", DEFENCES)
def test_a_local_epoch_reads_nothing_back_before_its_last_step(name, monkeypatch):
    run, steps = federation([12], defence(name), batch_size=4, clip_norm=1, augment="crop-flip"), []
    run.model.to("meta")
    run.examples, run.counts = run.examples.to(run.model.device), run.counts.to("meta")
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: steps.append(1))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    with pytest.raises(RuntimeError, match="meta tensors"):
        run.run_round(run.start())
    assert len(steps) == 3


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_burst_of_attack_steps_reads_nothing_back(norm):
    target = Target(mlp((1, 4, 4), 3).to("meta"), Threat(norm, 0.1, (0, 1)), 3)
    batch = Batch(torch.rand(5, 1, 4, 4, device="meta"), torch.zeros(5, dtype=torch.long, device="meta"))
    assert target.ascend(batch, margin, steps=10).shape == batch.x.shape


def test_dropping_rows_in_bursts_ends_on_the_same_points(monkeypatch):
    torch.manual_seed(0)
    model, x = mlp((1, 4, 4), 3), torch.rand(40, 1, 4, 4)
    target, batch = Target(model, Threat("linf", 0.04, (0, 1)), 3), Batch(x, model(x).argmax(1))
    stepwise = target.ascend(batch, margin, steps=25, step_size=0.002)
    assert 5 < (model(stepwise).argmax(1) != batch.y).sum() < 35
    monkeypatch.setitem(threat._BURSTS, "cpu", 10)
    torch.testing.assert_close(target.ascend(batch, margin, steps=25, step_size=0.002), stepwise)


def weights_after_a_round(name, **settings):
    run = federation([8, 8], defence(name), batch_size=4, lr=0.1, **settings)
    server = run.start()
    before = server.weights["body.0.weight"]
    run.run_round(server)
    assert "features" not in vars(run.model)
    return server.weights["body.0.weight"] - before


@pytest.mark.parametrize("name", DEFENCES)
def test_mixed_precision_takes_nearly_the_same_step_on_the_same_adversarial_inputs(name, monkeypatch):
    """Rounding may send an attack to another corner that is as good, so both rounds get float32's."""
    attack, found = Client.attack, []

    def remembered(*arguments, **options):
        found.append(attack(*arguments, **options))
        return found[-1]

    def replayed(*arguments, **options):
        attack(*arguments, **options)  # It draws the same random numbers, and casts the frozen weights.
        return found.pop(0)

    monkeypatch.setattr(Client, "attack", remembered)
    exact = weights_after_a_round(name, precision="fp32").flatten()
    monkeypatch.setattr(Client, "attack", replayed)
    mixed = weights_after_a_round(name, precision="bf16").flatten()
    assert not torch.equal(exact, mixed)
    assert torch.cosine_similarity(exact, mixed, 0) > 0.98


@pytest.mark.parametrize("method", ["fedtrades", "calfat"])
def test_the_kl_attack_reaches_the_corner_that_its_noise_points_to_in_mixed_precision(method):
    """With two classes and a linear model, the KL is greatest at x ± ε · sign(w₁ − w₀)."""
    torch.manual_seed(0)
    model = ImageClassifier(nn.Flatten(), (1, 4, 4), 2)
    signs = torch.randn(16).sign()
    # Logits near 4 are rounded to 1/32 or 1/64, and the start's noise moves them by about 0.001.
    model.head.load_state_dict({"weight": torch.stack([-signs, signs]) / 4, "bias": torch.full((2,), 4.0)})
    batch = Batch(0.25 + torch.rand(64, 1, 4, 4) / 2, torch.arange(64) % 2)
    settings = Settings(data="test", model="test", eps=0.1, precision="bf16")
    client = Client(0, None, torch.ones(2), 0, Threat("linf", 0.1, (0, 1)), settings)
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    torch.manual_seed(1)
    side = (torch.randn_like(batch.x).flatten(1) @ signs).sign()
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16):
        defence(method).loss(model, batch, client)
    reached = (seen[-1] - batch.x).flatten(1) @ signs / 16
    torch.testing.assert_close(reached, 0.1 * side)


def test_compiled_training_takes_the_same_step(monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend=backend, **options)
    )
    torch.testing.assert_close(
        weights_after_a_round("fedcart", compile=True), weights_after_a_round("fedcart")
    )
    assert len(graphs) > 2, "the probe's two, and the training pass"


def test_training_ignores_a_compiled_model_that_differs(monkeypatch):
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: lambda *args: nn.functional.tanh(function(*args))
    )
    assert torch.equal(weights_after_a_round("fedpgd", compile=True), weights_after_a_round("fedpgd"))
