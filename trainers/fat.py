"""FAT (Zizzo et al., 2020): Algorithm 2 of the fedEAT paper, and FedFAT in FedCART's tables."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence, Share


@dataclass
class FAT(Defence):
    """Half of each batch is replaced by adversarial examples."""

    name = "fat"
    version = 1
    adversarial_share: Share = 0.5

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        attacked = math.ceil(len(batch) * self.adversarial_share)
        x_adv = client.attack(model, batch[:attacked])
        x = torch.cat([x_adv, batch.x[attacked:]])
        return cross_entropy(model(x, batch.mask), batch.y)
