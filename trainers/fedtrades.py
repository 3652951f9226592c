"""FedAvg with TRADES (Zhang et al., 2019)."""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence, Rows, eval_mode, kl_divergence


@dataclass
class FedTRADES(Defence):
    """Clean cross-entropy, plus the KL divergence between clean and adversarial predictions."""

    name = "fedtrades"
    version = 1
    kl_weight: NonNegativeFloat = 6.0
    """The paper's 1/λ."""

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        x_adv = kl_attack(model, batch, client)
        z = model(batch.x, batch.mask)
        z_adv = model(x_adv, batch.mask)
        return cross_entropy(z, batch.y) + self.kl_weight * kl_divergence(z, z_adv).mean()


def kl_attack(model: Classifier, batch: Batch, client: Client, shift: Tensor | float = 0.0) -> Tensor:
    """Moves the prediction away from the clean one. It starts from noise: at x, the gradient is zero."""
    with torch.no_grad(), eval_mode(model):
        z = model(batch.x, batch.mask) + shift

    def divergence(z_adv: Tensor, rows: Rows) -> Tensor:
        return kl_divergence(z[rows], z_adv + shift)

    start = batch.x + 0.001 * torch.randn_like(batch.x)
    return client.attack(model, batch, divergence, start=start)
