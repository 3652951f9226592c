"""CalFAT (Chen et al., 2022)."""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence

from .fedtrades import kl_attack


@dataclass
class CalFAT(Defence):
    """The loss and its attack both add the client's own class prior to the logits."""

    name = "calfat"
    version = 1
    logit_scale: PositiveFloat = 10.0
    """The authors' code multiplies the logits by 10."""

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        prior = client.log_counts
        x_adv = kl_attack(model, batch, client, shift=prior / self.logit_scale)
        z_adv = model(x_adv, batch.mask)
        calibrated = torch.add(prior, z_adv, alpha=self.logit_scale)  # prior + logit_scale · z′
        return cross_entropy(calibrated, batch.y)
