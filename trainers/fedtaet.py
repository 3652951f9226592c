"""FedAvg with TAET (Wang et al., 2025)."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from bench import Batch, Classifier, Client, Share

from .start import ChosenStart


@dataclass
class FedTAET(ChosenStart):
    """Clean training first, then a loss that evens out the classes' adversarial losses.

    Its weights of 0.1 go with the authors' learning rate of 0.1: at 0.01, the second stage is ten times slower
    than plain adversarial training.
    """

    name = "fedtaet"
    version = 1
    clean_share: Share = 0.4
    mean_weight: NonNegativeFloat = 0.1
    deviation_weight: NonNegativeFloat = 0.1
    rare_weight: NonNegativeFloat = 0.1

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        if client.progress < self.clean_share:
            return cross_entropy(model(batch.x, batch.mask), batch.y)
        x_adv = self.adversarial_inputs(model, batch, client)
        losses = cross_entropy(model(x_adv, batch.mask), batch.y, reduction="none")
        members = one_hot(batch.y, len(client.counts))
        by_class = (losses[:, None] * members).sum(0) / members.sum(0).clamp_min(1)

        mean = by_class.mean()
        variance = (by_class - mean).square().mean()
        shares = by_class / by_class.sum().clamp_min(1e-12)
        return (
            self.mean_weight * mean
            + self.deviation_weight * variance
            + self.rare_weight * shares.square().sum()
        )
