"""Probing a model for gradients that hide its weakness (after Athalye et al., 2018)."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.core.attack import AnyAttack, Trial
from bench.core.examples import Batch
from bench.core.losses import margin
from bench.core.modality import modality_of
from bench.core.threat import Threat, gradient_of
from bench.errors import BenchError
from bench.evaluation.judge import Judge
from bench.plugins.registry import Registry
from bench.records.record import Evaluation

_SYMPTOM_SHARE = 0.1


@dataclass
class Audit:
    """`probe` fills in the `symptoms`."""

    judge: Judge
    trial: Trial
    """Of the whole test set."""
    evaluation: Evaluation
    predictions: NDArray[np.int64]
    given: Mapping[str, AnyAttack]
    """The command's attacks. The evaluation may hold others, from earlier commands."""
    symptoms: list[str] = field(default_factory=list)
    _registry: Registry = field(default_factory=Registry)

    def probe(self) -> AnyAttack | None:
        """Looks for gradient masking in a sample, and returns the attack that it calls for, if any."""
        if self.judge.model.unattackable:
            return None
        cheap = modality_of(self.trial.settings).cheap_passes
        ran = self._attacks_that_ran()
        if not self._is_suspect(ran, cheap) or not self.evaluation.norm_attacks():
            return None
        # A model with one answer is suspect for that alone, and random search on a dear one takes hours.
        spare_queries = len(np.unique(self.predictions)) == 1 and not cheap
        has_black_box = any(attack.black_box for attack in ran.values())
        return self._registry.in_role("remedy with gradients" if spare_queries or has_black_box else "remedy")

    def _attacks_that_ran(self) -> dict[str, AnyAttack]:
        """Only the protocol's, if it has any, since an extra attack must not change what decides a rank."""
        names = [name for name in self.evaluation.norm_attacks() if name in self.trial.settings.attacks]
        ran = {}
        for name in names or self.evaluation.attacks.keys() - set(self.evaluation.called_for or ()):
            with suppress(BenchError):  # It came from a plug-in that this command lacks.
                ran[name] = self.given.get(name) or self._registry.attack(name)
        return ran

    def _is_suspect(self, ran: Mapping[str, AnyAttack], cheap: bool) -> bool:
        evaluation = self.evaluation
        size = 32 if cheap else 12
        rows = torch.from_numpy(np.flatnonzero(evaluation.clean)[:size])
        if not len(rows):
            return False
        batch = self.judge.model.batch(self.trial.examples[rows])

        flat = _flat_examples(self.judge, batch)
        if _is_many(flat, len(rows)):
            self.symptoms.append(f"the gradient is zero on {flat} of {len(rows)} examples")

        unbounded = self.judge.with_threat(_huge(self.judge.threat, batch))
        left = len(self._survivors("far-reaching", rows, unbounded))
        if _is_many(left, len(rows)):
            self.symptoms.append(
                f"{left} of {len(rows)} examples survive a gradient attack that may change anything"
            )

        many_steps = [evaluation.robust(name) for name in ran if ran[name].gradients_only]
        one_step = [evaluation.robust(name) for name in ran if ran[name].single_step]
        if many_steps and one_step:
            excess = np.sum(many_steps, 1).min() - np.sum(one_step, 1).min()
            if excess > max(2, 0.01 * len(evaluation.clean)):
                self.symptoms.append("one step breaks more examples than many steps do")

        if many_steps:
            rows = torch.from_numpy(np.flatnonzero(np.logical_and.reduce(many_steps))[:size])
        else:
            rows = self._survivors("quick gradients", rows)
        standing = rows
        if not self.judge.random:  # Against random inference, a query attack only finds lucky draws.
            standing = self._survivors("many queries" if cheap else "few queries", rows)
        # What a thorough gradient attack breaks as well shows a short attack, and not a hidden gradient.
        broken = len(self._survivors("thorough gradients", rows[~torch.isin(rows, standing)]))
        if _is_many(broken, len(rows)):
            self.symptoms.append(
                f"a black-box attack breaks {broken} of {len(rows)} examples that gradient attacks do not"
            )
        return bool(self.symptoms or broken)

    def _survivors(self, role: str, rows: Tensor, judge: Judge | None = None) -> Tensor:
        if not len(rows):
            return rows
        verdicts = self._registry.in_role(role).judged_by(judge or self.judge, self.trial[rows])
        return rows[torch.from_numpy(verdicts.right)]


def _is_many(count: int, among: int) -> bool:
    return count >= max(2, _SYMPTOM_SHARE * among)


def _flat_examples(judge: Judge, batch: Batch) -> int:
    def count(part: slice) -> int:
        piece = batch[part]
        gradient, _ = gradient_of(lambda x, _: margin(judge.model(x, piece.mask), piece.y), piece.x, part)
        return int((gradient.nan_to_num(0.0).flatten(1) == 0).all(1).sum())

    return sum(judge.slicer.map(count, len(batch)))


def _huge(threat: Threat, batch: Batch) -> Threat:
    """A ball that holds every input of the box or, without one, embeddings several times the usual size."""
    spread = threat.box[1] - threat.box[0] if threat.box else 4 * math.sqrt(float(batch.x.square().mean()))
    return Threat("linf", spread, threat.box, threat.per_token)
