"""The set of inputs that an attacker may choose from, and the one PGD loop that searches it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.core.norms import Axes, Norm, norm_named
from bench.core.slicing import Slicer

Rows = slice | Tensor
Objective = Callable[[Tensor, Rows], Tensor | tuple[Tensor, Tensor]]
"""Given some rows' inputs and which rows they are: the value to raise for each, and optionally which are done."""

# Dropping the rows that are done makes the host wait for the device, so it is done between bursts of steps.
_BURSTS = {"cpu": 1}
_ACCELERATOR_BURST = 10


@dataclass(frozen=True, init=False)
class Threat:
    """A ball around each input. Wherever a method takes a `mask`, nothing moves where that is 0.

    Args:
        norm: "linf" or "l2".
        eps: The ball's radius.
        box: The least and the greatest value of an input, such as (0, 1) for pixels.
        per_token: Whether the norm bounds each vector along the last axis, and not the whole example.
    """

    norm: Norm
    eps: float
    box: tuple[float, float] | None
    per_token: bool

    def __init__(
        self, norm: str, eps: float, box: tuple[float, float] | None = None, per_token: bool = False
    ) -> None:
        vars(self).update(norm=norm_named(norm), eps=eps, box=box, per_token=per_token)

    def direction(self, gradient: Tensor) -> Tensor:
        """The step of unit norm that raises an objective with this `gradient` most."""
        return self.norm.direction(gradient, self._axes(gradient))

    def project(self, candidate: Tensor, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`candidate`, moved into the ball around `x` and the box. A point already inside stays as it is."""
        inside = self.norm.project(candidate, x, self.eps, self._axes(x))
        if self.box is not None:
            inside = inside.clamp_(*self.box)
        if mask is not None:
            inside = torch.where(mask[..., None] != 0, inside, x)
        return inside

    def random_point(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """A point of the ball around `x`: uniform for L∞, and at a uniform radius for L2."""
        delta = self.norm.random_perturbation(x, self.eps, self._axes(x))
        return self.project(delta.add_(x), x, mask)

    def step_size(self, steps: int) -> float:
        """ε/4, which is 2/255 at 8/255, or more where so few `steps` could not cross the ball."""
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
        """Projected gradient ascent within the ball. It computes no weight gradients.

        Args:
            objective: `objective(inputs, rows)` gives the value to raise for each of these rows of `x`. It
                may also give which rows are done, and those then stop.
            x: The clean inputs.
            steps: The number of steps.
            step_size: A length, or a function of the step's number. The default is `step_size(steps)`.
            start: The first point. The default is `x`.
            mask: The batch's mask, for text.
            first_gradient: The gradient at the start, if the caller already has it.
            slicer: Cuts the rows into slices that fit the memory.

        Returns:
            The last point of each row, shaped like `x`.
        """
        x = x.detach()
        slicer = slicer or Slicer()
        point = x.clone() if start is None else self.project(start.detach(), x, mask)
        size = self.step_size(steps) if step_size is None else step_size
        active: Tensor | None = None

        def advance(part: slice) -> Tensor | None:
            rows = part if active is None else active[part]
            here = point[rows]
            if step == 0 and first_gradient is not None:
                gradient = first_gradient[rows]
                done = None
            else:
                gradient, done = gradient_of(objective, here, rows)
            length = size(step) if callable(size) else size
            moved = torch.add(here, self.direction(gradient), alpha=length)
            moved = self.project(moved, x[rows], None if mask is None else mask[rows])
            if done is not None:
                stays = done.view(-1, *[1] * (x.ndim - 1))
                moved = torch.where(stays, here, moved)
            point[rows] = moved
            return done

        burst = _BURSTS.get(x.device.type, _ACCELERATOR_BURST)
        for first in range(0, steps, burst):
            end = min(first + burst, steps)
            for step in range(first, end):  # noqa: B007  `advance` reads it.
                parts = slicer.map(advance, len(x) if active is None else len(active))
            reported = [part for part in parts if part is not None]
            if end == steps or not reported:
                continue
            done = torch.cat(reported)
            if done.any():
                active = (~done).nonzero()[:, 0] if active is None else active[~done]
                if not len(active):
                    break
        return point

    def _axes(self, x: Tensor) -> Axes:
        return (-1,) if self.per_token else tuple(range(1, x.ndim))


def gradient_of(objective: Objective, x: Tensor, rows: Rows) -> tuple[Tensor, Tensor | None]:
    """The objective's gradient at `x`, which is zero if the model cuts it, and which rows are done."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        result = objective(x, rows)
        values, done = result if isinstance(result, tuple) else (result, None)
        if not values.requires_grad:
            return torch.zeros_like(x), done
        [gradient] = torch.autograd.grad(values.sum(), x, materialize_grads=True)
        return gradient, done
