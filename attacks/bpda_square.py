"""What the audit calls in against a model that hides its gradient."""

import torch
from torch import Tensor

from bench import Attack, Batch, Target

from .bpda import BPDA
from .square import Square


class BPDASquare(Attack):
    """`bpda`, then the whole of `square` on the examples that are left."""

    name = "bpda-square"
    version = 1
    audit_roles = {"remedy": {}}

    def propose(self, target: Target, batch: Batch) -> Tensor:
        x = BPDA().propose(target, batch)
        with torch.no_grad():
            left = (target.logits(x, batch.mask).argmax(1) == batch.y).nonzero()[:, 0]
        if len(left):
            x[left] = Square().propose(target, batch[left]).to(x)
        return x
