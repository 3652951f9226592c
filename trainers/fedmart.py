"""FedAvg with MART (Wang et al., 2020)."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence, kl_divergence


@dataclass
class FedMART(Defence):
    """Boosted adversarial cross-entropy, plus a KL term that weighs misclassified examples most."""

    name = "fedmart"
    kl_weight: NonNegativeFloat = 5.0

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        x_adv, y = client.attack(model, batch), batch.y[:, None]
        z, z_adv = model(batch.x, batch.mask), model(x_adv, batch.mask)
        best_wrong = z_adv.softmax(1).scatter(1, y, 0.0).max(1).values
        boosted = cross_entropy(z_adv, batch.y) - (1.0001 - best_wrong).log().mean()
        doubt: Tensor = 1 - z.softmax(1).gather(1, y)[:, 0]
        loss: Tensor = boosted + self.kl_weight * (kl_divergence(z, z_adv) * doubt).mean()
        return loss
