"""`aa-fast`: our own ensemble, which spends steps only where a verdict can still change. It is not AutoAttack."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bench import Attack, Batch, Rows, Target, log_odds, margin

_TARGETS = 9
_VALUES_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class _Stage:
    steps: int
    first_step: float
    """As a share of ε. The size then falls to nearly nothing along a cosine."""
    reach: float
    """A pair enters if its distance from 0 is under this share of what its margin has gained so far."""
    restart: bool = False


# Each reach is about twice the largest that a later success needed, on the models that these were tuned on.
_STAGES = (
    _Stage(1, 1.0, math.inf),
    _Stage(4, 1.0, 2.0),
    _Stage(10, 2.0, 0.5, restart=True),
    _Stage(30, 2.0, 0.25, restart=True),
    _Stage(100, 2.0, 0.12, restart=True),
    _Stage(100, 2.0, 0.03, restart=True),
    _Stage(100, 1.0, 0.015, restart=True),
)


class AAFast(Attack):
    """A short untargeted attack, then ever longer ones on the (example, wrong class) margins still near zero."""

    name = "aa-fast"
    gradients_only = True

    def propose(self, target: Target, batch: Batch) -> Tensor:
        size = max(1, _VALUES_AT_ONCE // (_TARGETS * batch.x[0].numel()))
        return torch.cat(
            [_search(target, batch[start : start + size]) for start in range(0, len(batch), size)]
        )


def _search(target: Target, batch: Batch) -> Tensor:
    found = target.ascend(batch, log_odds, steps=5, step_size=_cosine(target.threat.eps, 5))
    with torch.no_grad():
        logits, clean = target.logits(found, batch.mask), target.logits(batch.x, batch.mask).float()
    worst, broken = margin(logits, batch.y), target.broken(logits, batch.y)

    gaps = (clean - clean.gather(1, batch.y[:, None])).scatter(1, batch.y[:, None], -torch.inf)
    initial, rivals = (values.flatten() for values in gaps.topk(min(_TARGETS, target.classes - 1)))
    owners = torch.arange(len(batch), device=rivals.device).repeat_interleave(len(rivals) // len(batch))
    best, points = initial.clone(), batch.x[owners]

    def objective(x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        pair = pairs[rows]
        owner, y = owners[pair], batch.y[owners[pair]]
        logits = target.model(x, batch.mask_of(owner)).float()
        values = (logits.gather(1, rivals[pair, None]) - logits.gather(1, y[:, None]))[:, 0]
        best[pair] = torch.maximum(best[pair], values.detach().nan_to_num(-torch.inf))
        margins = margin(logits.detach(), y).nan_to_num(-torch.inf)
        previous = worst[owner]
        worst.scatter_reduce_(0, owner, margins, "amax")
        record = (margins > previous) & (margins == worst[owner])
        found[owner[record]] = x.detach()[record]
        broken[owner[target.broken(logits, y)]] = True
        return values, broken[owner]

    for stage in _STAGES:
        near = (-best <= stage.reach * (best - initial)) | math.isinf(stage.reach)
        pairs = (near & ~broken[owners]).nonzero()[:, 0]
        if not len(pairs):
            break
        x, mask = batch.x[owners[pairs]], batch.mask_of(owners[pairs])
        points[pairs] = target.threat.maximise(
            objective,
            x,
            steps=stage.steps,
            step_size=_cosine(stage.first_step * target.threat.eps, stage.steps),
            start=target.threat.random_point(x, mask) if stage.restart else points[pairs],
            mask=mask,
            slicer=target.slicer,
        )
        with torch.no_grad():
            target.slicer.map(lambda rows: objective(points[pairs[rows]], rows), len(pairs))  # noqa: B023
    return found


def _cosine(first: float, steps: int) -> Callable[[int], float]:
    return lambda step: first * (1 + math.cos(math.pi * step / steps)) / 2
