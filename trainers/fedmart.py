"""FedAvg with MART (Wang et al., 2020)."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, kl_divergence

from .start import ChosenStart


@dataclass
class FedMART(ChosenStart):
    """Boosted adversarial cross-entropy, plus a KL term that weighs misclassified examples most."""

    name = "fedmart"
    version = 1
    kl_weight: NonNegativeFloat = 5.0
    """The paper's λ."""

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        x_adv = self.adversarial_inputs(model, batch, client)
        z = model(batch.x, batch.mask)
        # In bf16, 1.0001 − p rounds to 0 for a confident mistake.
        z_adv = model(x_adv, batch.mask).float()
        y = batch.y[:, None]
        best_wrong = z_adv.softmax(1).scatter(1, y, 0.0).max(1).values
        boosted = cross_entropy(z_adv, batch.y) - (1.0001 - best_wrong).log().mean()
        doubt: Tensor = 1 - z.softmax(1).gather(1, y)[:, 0]
        regulariser = (kl_divergence(z, z_adv) * doubt).mean()
        loss: Tensor = boosted + self.kl_weight * regulariser
        return loss
