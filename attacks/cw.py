"""CW as robustness tables mean it: PGD on Carlini and Wagner's margin (Madry et al., 2018)."""

from dataclasses import dataclass

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from bench import Attack, Batch, Target, margin


@dataclass
class CW(Attack):
    """20 steps of ε/4 up the margin, from a random start."""

    name = "cw"
    version = 1
    gradients_only = True
    audit_roles = {"quick gradients": {}, "far-reaching": {"steps": 50, "step_share": 0.05}}
    steps: PositiveInt = 20
    step_share: PositiveFloat = 0.25

    def propose(self, target: Target, batch: Batch) -> Tensor:
        start = target.threat.random_point(batch.x, batch.mask)
        size = self.step_share * target.threat.eps
        return target.ascend(batch, margin, steps=self.steps, step_size=size, start=start)
