"""The fast gradient sign method (Goodfellow et al., 2015)."""

from dataclasses import replace

from torch import Tensor

from bench import Attack, Batch, Target, log_odds


class FGSM(Attack):
    """One step of size ε up the cross-entropy, from the clean input."""

    name = "fgsm"
    version = 1
    single_step = True

    def propose(self, target: Target, batch: Batch) -> Tensor:
        return replace(target, stop_early=False).ascend(batch, log_odds, steps=1, step_size=target.threat.eps)
