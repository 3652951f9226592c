"""Accuracy under one quick attack, for the training curves and for choosing the best checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from bench._util.seeding import seeded
from bench.core.attack import Attack
from bench.core.classifier import Classifier
from bench.core.examples import Examples
from bench.data.split import Tracked
from bench.evaluation.judge import Judge, untouched
from bench.records.record import Round
from bench.settings import Settings

_EXAMPLES_AT_ONCE = 200


@dataclass(frozen=True)
class Measured:
    clean: NDArray[np.bool_]
    attacked: NDArray[np.bool_]
    misclassified_attacked: bool

    @property
    def robust(self) -> NDArray[np.bool_]:
        return self.clean & self.attacked


def measure(
    model: Classifier, examples: Examples, attack: Attack, settings: Settings, eps: float
) -> Measured:
    """Which of the encoded `examples` the model gets right, before and after the attack."""
    clean, attacked = [], []
    with untouched(model):
        judge = Judge(model, model.threat(settings.norm, eps, settings.eps_unit), examples)
        for positions in torch.arange(len(examples)).split(_EXAMPLES_AT_ONCE):
            batch = model.batch(examples[positions])
            right = judge.right(batch, positions)
            verdicts, _ = judge.attack(
                attack, batch, right, positions, misclassified=settings.modality == "text"
            )
            clean.append(right.numpy())
            attacked.append(verdicts.right)
    return Measured(np.concatenate(clean), np.concatenate(attacked), verdicts.misclassified_attacked)


class Tracker:
    def __init__(
        self, model: Classifier, tracked: Tracked, attack: Attack, settings: Settings, seed: int
    ) -> None:
        self.model = model
        self.examples = model.encode(tracked.examples)
        self.kind = tracked.kind
        self.attack = attack
        self.settings = settings
        self.seed = seed

    def is_due(self, round_number: int) -> bool:
        return round_number % (self.settings.track_every or 1) == 0

    def track(self, entry: Round) -> None:
        """Writes the model's accuracies into `entry`."""
        with seeded(self.seed, "track", entry.round):
            result = measure(self.model, self.examples, self.attack, self.settings, self.settings.eps)
        entry.natural = float(result.clean.mean())
        entry.robust = float(result.robust.mean())
        entry.attacked = float(result.attacked.mean()) if result.misclassified_attacked else None
        entry.tracked_on = self.kind
        entry.tracked_size = len(self.examples)


def best_round(history: Sequence[Round]) -> int | None:
    """The tracked round with the highest robust accuracy. Natural accuracy breaks a tie, and then the later wins.

    There is none unless every tracked round was measured on validation examples.
    """
    tracked = [entry for entry in history if entry.robust is not None]
    if not tracked or any(entry.tracked_on != "validation" for entry in tracked):
        return None
    return max(tracked, key=lambda entry: (entry.robust, entry.natural, entry.round)).round
