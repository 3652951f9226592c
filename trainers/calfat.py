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
    logit_scale: PositiveFloat = 10.0

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        prior = client.log_counts
        x_adv = kl_attack(model, batch, client, shift=prior / self.logit_scale)
        return cross_entropy(torch.add(prior, model(x_adv, batch.mask), alpha=self.logit_scale), batch.y)
