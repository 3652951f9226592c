"""FedCART (Qin et al., 2026): contrastive alignment on the clients, and refinement on the server."""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from bench import Batch, Classifier, Client

from .refinement import Refinement


@dataclass
class FedCART(Refinement):
    """Aligns natural and adversarial features, and retrains the classifier on balanced virtual features."""

    name = "fedcart"
    natural_loss: bool = True
    adversarial_loss: bool = True
    align: bool = True
    iota: NonNegativeFloat = 3.0
    temperature: PositiveFloat = 0.5

    def __post_init__(self) -> None:
        if not (self.natural_loss or self.adversarial_loss):
            raise ValueError("at least one of natural_loss and adversarial_loss must be true")

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        """L_CART = L_NAT + L_AT + γ · L_Align."""
        if not (self.adversarial_loss or self.align):
            return cross_entropy(model(batch.x, batch.mask), batch.y)
        x = torch.cat([batch.x, client.attack(model, batch)])
        features = model.features(x, None if batch.mask is None else batch.mask.repeat(2, 1))
        z, z_adv = model.head(features).chunk(2)
        loss = self.natural_loss * cross_entropy(z, batch.y) + self.adversarial_loss * cross_entropy(
            z_adv, batch.y
        )
        if self.align:
            gamma = self.iota * (z.argmax(1) != z_adv.argmax(1)).float().mean()
            loss = loss + gamma * supervised_contrastive(features, batch.y.repeat(2), self.temperature)
        return loss

    def views(self, x: Tensor, x_adv: Tensor) -> list[Tensor]:
        return [x] * self.natural_loss + [x_adv] * self.adversarial_loss


def supervised_contrastive(features: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Khosla et al.'s loss: each feature should pick out the others of its class from all the others."""
    unit = normalize(features.float(), dim=1)
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_p = (unit @ unit.T / temperature).masked_fill(itself, -torch.inf).log_softmax(1)
    positives = (labels[:, None] == labels) & ~itself
    return -(log_p.masked_fill(~positives, 0).sum(1) / positives.sum(1)).mean()
