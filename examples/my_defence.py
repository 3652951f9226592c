"""A defence in one file: bench run --suite cifar10-lt --plugin examples/my_defence.py --method my-defence"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence, Share


@dataclass
class MyDefence(Defence):
    """Adversarial training with smoothed labels, and logits shifted by each client's class counts."""

    name = "my-defence"
    smoothing: Share = 0.1
    shift: float = 1.0

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        x_adv = client.attack(model, batch)
        logits = model(x_adv, batch.mask) + self.shift * client.log_counts
        return cross_entropy(logits, batch.y, label_smoothing=self.smoothing)
