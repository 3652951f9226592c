"""Where the training attack starts, for the methods whose authors' code starts it beside the input."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from bench import Batch, Classifier, Client, Defence

_NOISE = 0.001


@dataclass
class ChosenStart(Defence):
    """A base for MART, TAET and AT-BSL, which raise the cross-entropy with the suite's training attack."""

    start: Literal["suite", "gaussian"] = "suite"
    """`gaussian` is the authors' x + 0.001·N(0, 1). `suite` is where `Client.attack` starts by itself."""

    def adversarial_inputs(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        if self.start == "suite":
            return client.attack(model, batch)
        return client.attack(model, batch, start=batch.x + _NOISE * torch.randn_like(batch.x))
