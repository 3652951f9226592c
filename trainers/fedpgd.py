"""FedAvg with Madry et al.'s adversarial training."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence


class FedPGD(Defence):
    """Cross-entropy on adversarial examples only."""

    name = "fedpgd"

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        return cross_entropy(model(client.attack(model, batch), batch.mask), batch.y)
