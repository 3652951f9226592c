"""A model and an attack with known logits, for working out losses by hand."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from bench import Classifier, Client, Settings

LN = math.log
P, P_ADV, Y = [[0.5, 0.3, 0.2], [0.1, 0.7, 0.2]], [[0.2, 0.5, 0.3], [0.2, 0.6, 0.2]], [0, 1]
KL = [sum(p * LN(p / q) for p, q in zip(*rows, strict=True)) for rows in zip(P, P_ADV, strict=True)]
SETTINGS = Settings(data="test", model="test", eps=0.1, rounds=10)


class Logits(Classifier):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        nn.init.eye_(self.head.weight), nn.init.zeros_(self.head.bias)

    def features(self, x, mask=None):
        return x


@dataclass(frozen=True)
class FixedAttack(Client):
    def attack(self, model, batch, loss=None, **_):
        self.examples.append(loss)
        return torch.tensor(P_ADV).log()[: len(batch)]
