"""Choosing examples by label: the long tail, and balanced or stratified subsets."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bench.errors import BenchError

Indices = NDArray[np.int64]


def rows_by_class(labels: Indices, classes: int, rng: np.random.Generator) -> list[Indices]:
    """Each class's rows, shuffled."""
    shuffled = rng.permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    return np.split(grouped, np.cumsum(np.bincount(labels, minlength=classes))[:-1])


def long_tail_counts(head_size: int, rho: float, order: Sequence[int]) -> list[int]:
    """floor(n_max · ρ^(−rank / (C − 1))) for each class, where `order` lists the classes by rank."""
    if sorted(order) != list(range(len(order))):
        raise BenchError(f"class_order must list each class from 0 once, but it is {list(order)}.")
    counts = [0] * len(order)
    for rank, label in enumerate(order):
        # The nudge keeps an exact quotient, such as 49 / 49, from rounding down.
        counts[label] = int(head_size * rho ** (-rank / (len(order) - 1)) + 1e-9)
    return counts


def interleave(groups: Sequence[Indices], *, balanced: bool) -> Indices:
    """Orders rows so that every prefix has equal classes as far as they last, or else their proportions."""
    positions = [
        np.arange(len(rows)) if balanced else np.arange(0.5, len(rows)) / len(rows) for rows in groups
    ]
    return np.concatenate(groups)[np.argsort(np.concatenate(positions), kind="stable")]
