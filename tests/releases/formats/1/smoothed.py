from dataclasses import dataclass

from torch.nn.functional import cross_entropy

from bench import Defence


@dataclass
class Smoothed(Defence):
    name = "smoothed"
    smoothing: float = 0.1

    def loss(self, model, batch, client):
        return cross_entropy(model(client.attack(model, batch)), batch.y, label_smoothing=self.smoothing)
