"""Signs that a robustness figure should not be taken at face value (after Athalye et al., 2018)."""

import math
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from bench.core.attack import Attack
from bench.core.examples import Batch, Examples
from bench.core.losses import margin
from bench.core.threat import Threat, gradient_of
from bench.evaluation.judge import ATTACK_DRAWS, SCORING_DRAWS, Judge
from bench.plugins.registry import Registry
from bench.records.record import Evaluation, Flag
from bench.records.scores import wilson

# Examples and black-box queries. A language model's pass is dear, and random search does little on embeddings.
_IMAGE_PROBE, _TEXT_PROBE = (32, 128), (12, 8)
_SYMPTOM_SHARE = 0.1


def audit_model(
    judge: Judge, examples: Examples, evaluation: Evaluation, white_box: list[str]
) -> tuple[list[str], bool]:
    """Probes a sample for gradient masking: the symptoms, and whether a black-box attack is called for."""
    size, queries = _IMAGE_PROBE if examples.mask is None else _TEXT_PROBE
    rows = torch.from_numpy(np.flatnonzero(evaluation.clean)[:size])
    if not len(rows):
        return [], False
    batch, symptoms = judge.model.batch(examples[rows]), []

    if _is_many(flat := _flat_examples(judge, batch), len(rows)):
        symptoms.append(f"the gradient is zero on {flat} of {len(rows)} examples")
    unbounded = judge.with_threat(_huge(judge.threat, batch))
    if _is_many(
        left := len(_survivors(unbounded, _attack("cw", steps=50, step_share=0.05), examples, rows)),
        len(rows),
    ):
        symptoms.append(f"{left} of {len(rows)} examples survive a gradient attack that may change anything")
    if white_box and "fgsm" in evaluation.attacks:
        many_steps = min(int(evaluation.robust(name).sum()) for name in white_box)
        if many_steps - evaluation.robust("fgsm").sum() > max(2, 0.01 * len(examples)):
            symptoms.append("one step breaks more examples than many steps do")

    if white_box:
        standing = np.logical_and.reduce([evaluation.robust(name) for name in white_box])
        rows = torch.from_numpy(np.flatnonzero(standing)[:size])
    else:
        rows = _survivors(judge, _attack("cw"), examples, rows)
    # Against random inference, a query attack only finds lucky draws.
    standing_rows = (
        rows if judge.random else _survivors(judge, _attack("square", queries=queries), examples, rows)
    )
    # What a thorough gradient attack breaks as well shows a short attack, and not a hidden gradient.
    broken = len(_survivors(judge, _attack("aa-fast"), examples, rows[~torch.isin(rows, standing_rows)]))
    if _is_many(broken, len(rows)):
        symptoms.append(
            f"a black-box attack breaks {broken} of {len(rows)} examples that gradient attacks do not"
        )
    return symptoms, bool(symptoms or broken)


def audit_verdicts(
    evaluation: Evaluation, predictions: NDArray[np.int64], symptoms: list[str], *, random: bool
) -> list[Flag]:
    found: dict[str, str] = {}
    natural, n = float(evaluation.clean.mean()), len(evaluation.clean)
    # A model with one answer has no gradient to hide.
    if symptoms and len(np.unique(predictions)) > 1:
        found["gradient-masking"] = (
            f"Gradient attacks overstate this model's robustness: {'; '.join(symptoms)}."
        )
    if random:
        found["random-inference"] = (
            f"The model answers the same input differently. Attacks average {ATTACK_DRAWS} draws, and "
            f"accuracies are those of one query, estimated over {SCORING_DRAWS} draws."
        )
    for name, verdicts in evaluation.attacks.items():
        if verdicts.misclassified_attacked and verdicts.right.mean() > natural and not random:
            found["label-leaking"] = (
                f"The model is right more often under {name} ({verdicts.right.mean():.1%}) than on clean inputs "
                f"({natural:.1%}): it reads the label from the perturbation."
            )
            break
    used, present = _classes_covering(predictions), _classes_covering(evaluation.labels)
    if 2 * used <= present:
        found["class-collapse"] = (
            f"95% of the predictions fall on {used} of the {len(evaluation.class_names)} classes."
        )
    low, high = wilson(int(evaluation.clean.sum()), n)
    guessing = float(
        (np.bincount(predictions, minlength=len(evaluation.class_names))[evaluation.labels] / n).mean()
    )
    if high < 0.5 / len(evaluation.class_names):
        found["below-chance"] = f"Accuracy is {natural:.1%}, far below chance. Check the order of the labels."
    elif low <= guessing and natural < guessing + 0.1 and present > 1 and "class-collapse" not in found:
        found["at-chance"] = (
            f"Accuracy is {natural:.1%}, and the same answers in a random order get {guessing:.1%}."
        )
    pgd = [float(evaluation.robust(name).mean()) for name in evaluation.attacks if name.startswith("pgd-")]
    if pgd and (worst := evaluation.worst_case()) is not None and _is_large_gap(min(pgd), worst.mean(), n):
        found["pgd-gap"] = f"PGD leaves {min(pgd):.1%}, but only {worst.mean():.1%} survive every attack."
    return [Flag(name=name, detail=detail) for name, detail in found.items()]


def _attack(name: str, **fields: Any) -> Attack:
    return cast("Attack", replace(Registry().attack(name), **fields))


def _is_many(count: int, among: int) -> bool:
    return count >= max(2, _SYMPTOM_SHARE * among)


def _is_large_gap(pgd: float, worst: float, n: int) -> bool:
    """A quarter of PGD's figure, held between 5 and 12 points. Sound models lose less to stronger attacks."""
    return pgd - worst > max(min(max(pgd / 4, 0.05), 0.12), 2 / n)


def _flat_examples(judge: Judge, batch: Batch) -> int:
    def count(part: slice) -> int:
        piece = batch[part]
        gradient, _ = gradient_of(lambda x, _: margin(judge.model(x, piece.mask), piece.y), piece.x, part)
        return int((gradient.nan_to_num(0.0).flatten(1) == 0).all(1).sum())

    return sum(judge.slicer.map(count, len(batch)))


def _survivors(judge: Judge, attack: Attack, examples: Examples, rows: torch.Tensor) -> torch.Tensor:
    if not len(rows):
        return rows
    clean = torch.ones(len(rows), dtype=torch.bool)
    verdicts, _ = judge.attack(attack, judge.model.batch(examples[rows]), clean, rows)
    return rows[torch.from_numpy(verdicts.right)]


def _huge(threat: Threat, batch: Batch) -> Threat:
    """A ball that holds every input of the box or, without one, embeddings several times the usual size."""
    spread = threat.box[1] - threat.box[0] if threat.box else 4 * math.sqrt(float(batch.x.square().mean()))
    return replace(threat, norm="linf", eps=spread)


def _classes_covering(labels: NDArray[np.int64], share: float = 0.95) -> int:
    return int(np.searchsorted(np.sort(np.bincount(labels))[::-1].cumsum(), share * len(labels))) + 1
