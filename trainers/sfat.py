"""SFAT (Zhu et al., 2023)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from bench import Average, Server, Tensors, Update

from .fedpgd import FedPGD


@dataclass
class SFAT(FedPGD):
    """FedPGD, with more weight for the client whose adversarial loss is lowest."""

    name = "sfat"
    version = 1
    boost: Annotated[float, Field(ge=1)] = 1.4
    boost_first_round: bool = True
    """False in the authors' code."""
    boost_batch_norm: bool = True
    """False in the authors' code, which gives BatchNorm's parameters and statistics a plain average."""

    def aggregate(self, updates: Iterable[Update], server: Server) -> None:
        average = Average()
        best = None
        for update in updates:
            average.add(update.weights, update.weight)
            if best is None or update.loss < best.loss:
                best = update
        if best is not None and (self.boost_first_round or server.round > 0):
            boosted = best.weights if self.boost_batch_norm else _without_batch_norm(best.weights)
            average.add(boosted, (self.boost - 1) * best.weight)
        server.weights = average.result()


def _without_batch_norm(weights: Tensors) -> Tensors:
    """The server sees no modules, so it knows a BatchNorm layer by its running mean."""
    layers = {name.rpartition(".")[0] for name in weights if name.endswith("running_mean")}
    return {name: tensor for name, tensor in weights.items() if name.rpartition(".")[0] not in layers}
