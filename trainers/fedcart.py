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
    """Aligns natural and adversarial features, and retrains the classifier on balanced virtual features.

    Args:
        natural_loss: Whether the loss has L_NAT, the cross-entropy on clean inputs.
        adversarial_loss: Whether it has L_AT, that on adversarial inputs.
        align: Whether it has L_Align, the contrastive loss over both kinds of feature.
        iota: The ι of γ = ι · (the share of the batch whose prediction the attack changes).
        temperature: Of the contrastive loss. The paper states neither this nor ι.
    """

    name = "fedcart"
    version = 1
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
        x_adv = client.attack(model, batch)
        both_masks = None if batch.mask is None else batch.mask.repeat(2, 1)
        features = model.features(torch.cat([batch.x, x_adv]), both_masks)
        z, z_adv = model.head(features).chunk(2)

        natural = cross_entropy(z, batch.y)
        adversarial = cross_entropy(z_adv, batch.y)
        loss = self.natural_loss * natural + self.adversarial_loss * adversarial
        if self.align:
            changed_by_attack = z.argmax(1) != z_adv.argmax(1)
            gamma = self.iota * changed_by_attack.float().mean()
            alignment = supervised_contrastive(features, batch.y.repeat(2), self.temperature)
            loss = loss + gamma * alignment
        return loss

    def views(self, x: Tensor, x_adv: Tensor) -> list[Tensor]:
        views = []
        if self.natural_loss:
            views.append(x)
        if self.adversarial_loss:
            views.append(x_adv)
        return views


def supervised_contrastive(features: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Khosla et al.'s loss: each feature should pick out the others of its class from all the others."""
    unit = normalize(features.float(), dim=1)
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    similarity = unit @ unit.T / temperature
    log_p = similarity.masked_fill(itself, -torch.inf).log_softmax(1)
    positives = (labels[:, None] == labels) & ~itself
    mean_over_positives = log_p.masked_fill(~positives, 0).sum(1) / positives.sum(1)
    return -mean_over_positives.mean()
