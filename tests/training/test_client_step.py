"""`bench.train_client`, on a model with one weight, against steps worked out by hand."""

import pytest
import torch
from torch import nn

import bench


class Scalar(bench.Classifier):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))


def client(**changes):
    values = {"lr": 0.5, "momentum": 0, "batch_size": 2, "rounds": 4, "schedule": "linear"} | changes
    settings = bench.Settings(data="none", model="none", eps=0, **values)
    examples = bench.Examples(torch.zeros(4, 1, 2, 2), torch.zeros(4, dtype=torch.long))
    server = bench.Server({"w": torch.tensor(1.0)}, {"goal": torch.tensor(3.0)}, 2)
    return bench.Client(7, examples, torch.tensor([4.0]), 2, bench.Threat("linf", 0), settings, server=server)


class Proximal(bench.Defence):
    def loss(self, model, batch, client):
        to_goal = model.w - client.server.state["goal"]
        to_global = model.w - client.server.weights["w"]
        return (to_goal**2 + to_global**2) / 2


def test_the_loss_sees_the_broadcast_at_the_rounds_rate():
    # The rate is 0.25. The gradients are -2 at w = 1, and -1 at w = 1.5.
    update = bench.train_client(Proximal(), Scalar(), client())
    assert (update.client, update.weight, float(update.weights["w"])) == (7, 4, 1.75)
    assert update.loss == pytest.approx((2 + 1.25) / 2)


def test_the_hooks_run_in_order_and_each_has_its_effect():
    calls = []

    class Hooked(Proximal):
        def message(self, model, client, server):
            calls.append("message")
            return {"first": model.w}

        def before_training(self, model, client):
            calls.append("before")
            model.w.data += 4

        def make_optimizer(self, model, client):
            calls.append(client.lr)
            return torch.optim.SGD(model.parameters(), 0.125)

        def loss(self, model, batch, client):
            calls.append(client.step)
            return super().loss(model, batch, client)

        def after_training(self, model, client):
            client.state["trained"] = model.w.detach().clone()
            model.w.data *= 2
            return {"steps": torch.tensor(client.step)}

    own = client()
    update = bench.train_client(Hooked(), Scalar(), own)
    assert calls == ["message", "before", 0.25, 0, 1]
    # From 5, each step takes a quarter of the way to 2.
    assert float(own.state["trained"]) == 3.6875 == float(update.weights["w"]) / 2
    assert {name: float(value) for name, value in update.message.items()} == {"first": 1, "steps": 2}
