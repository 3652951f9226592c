"""The audit's findings, in plain words."""

import numpy as np
from numpy.typing import NDArray

from bench.evaluation.judge import ATTACK_DRAWS, SCORING_DRAWS
from bench.records.record import Evaluation, Flag
from bench.records.scores import wilson


def find_flags(
    evaluation: Evaluation, predictions: NDArray[np.int64], symptoms: list[str], *, random: bool
) -> list[Flag]:
    found: dict[str, str | None] = {}
    if symptoms and len(np.unique(predictions)) > 1:  # A model with one answer has no gradient to hide.
        found["gradient-masking"] = (
            f"Gradient attacks overstate this model's robustness: {'; '.join(symptoms)}."
        )
    if random:
        found["random-inference"] = (
            f"The model answers the same input differently. Attacks average {ATTACK_DRAWS} draws, and "
            f"accuracies are those of one query, estimated over {SCORING_DRAWS} draws."
        )
    else:
        found["label-leaking"] = _label_leaking(evaluation)
    found |= _poor_predictions(evaluation, predictions)
    found["pgd-gap"] = _pgd_gap(evaluation)
    idle = [name for name, verdicts in evaluation.attacks.items() if verdicts.idle]
    if idle and evaluation.clean.any():
        found["idle-attack"] = f"{', '.join(idle)} changed no text, so the accuracy under it says nothing."
    return [Flag(name=name, detail=detail) for name, detail in found.items() if detail]


def _label_leaking(evaluation: Evaluation) -> str | None:
    natural = evaluation.clean.mean()
    for name, verdicts in evaluation.attacks.items():
        attacked = verdicts.right.mean()
        if verdicts.misclassified_attacked and attacked > natural:
            return (
                f"The model is right more often under {name} ({attacked:.1%}) than on clean inputs "
                f"({natural:.1%}): it reads the label from the perturbation."
            )
    return None


def _poor_predictions(evaluation: Evaluation, predictions: NDArray[np.int64]) -> dict[str, str]:
    classes = len(evaluation.class_names)
    n = len(evaluation.clean)
    found = {}
    used = _classes_covering(predictions)
    present = _classes_covering(evaluation.labels)
    if 2 * used <= present:
        found["class-collapse"] = f"95% of the predictions fall on {used} of the {classes} classes."

    natural = evaluation.clean.mean()
    low, high = wilson(int(evaluation.clean.sum()), n)
    shares = np.bincount(predictions, minlength=classes) / n
    guessing = shares[evaluation.labels].mean()
    if high < 0.5 / classes:
        found["below-chance"] = f"Accuracy is {natural:.1%}, far below chance. Check the order of the labels."
    elif low <= guessing and natural < guessing + 0.1 and present > 1 and not found:
        found["at-chance"] = (
            f"Accuracy is {natural:.1%}, and the same answers in a random order get {guessing:.1%}."
        )
    return found


def _pgd_gap(evaluation: Evaluation) -> str | None:
    """This is about the column that papers print, so it goes by the attack's name."""
    pgd = [evaluation.robust(name).mean() for name in evaluation.attacks if name.startswith("pgd-")]
    worst = evaluation.worst_case()
    if not pgd or worst is None or not _is_large_gap(min(pgd), worst.mean(), len(worst)):
        return None
    return f"PGD leaves {min(pgd):.1%}, but only {worst.mean():.1%} survive every attack."


def _is_large_gap(pgd: float, worst: float, n: int) -> bool:
    """A quarter of PGD's figure, held between 5 and 12 points. Sound models lose less to stronger attacks."""
    return pgd - worst > max(min(max(pgd / 4, 0.05), 0.12), 2 / n)


def _classes_covering(labels: NDArray[np.int64], share: float = 0.95) -> int:
    largest_first = np.sort(np.bincount(labels))[::-1]
    return int(np.searchsorted(largest_first.cumsum(), share * len(labels))) + 1
