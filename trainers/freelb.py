"""FedAvg with FreeLB (Zhu et al., 2020)."""

from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence, Threat


@dataclass
class FreeLB(Defence):
    """Each ascent step on the embeddings also adds its weight gradients to the one update."""

    name = "freelb"
    version = 1
    ascent_steps: PositiveInt = 3
    step_share: PositiveFloat = 0.5
    """The length of an ascent step, as a share of ε."""
    linf_step: Literal["sign", "scaled"] = "sign"
    """Under L∞, `scaled` is the authors' g / ‖g‖∞, and `sign` is PGD's step."""

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        threat = client.threat
        total = batch.x.new_zeros(())
        z = threat.random_point(batch.x, batch.mask)
        for _ in range(self.ascent_steps):
            loss = cross_entropy(model(z.requires_grad_(), batch.mask), batch.y) / self.ascent_steps
            loss.backward()
            assert z.grad is not None
            step = self.step_share * threat.eps * self._direction(z.grad, threat)
            z = threat.project(z.detach() + step, batch.x, batch.mask)
            total = total + loss.detach()
        return total

    def _direction(self, gradient: Tensor, threat: Threat) -> Tensor:
        if threat.norm != "linf" or self.linf_step == "sign":
            return threat.direction(gradient)
        largest = gradient.abs().amax(tuple(range(1, gradient.ndim)), keepdim=True)
        return gradient / largest.clamp_min(torch.finfo(gradient.dtype).tiny)
