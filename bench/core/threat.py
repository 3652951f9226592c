"""The set of inputs that an attacker may choose from, and the one PGD loop that searches it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.core.slicing import Slicer

Rows = slice | Tensor
Objective = Callable[[Tensor, Rows], Tensor | tuple[Tensor, Tensor]]
"""Given some rows' inputs and which rows they are: the value to raise for each, and optionally which are done."""

# Dropping the rows that are done makes the host wait for the device, so it is done between bursts of steps.
_BURSTS = {"cpu": 1}
_ACCELERATOR_BURST = 10


@dataclass(frozen=True)
class Threat:
    """A ball of radius `eps` around each input, cut by `box`. Where a `mask` is 0, nothing moves."""

    norm: str
    eps: float
    box: tuple[float, float] | None = None
    per_token: bool = False
    """Whether L2 bounds each vector along the last axis, and not the whole example."""

    def length(self, delta: Tensor) -> Tensor:
        """The L2 norms that this threat bounds, shaped to broadcast against `delta`."""
        axes = (-1,) if self.per_token else tuple(range(1, delta.ndim))
        lengths: Tensor = torch.linalg.vector_norm(delta, dim=axes, keepdim=True)
        return lengths

    def direction(self, gradient: Tensor) -> Tensor:
        """The step of unit norm that raises the objective most."""
        if self.norm == "linf":
            return gradient.sign()
        # Scaled first, so that the squares of a tiny gradient do not round to zero.
        axes = (-1,) if self.per_token else tuple(range(1, gradient.ndim))
        tiny = torch.finfo(gradient.dtype).tiny
        gradient = gradient.nan_to_num(0.0) / gradient.nan_to_num(0.0).abs().amax(
            axes, keepdim=True
        ).clamp_min(tiny)
        return gradient / self.length(gradient).clamp_min(tiny)

    def project(self, candidate: Tensor, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`candidate`, moved into the ball around `x` and the box. A point already inside stays as it is."""
        if self.norm == "linf":
            inside = torch.maximum(candidate, x - self.eps).clamp_max_(x + self.eps)
        else:
            delta = candidate - x
            length = self.length(delta)
            inside = torch.where(
                length > self.eps, x + delta * (self.eps / length.clamp_min(1e-30)), candidate
            )
        if self.box is not None:
            inside = inside.clamp_(*self.box)
        return inside if mask is None else torch.where(mask[..., None] != 0, inside, x)

    def random_point(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Uniform in an L∞ ball; for L2, a uniform direction and a uniform radius."""
        if self.norm == "linf":
            delta = torch.empty_like(x).uniform_(-self.eps, self.eps)
        else:
            delta = self.direction(torch.randn_like(x))
            delta *= self.eps * torch.rand_like(self.length(delta))
        return self.project(delta.add_(x), x, mask)

    def step_size(self, steps: int) -> float:
        """ε/4, which is 2/255 at 8/255, or more where so few steps could not cross the ball."""
        return self.eps * max(0.25, 2.5 / steps)

    def maximise(
        self,
        objective: Objective,
        x: Tensor,
        *,
        steps: int,
        step_size: float | Callable[[int], float] | None = None,
        start: Tensor | None = None,
        mask: Tensor | None = None,
        first_gradient: Tensor | None = None,
        slicer: Slicer | None = None,
    ) -> Tensor:
        """Projected gradient ascent from `start` (or `x`). A row stops where the objective calls it done.

        `step_size` may be a function of the step's number. `first_gradient` is the gradient at the start,
        if the caller already has it. No weight gradients are computed.
        """
        x, slicer = x.detach(), slicer or Slicer()
        point = x.clone() if start is None else self.project(start.detach(), x, mask)
        size = self.step_size(steps) if step_size is None else step_size
        active: Tensor | None = None

        def advance(part: slice) -> Tensor | None:
            rows = part if active is None else active[part]
            here = point[rows]
            if step == 0 and first_gradient is not None:
                gradient, done = first_gradient[rows], None
            else:
                gradient, done = gradient_of(objective, here, rows)
            moved = torch.add(here, self.direction(gradient), alpha=size(step) if callable(size) else size)
            moved = self.project(moved, x[rows], None if mask is None else mask[rows])
            if done is not None:
                moved = torch.where(done.view(-1, *[1] * (x.ndim - 1)), here, moved)
            point[rows] = moved
            return done

        burst = _BURSTS.get(x.device.type, _ACCELERATOR_BURST)
        for first in range(0, steps, burst):
            for step in range(first, min(first + burst, steps)):  # noqa: B007  `advance` reads it.
                parts = slicer.map(advance, len(x) if active is None else len(active))
            finished = [done for done in parts if done is not None]
            if finished and first + burst < steps and (done := torch.cat(finished)).any():
                active = (~done).nonzero()[:, 0] if active is None else active[~done]
                if not len(active):
                    break
        return point


def gradient_of(objective: Objective, x: Tensor, rows: Rows) -> tuple[Tensor, Tensor | None]:
    """The objective's gradient at `x`, which is zero if the model cuts it, and which rows are done."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        result = objective(x, rows)
        values, done = result if isinstance(result, tuple) else (result, None)
        if not values.requires_grad:
            return torch.zeros_like(x), done
        return torch.autograd.grad(values.sum(), x, materialize_grads=True)[0], done
