"""FedAvg with FreeLB (Zhu et al., 2020)."""

from dataclasses import dataclass

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence


@dataclass
class FreeLB(Defence):
    """Each ascent step on the embeddings also adds its weight gradients to the one update."""

    name = "freelb"
    ascent_steps: PositiveInt = 3
    step_share: PositiveFloat = 0.5
    """The length of an ascent step, as a share of ε."""

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        threat, total = client.threat, batch.x.new_zeros(())
        z = threat.random_point(batch.x, batch.mask)
        for _ in range(self.ascent_steps):
            loss = cross_entropy(model(z.requires_grad_(), batch.mask), batch.y) / self.ascent_steps
            loss.backward()
            assert z.grad is not None
            step = self.step_share * threat.eps * threat.direction(z.grad)
            z, total = threat.project(z.detach() + step, batch.x, batch.mask), total + loss.detach()
        return total
