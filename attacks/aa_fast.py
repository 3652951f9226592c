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
    reaches: tuple[float, ...]
    """A pair gets a try for each of these shares of its margin's gain so far that would take it past 0."""
    restart: bool = False


# Each reach is about twice the largest that a later success needed, on the models that these were tuned on.
_STAGES = (
    _Stage(1, 1.0, (math.inf,)),
    _Stage(4, 1.0, (2.0,)),
    _Stage(10, 2.0, (0.5,), restart=True),
    _Stage(30, 2.0, (0.25,), restart=True),
    _Stage(100, 2.0, (0.12, 0.04, 0.02), restart=True),
)


class AAFast(Attack):
    """A short untargeted attack, then ever longer ones on the (example, wrong class) margins still near zero."""

    name = "aa-fast"
    version = 1
    gradients_only = True
    audit_roles = {"thorough gradients": {}}

    def propose(self, target: Target, batch: Batch) -> Tensor:
        size = max(1, _VALUES_AT_ONCE // (_TARGETS * batch.x[0].numel()))
        return torch.cat(
            [_search(target, batch[start : start + size]) for start in range(0, len(batch), size)]
        )


def _search(target: Target, batch: Batch) -> Tensor:
    found = target.ascend(batch, log_odds, steps=5, step_size=_cosine(target.threat.eps, 5))
    with torch.no_grad():
        logits = target.logits(found, batch.mask)
        clean = target.logits(batch.x, batch.mask).float()
    worst = margin(logits, batch.y)
    broken = target.broken(logits, batch.y)
    # A spare last row takes the writes that do not count, since picking out the others would stall a GPU.
    spare = len(batch)
    found = torch.cat([found, found[:1]])
    broken = torch.cat([broken, broken[:1]])

    gaps = (clean - clean.gather(1, batch.y[:, None])).scatter(1, batch.y[:, None], -torch.inf)
    initial, rivals = (values.flatten() for values in gaps.topk(min(_TARGETS, target.classes - 1)))
    owners = torch.arange(len(batch), device=rivals.device).repeat_interleave(len(rivals) // len(batch))
    best = initial.clone()
    points = batch.x[owners]

    def objective(x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        pair = pairs[rows]
        owner = owners[pair]
        y = batch.y[owners[pair]]
        logits = target.model(x, batch.mask_of(owner)).float()
        values = (logits.gather(1, rivals[pair, None]) - logits.gather(1, y[:, None]))[:, 0]
        best.scatter_reduce_(0, pair, values.detach().nan_to_num(-torch.inf), "amax")
        margins = margin(logits.detach(), y).nan_to_num(-torch.inf)
        previous = worst[owner]
        worst.scatter_reduce_(0, owner, margins, "amax")
        record = (margins > previous) & (margins == worst[owner])
        found[owner.where(record, spare)] = x.detach()
        broken.index_fill_(0, owner.where(target.broken(logits, y), spare), True)
        return values, broken[owner]

    for stage in _STAGES:
        near = [(-best <= reach * (best - initial)) | math.isinf(reach) for reach in stage.reaches]
        pairs = (torch.stack(near) & ~broken[owners]).nonzero()[:, 1]
        if not len(pairs):
            break
        x = batch.x[owners[pairs]]
        mask = batch.mask_of(owners[pairs])
        ends = target.threat.maximise(
            objective,
            x,
            steps=stage.steps,
            step_size=_cosine(stage.first_step * target.threat.eps, stage.steps),
            start=target.threat.random_point(x, mask) if stage.restart else points[pairs],
            mask=mask,
            slicer=target.slicer,
        )
        with torch.no_grad():
            target.slicer.map(lambda rows: objective(ends[rows], rows), len(pairs))  # noqa: B023
        if not stage.restart:
            points[pairs] = ends
    return found[:spare]


def _cosine(first: float, steps: int) -> Callable[[int], float]:
    return lambda step: first * (1 + math.cos(math.pi * step / steps)) / 2
