"""Calling an image model that someone else wrote."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from bench.loading.gradients import WAY_WORDS, Call, Way, differentiable
from bench.loading.scores import Reading

ARRANGEMENTS: dict[str, Callable[[Tensor], Tensor]] = {
    "chw": lambda x: x,
    "hwc": lambda x: x.permute(0, 2, 3, 1),
    "hw": lambda x: x[:, 0],
    "flat": lambda x: x.flatten(1),
    "rgb": lambda x: x.expand(-1, 3, -1, -1),
}


@dataclass(frozen=True)
class Convention:
    arrangement: str
    dtype: torch.dtype
    batch_size: int | None = None
    """The only one that the model takes, if it is fixed."""
    reading: Reading = field(default_factory=Reading)
    gradient: Way = "plain"

    def batches(self, x: Tensor) -> list[tuple[Tensor, int]]:
        """`x` as the model takes it, and how many rows of each batch are real.

        A lone example is doubled, since `.squeeze()` would drop its batch axis.
        """
        parts = []
        for part in x.split(self.batch_size) if self.batch_size else [x]:
            missing = (self.batch_size or 2) - len(part)
            padded = torch.cat([part, part[:1].expand(missing, *part.shape[1:])]) if missing > 0 else part
            given = ARRANGEMENTS[self.arrangement](padded)
            parts.append((given.to(self.dtype, copy=True, memory_format=torch.contiguous_format), len(part)))
        return parts

    def rows(self, network: nn.Module, call: Call, x: Tensor) -> Tensor:
        """What `call` gives for each example, when it runs `network` on copies of them."""

        def on_batches(inputs: Tensor) -> Tensor:
            return torch.cat([call(batch)[:real] for batch, real in self.batches(inputs)])

        return differentiable(self.gradient, network, on_batches, x)

    def logits(self, network: nn.Module, x: Tensor) -> Tensor:
        return self.rows(network, partial(self.reading.logits, network), x)

    def words(self, network: nn.Module, x: Tensor) -> str:
        batch = self.batches(x)[0][0]
        shape = "×".join(map(str, (self.batch_size or "N", *batch.shape[1:])))
        dtype = str(self.dtype).removeprefix("torch.")
        returned = self.reading.words(self.reading.scores(network, batch).shape[1])
        taken = f"The model gets pixels in [0, 1], as {shape} in {dtype}."
        return f"{taken} {returned} {WAY_WORDS[self.gradient]}".strip()
