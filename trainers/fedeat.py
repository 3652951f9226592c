"""fedEAT: federated adversarial training in the embedding space (Algorithm 1 of its paper)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from bench import Batch, Classifier, Client, Defence, Share, log_odds


@dataclass
class FedEAT(Defence):
    """(1 − λ) times the loss on clean embeddings, plus λ times the loss on adversarial ones."""

    name = "fedeat"
    version = 1
    lam: Share = 0.5

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        if self.lam == 0:
            return super().loss(model, batch, client)
        z = batch.x.detach()
        clean = batch.x.new_zeros(())
        if self.lam < 1:
            # δ⁰ = 0, so the clean loss's backward pass also gives the attack's first gradient, unless the
            # model has a training mode (dropout, BatchNorm) that the attack would leave.
            z.requires_grad_(not model.training)
            # The cross-entropy, in the form whose gradient keeps its direction when the model is confident.
            losses = softplus(log_odds(model(z, batch.mask), batch.y))
            loss = (1 - self.lam) * losses.mean()
            loss.backward()
            clean = loss.detach()
        z_adv = client.attack(model, batch, start=batch.x, first_gradient=z.grad)
        return clean + self.lam * cross_entropy(model(z_adv, batch.mask), batch.y)
