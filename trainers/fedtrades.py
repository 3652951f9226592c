"""FedAvg with TRADES (Zhang et al., 2019)."""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence, eval_mode, kl_divergence


@dataclass
class FedTRADES(Defence):
    """Clean cross-entropy, plus the KL divergence between clean and adversarial predictions."""

    name = "fedtrades"
    kl_weight: NonNegativeFloat = 6.0

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        x_adv = kl_attack(model, batch, client)
        z, z_adv = model(batch.x, batch.mask), model(x_adv, batch.mask)
        return cross_entropy(z, batch.y) + self.kl_weight * kl_divergence(z, z_adv).mean()


def kl_attack(model: Classifier, batch: Batch, client: Client, shift: Tensor | float = 0.0) -> Tensor:
    """Moves the prediction away from the clean one. It starts from noise: at x, the gradient is zero."""
    with torch.no_grad(), eval_mode(model):
        z = model(batch.x, batch.mask) + shift
    start = batch.x + 0.001 * torch.randn_like(batch.x)
    return client.attack(model, batch, lambda z_adv, rows: kl_divergence(z[rows], z_adv + shift), start=start)
