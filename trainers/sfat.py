"""SFAT (Zhu et al., 2023)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from bench import Average, Server, Update

from .fedpgd import FedPGD


@dataclass
class SFAT(FedPGD):
    """FedPGD, with more weight for the client whose adversarial loss is lowest."""

    name = "sfat"
    boost: Annotated[float, Field(ge=1)] = 1.4

    def aggregate(self, updates: Iterable[Update], server: Server) -> None:
        average, best = Average(), None
        for update in updates:
            average.add(update.weights, update.weight)
            if best is None or update.loss < best.loss:
                best = update
        if best is not None:
            average.add(best.weights, (self.boost - 1) * best.weight)
        server.weights = average.result()
