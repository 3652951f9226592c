"""The server's side of a round: what it holds, what it receives, and how it averages."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


@dataclass
class Server:
    """What the server keeps from one round to the next. It is saved with each round.

    Attributes:
        weights: The global model, named as in `Classifier.shared`.
        state: The defence's own tensors, such as a momentum.
        round: The number of rounds that are done.
    """

    weights: Tensors
    state: Tensors = field(default_factory=dict)
    round: int = 0


@dataclass(frozen=True)
class Update:
    """What one client sends.

    Attributes:
        client: Its index.
        weight: Its share in an average: the client's size, or 1 under uniform averaging.
        loss: The mean of its local loss.
        weights: Its model after local training.
        message: What `Defence.message` and `Defence.after_training` returned.
    """

    client: int
    weight: float
    loss: float
    weights: Tensors
    message: Tensors


class Average:
    """A running weighted mean of named tensors, so that memory does not grow with the number of clients."""

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self._weights: dict[str, float] = {}
        self._types: dict[str, torch.dtype] = {}

    def add(self, tensors: Mapping[str, Tensor], weight: float = 1.0) -> None:
        """Counts each of the `tensors` with this `weight`."""
        for name, tensor in tensors.items():
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(tensor, dtype=torch.float64)
                self._weights[name] = 0.0
                self._types[name] = tensor.dtype
            self._sums[name].add_(tensor, alpha=weight)
            self._weights[name] += weight

    def result(self) -> Tensors:
        """Each name's mean over those who sent it. Integers, such as BatchNorm's counter, stay integers."""
        means = {}
        for name, total in self._sums.items():
            mean = total / self._weights[name]
            if not self._types[name].is_floating_point:
                mean = mean.round()
            means[name] = mean.to(self._types[name])
        return means
