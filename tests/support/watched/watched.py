"""A defence with server state and a random attack, whose steps tests can count and stop, and failing ones."""

import os
import signal
from dataclasses import dataclass

from journal import step

from bench import Attack, Defence, in_miniature
from bench.trainers.fedcart import FedCART


@dataclass
class Watched(FedCART):
    name = "watched"
    matching_steps: int = 2
    retraining_steps: int = 2
    virtual_features: int = 4

    def aggregate(self, updates, server):
        step(f"round-{server.round + 1}")
        super().aggregate(updates, server)


class Noise(Attack):
    name = "noise"

    def propose(self, target, batch):
        step(f"shard-{float(batch.x.sum())}")
        return target.threat.project(batch.x + batch.x.new_empty(batch.x.shape).normal_(), batch.x, None)


class Broken(Defence):
    name = "broken"

    def loss(self, model, batch, client):
        step("broken")
        return 1 / 0


class Fatal(Defence):
    name = "fatal"

    def loss(self, model, batch, client):
        if not in_miniature():
            os.kill(os.getpid(), signal.SIGKILL)


class Misshapen(Attack):
    name = "misshapen"

    def propose(self, target, batch):
        return batch.x[0]
