"""A black-box attack, which needs the model's outputs and no gradients."""

from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor

from bench import Attack, Batch, Target, margin

from .autoattack import square_fits
from .library import PlainModel, draw_seed


@dataclass
class Square(Attack):
    """Square (Andriushchenko et al., 2020) on images, and a plain random search on embeddings."""

    name = "square"
    version = 1
    black_box = True
    audit_roles = {"many queries": {"queries": 128}, "few queries": {"queries": 8}}
    queries: PositiveInt = 5000

    def propose(self, target: Target, batch: Batch) -> Tensor:
        if target.threat.eps == 0:
            return batch.x
        with torch.no_grad():
            search = self._squares if square_fits(target, batch.x) else self._corners
            return search(target, batch)

    def _squares(self, target: Target, batch: Batch) -> Tensor:
        from pyautoattack.square import SquareAttack

        square = SquareAttack(
            PlainModel(target),
            norm=target.threat.norm.library_name,
            eps=target.threat.eps,
            n_queries=self.queries,
            seed=draw_seed(),
            resc_schedule=False,
            device=batch.x.device,
        )
        adversarial: Tensor = square.perturb(batch.x.float().contiguous(), batch.y)
        return adversarial

    def _corners(self, target: Target, batch: Batch) -> Tensor:
        """Each query draws a new corner of the ball for a shrinking share of the values, and keeps what helps."""
        threat = target.threat
        x = batch.x
        signs = torch.zeros_like(x)
        best = torch.full((len(batch),), -torch.inf, device=x.device)
        rows = torch.arange(len(batch), device=x.device)
        for query in range(self.queries):
            part = batch[rows]
            redraw = torch.rand_like(part.x) < max((1 + query) ** -0.5, 0.01)
            trial = torch.where(redraw, torch.randn_like(part.x).sign(), signs[rows])
            corner = threat.project(part.x + threat.eps * threat.direction(trial), part.x, part.mask)
            logits = target.logits(corner, part.mask)
            values = margin(logits, part.y)
            better = values > best[rows]
            signs[rows[better]] = trial[better]
            best[rows[better]] = values[better]
            rows = rows[~target.broken(logits, part.y)]
            if not len(rows):
                break
        return x + threat.eps * threat.direction(signs)
