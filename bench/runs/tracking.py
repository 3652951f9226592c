"""Accuracy under one quick attack, for the training curves and for choosing the best checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from bench._util.seeding import seeded
from bench.core.attack import AnyAttack, Trial
from bench.core.classifier import Classifier
from bench.core.examples import Examples
from bench.core.modality import modality_of
from bench.core.server import Tensors
from bench.data.split import Split
from bench.evaluation.judge import judging
from bench.records.record import Round, Verdicts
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
    model: Classifier, examples: Examples, class_names: list[str], attack: AnyAttack, settings: Settings
) -> Measured:
    """Which of the encoded `examples` the model gets right, before and after the attack."""
    changes = {"attack_misclassified": modality_of(settings).tracks_misclassified, "compile": False}
    settings = settings.model_copy(update=changes)
    clean = []
    parts = []
    with judging(model, examples, settings) as judge:
        for positions in torch.arange(len(examples)).split(_EXAMPLES_AT_ONCE):
            right = judge.right(model.batch(examples[positions]), positions)
            trial = Trial(examples[positions], right, positions, settings, class_names)
            clean.append(right.numpy())
            parts.append(Verdicts.model_validate(attack.judged_by(judge, trial)))
    verdicts = Verdicts.joined(parts)
    return Measured(np.concatenate(clean), verdicts.right, verdicts.misclassified_attacked)


class Tracker:
    def __init__(
        self, model: Classifier, split: Split, attack: AnyAttack, settings: Settings, seed: int
    ) -> None:
        assert split.tracked
        self.model = model
        self.examples = model.encode(split.tracked.examples)
        self.kind = split.tracked.kind
        self.class_names = split.class_names
        self.attack = attack
        self.settings = settings.model_copy(update={"attack_eps": None})
        self.seed = seed

    def is_due(self, round_number: int) -> bool:
        return round_number % (self.settings.track_every or 1) == 0

    def track(self, weights: Tensors, entry: Round) -> None:
        """Writes the accuracies of these weights into `entry`."""
        self.model.load_shared(weights)
        with seeded(self.seed, "track", entry.round):
            result = measure(self.model, self.examples, self.class_names, self.attack, self.settings)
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
