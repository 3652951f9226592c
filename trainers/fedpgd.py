"""FedAvg with Madry et al.'s adversarial training."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence


class FedPGD(Defence):
    """Cross-entropy on adversarial examples only."""

    name = "fedpgd"
    version = 1

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        x_adv = client.attack(model, batch)
        return cross_entropy(model(x_adv, batch.mask), batch.y)
