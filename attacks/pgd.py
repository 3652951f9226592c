"""Projected gradient descent (Madry et al., 2018)."""

import re

from torch import Tensor

from bench import Attack, Batch, BenchError, Settings, Target, log_odds


class PGD(Attack):
    """K steps up the cross-entropy, from a random start."""

    name = "pgd-K"
    version = 1
    gradients_only = True

    def check(self, settings: Settings) -> None:
        if not re.fullmatch(r"[1-9][0-9]{0,4}", self.argument):
            raise BenchError(f"'pgd-{self.argument}' needs a number of steps from 1 to 99999, as in pgd-20.")

    def propose(self, target: Target, batch: Batch) -> Tensor:
        start = target.threat.random_point(batch.x, batch.mask)
        return target.ascend(batch, log_odds, steps=int(self.argument), start=start)
