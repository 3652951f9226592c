"""The numbers that follow from an evaluation's verdicts. Nothing here imports torch."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from bench.records.record import Evaluation, Paired, Record
from bench.settings import Settings

GROUPS = ("majority", "medium", "minority")
# CIFAR100-LT has 31 classes above 150 training examples and 39 below 45; other data sets take its shares.
_GROUP_ENDS = (0.31, 0.61, 1.0)
ROBUST_AVG_COLUMNS = ("fgsm", "cw", "pgd-20", "aa")
_BALANCED_RATIO = 1.2
_WITH_SQUARE = ("square", "aa")
_CLUSTERS_FOR_A_VARIANCE = 20
_Z = NormalDist().inv_cdf(0.975)

Interval = tuple[float, float]


class PairedScores(BaseModel):
    n: int
    accuracy: float
    accuracy_interval: Interval
    clean_right: int
    """B_c: the rows whose clean original the model gets right."""
    asr: float | None
    asr_interval: Interval | None
    by_kind: dict[str, "PairedScores"] = {}


class Scores(BaseModel):
    """Accuracies are fractions. A column is `natural`, an attack's name or `worst_case`."""

    n: int
    natural: float
    attacks: dict[str, float]
    """Right on the clean input and under the attack."""
    worst_case: float | None
    robust_avg: float | None
    """The mean of FGSM, CW, PGD-20 and AutoAttack; None unless all four were run."""
    attacked: dict[str, float]
    """Right on the attacked input alone, as the fedEAT paper measures."""
    asr: dict[str, float | None]
    intervals: dict[str, Interval]
    groups: dict[str, dict[str, float]]
    group_intervals: dict[str, dict[str, Interval]]
    per_class: dict[str, list[float | None]]
    worst_class: dict[str, tuple[str, float]]
    paired: dict[str, PairedScores]
    flags: list[str]


def wilson(successes: float, n: float) -> Interval:
    """Wilson's 95% interval, which stays inside [0, 1] and is not empty at 0 or n."""
    centre = (successes + _Z**2 / 2) / (n + _Z**2)
    half = _Z * math.sqrt(successes * (n - successes) / n + _Z**2 / 4) / (n + _Z**2)
    return (0.0 if successes == 0 else centre - half, 1.0 if successes == n else centre + half)


def clustered_wilson(hits: NDArray[np.bool_], clusters: NDArray[np.int64]) -> Interval:
    """Wilson's interval at the number of independent rows that would give the clusters' jackknife variance.

    Where that variance cannot be estimated, the rows of a cluster are taken to agree.
    """
    _, members, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    n, count, share = len(hits), len(sizes), float(hits.mean())
    effective = n**2 / float(np.square(sizes).sum())
    if count >= _CLUSTERS_FOR_A_VARIANCE and 0 < share < 1:
        without_each = (hits.sum() - np.bincount(members, hits)) / (n - sizes)
        variance = (count - 1) * float(without_each.var())
        effective = max(effective, n if variance == 0 else min(n, share * (1 - share) / variance))
    return wilson(share * effective, effective)


def is_balanced(counts: Sequence[int]) -> bool:
    return max(counts) <= max(_BALANCED_RATIO * min(counts), min(counts) + 1)


def has_balanced_classes(evaluation: Evaluation) -> bool:
    """Among the classes that are tested."""
    totals = np.bincount(evaluation.labels)
    return is_balanced(totals[totals > 0].tolist())


def beats_a_constant(evaluation: Evaluation) -> bool:
    """Whether the 95% interval of the natural accuracy, as a mean over classes, lies above a constant's.

    Whatever the sizes of C classes, a model that ignores its input gets 1 / C.
    """
    totals = np.bincount(evaluation.labels)
    tested = totals > 0
    shares = np.bincount(evaluation.labels, evaluation.clean)[tested] / totals[tested]
    variance = float((shares * (1 - shares) / totals[tested]).sum())
    return math.fsum(shares) - _Z * math.sqrt(variance) > 1


def ranked_attacks(record: Record) -> list[str]:
    """The protocol's attacks within ε and, if it has any, the audit's. An extra attack must not move a rank."""
    names = [name for name in record.evaluation.norm_attacks() if name in record.settings.attacks]
    return [*names, *audit_attacks(record.evaluation, record.settings)] if names else []


def audit_attacks(evaluation: Evaluation, settings: Settings) -> list[str]:
    """Format 1 does not say who asked for an attack. There the audit's choice always counts, which errs low.

    It adds `bpda` where Square has run, and otherwise `bpda-square`, at times without a flag.
    """
    if evaluation.called_for is not None:
        return [name for name in evaluation.called_for if name in evaluation.attacks]
    ran = evaluation.attacks.keys()
    if any(name in settings.attacks for name in _WITH_SQUARE):
        if "bpda" in ran:
            return ["bpda"]
        is_masked = any(flag.name == "gradient-masking" for flag in evaluation.flags)
        return ["bpda-square"] if is_masked and "bpda-square" in ran else []
    if "bpda-square" in ran:
        return ["bpda-square"]
    # An extra attack spared the audit its own Square, and so stands in for it.
    stand_ins = [name for name in _WITH_SQUARE if name in ran]
    return ["bpda", stand_ins[0]] if stand_ins and "bpda" in ran else []


