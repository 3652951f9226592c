"""FedBALM, a balanced local loss with server momentum.

bench run --suite cifar10-lt --plugin examples/fedbalm.py --method fedbalm
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Server, Share, Update, kl_divergence, log_odds
from bench.trainers.refinement import Refinement

_ABSENT_SHIFT = 4.0
_COUNT_OFFSET = 10
_ONE_CLASS_WEIGHT = 0.01


@dataclass
class FedBALM(Refinement):
    """Clients send what FedCART's do: their weights, their size and a prototype for each class that they hold."""

    name = "fedbalm"
    natural_weight: NonNegativeFloat = 0.7
    adversarial_weight: NonNegativeFloat = 1.5
    kl_weight: NonNegativeFloat = 3.0
    bound: PositiveFloat = 0.7
    """The q of (1 − p^q) / q, which stops hopeless adversarial examples from filling the gradient."""
    reweighting: Share = 0.5
    """The share of a client's imbalance that example weights undo. A shift of the logits undoes the rest."""
    server_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.5

    def views(self, x: Tensor, x_adv: Tensor) -> list[Tensor]:
        """A head refined on natural features too gives up more robustness than it gains in accuracy."""
        return [x_adv]

    def setup(self, model: Classifier, server: Server) -> None:
        super().setup(model, server)
        for name, tensor in model.named_parameters():
            if name in server.weights:
                server.state[f"velocity.{name}"] = torch.zeros_like(tensor)

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        counts, y = client.counts, batch.y
        prior = (1 - self.reweighting) * client.log_counts - _ABSENT_SHIFT * (counts == 0)
        by_class = (counts + _COUNT_OFFSET) ** -self.reweighting
        by_class = by_class * counts.sum() / (by_class * counts).sum()

        x_adv = client.attack(model, batch, lambda logits, rows: log_odds(logits + prior, y[rows]))
        mask = None if batch.mask is None else batch.mask.repeat(2, 1)
        z, z_adv = model(torch.cat([batch.x, x_adv]), mask).chunk(2)
        natural, adversarial = (cross_entropy(each + prior, y, reduction="none") for each in (z, z_adv))
        losses = (
            self.natural_weight * natural
            + self.adversarial_weight * -torch.expm1(-self.bound * adversarial) / self.bound
            + self.kl_weight * kl_divergence(z, z_adv)
        )
        return (by_class[y] * losses).mean()

    def aggregate(self, updates: Iterable[Update], server: Server) -> None:
        before = server.weights
        super().aggregate(map(_weighted_by_classes, updates), server)
        for name, tensor in before.items():
            if (key := f"velocity.{name}") in server.state:
                server.state[key] = self.server_momentum * server.state[key] + server.weights[name] - tensor
                server.weights[name] = tensor + server.state[key]


def _weighted_by_classes(update: Update) -> Update:
    """Under its own prior, a client with one class has nothing to tell apart, however large it is."""
    return replace(update, weight=update.weight * max(len(update.message) - 1, _ONE_CLASS_WEIGHT))
