"""Whether a faster form of a model gives the model's logits and gradients."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TypeVar, cast

import torch
from torch import Tensor

from bench.core.examples import Batch
from bench.core.losses import margin
from bench.core.threat import gradient_of

Forward = Callable[[Tensor, Tensor | None], Tensor]
F = TypeVar("F", bound=Forward)


@dataclass(frozen=True)
class Response:
    logits: Tensor
    gradient: Tensor

    @classmethod
    def of(cls, model: Forward, probe: Batch) -> Self:
        gradient, _ = gradient_of(lambda x, _: margin(model(x, probe.mask), probe.y), probe.x, slice(None))
        with torch.no_grad():
            return cls(model(probe.x, probe.mask), gradient)

    def matches(self, expected: Self) -> bool:
        # CUDA convolves in TF32. Gradients get more room: one unit at the kink of a ReLU moves them.
        for_logits, for_gradient = (1e-4, 2e-2) if self.logits.is_cpu else (2e-3, 5e-2)
        return _near(self.logits, expected.logits, for_logits) and _near(
            self.gradient, expected.gradient, for_gradient
        )


def compiled(forward: F, probe: Batch, head: Callable[[Tensor], Tensor] = lambda logits: logits) -> F:
    """`forward` under `torch.compile` if that works and matches it on `probe`, and otherwise `forward`.

    `head` turns its output into logits.
    """

    def response(each: Forward) -> Response:
        return Response.of(lambda x, mask: head(each(x, mask)), probe)

    with suppress(Exception):
        candidate = cast("F", torch.compile(forward, dynamic=True))
        if response(candidate).matches(response(forward)):
            return candidate
    return forward


def _near(actual: Tensor, expected: Tensor, share: float) -> bool:
    return bool((actual - expected).norm() <= share * expected.norm())