def built_in_kind(attack: str) -> Literal["norm", "text", "paired"]:
    """What a built-in attack of this name is, for readers that do not import it."""
    return "paired" if attack == "advglue" else "text" if attack.startswith("textattack:") else "norm"


def class_groups(train_counts: Sequence[int] | None) -> dict[str, list[int]]:
    """The classes of each group, from most training examples to fewest; empty for balanced training data."""
    if not train_counts or is_balanced(train_counts):
        return {}
    order = sorted(range(len(train_counts)), key=lambda label: -train_counts[label])
    ends = [round(share * len(order)) for share in _GROUP_ENDS]
    return {group: order[start:end] for group, start, end in zip(GROUPS, [0, *ends], ends, strict=False)}


def columns(evaluation: Evaluation) -> dict[str, NDArray[np.bool_]]:
    """The per-example verdicts behind each column."""
    verdicts = {"natural": evaluation.clean} | {name: evaluation.robust(name) for name in evaluation.attacks}
    worst = evaluation.worst_case()
    return verdicts if worst is None else verdicts | {"worst_case": worst}


def score(evaluation: Evaluation) -> Scores:
    n, classes = len(evaluation.labels), len(evaluation.class_names)
    totals = np.bincount(evaluation.labels, minlength=classes)
    hits = {
        column: np.bincount(evaluation.labels[right], minlength=classes)
        for column, right in columns(evaluation).items()
    }
    right = {column: int(counts.sum()) for column, counts in hits.items()}
    attacks = {name: right[name] / n for name in evaluation.attacks}
    with np.errstate(invalid="ignore"):
        per_class = {column: counts / totals for column, counts in hits.items()}

    groups: dict[str, dict[str, float]] = {}
    group_intervals: dict[str, dict[str, Interval]] = {}
    for group, members in class_groups(evaluation.train_counts).items():
        size = int(totals[members].sum())
        in_group = {column: int(counts[members].sum()) for column, counts in hits.items()} if size else {}
        groups[group] = {column: count / size for column, count in in_group.items()}
        group_intervals[group] = {column: wilson(count, size) for column, count in in_group.items()}

    has_average = attacks.keys() >= set(ROBUST_AVG_COLUMNS)
    return Scores(
        n=n,
        natural=right["natural"] / n,
        attacks=attacks,
        worst_case=right["worst_case"] / n if "worst_case" in right else None,
        robust_avg=fmean(attacks[name] for name in ROBUST_AVG_COLUMNS) if has_average else None,
        attacked={
            name: float(verdicts.right.mean())
            for name, verdicts in evaluation.attacks.items()
            if verdicts.misclassified_attacked
        },
        asr={name: 1 - right[name] / right["natural"] if right["natural"] else None for name in attacks},
        intervals={column: wilson(count, n) for column, count in right.items()},
        groups=groups,
        group_intervals=group_intervals,
        per_class={
            column: [None if math.isnan(share) else share for share in shares.tolist()]
            for column, shares in per_class.items()
        },
        worst_class={
            column: (evaluation.class_names[int(np.nanargmin(shares))], float(np.nanmin(shares)))
            for column, shares in per_class.items()
        },
        paired={name: _score_paired(paired) for name, paired in evaluation.paired.items()},
        flags=[flag.name for flag in evaluation.flags],
    )


def headline(evaluation: Evaluation) -> dict[str, float]:
    """The numbers that a record spells out."""
    scores = score(evaluation)
    numbers = {"natural": scores.natural, **scores.attacks}
    numbers |= {name: paired.accuracy for name, paired in scores.paired.items()}
    optional = {"worst_case": scores.worst_case, "robust_avg": scores.robust_avg}
    optional |= {f"{name}_asr": paired.asr for name, paired in scores.paired.items()}
    return numbers | {name: value for name, value in optional.items() if value is not None}


def _score_paired(paired: Paired) -> PairedScores:
    def over(rows: NDArray[np.bool_]) -> PairedScores:
        eligible = rows & paired.has_original & paired.original_right
        right, broken = paired.right[rows], ~paired.right[eligible]
        return PairedScores(
            n=len(right),
            accuracy=float(right.mean()),
            accuracy_interval=clustered_wilson(right, paired.sources[rows]),
            clean_right=len(broken),
            asr=float(broken.mean()) if len(broken) else None,
            asr_interval=clustered_wilson(broken, paired.sources[eligible]) if len(broken) else None,
        )

    kinds = np.array(paired.kinds)
    scores = over(np.ones(len(kinds), dtype=bool))
    scores.by_kind = {kind: over(kinds == kind) for kind in sorted(set(paired.kinds))}
    return scores
