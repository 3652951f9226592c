"""Whether two methods differ by more than the luck of training and the choice of test examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bench.records.scores import Interval

LEVEL = 0.05
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Difference:
    """One row less another, on the seeds that both have.

    Seeds and examples are crossed random effects, as readers and cases are in Obuchowski and Rockette (1995).
    """

    by_seed: list[float]
    seed_variance: float
    """Of the mean, if the seeds were drawn again."""
    shared_variance: float
    """What drawing the examples again adds to that: the part that all seeds have in common."""
    example_variance: float
    """Of the mean, if only the examples were drawn again."""

    @classmethod
    def of(cls, gaps: Sequence[NDArray[np.float64]], weights: Sequence[NDArray[np.float64]]) -> Self:
        """For each seed: the difference on each example, and the examples' weights, which sum to 1."""
        seeds = len(gaps)
        by_seed = [float(gap @ weight) for gap, weight in zip(gaps, weights, strict=True)]
        if seeds == 1:
            return cls(by_seed, math.inf, 0, 0)
        within_seeds = 0.0
        summed = np.zeros(len(gaps[0]))
        for gap, weight, mean in zip(gaps, weights, by_seed, strict=True):
            deviations = (gap - mean) * weight
            within_seeds += float(deviations @ deviations)
            summed += deviations
        in_all = float(summed @ summed)
        covariance = (in_all - within_seeds) / (seeds * (seeds - 1))
        return cls(by_seed, float(np.var(by_seed, ddof=1)) / seeds, max(0, covariance), in_all / seeds**2)

    @property
    def mean(self) -> float:
        return round(math.fsum(self.by_seed) / len(self.by_seed), 12)

    @property
    def p_value(self) -> float | None:
        """Two-sided. None for one seed, which cannot show the luck of training."""
        if len(self.by_seed) == 1:
            return None
        return _portable(self._chance_of(abs(self.mean)))

    @property
    def interval(self) -> Interval | None:
        """The differences that the test does not reject."""
        if len(self.by_seed) == 1:
            return None
        inside = 0.0
        outside = 20 * math.sqrt(self.seed_variance + self.example_variance)  # t is at most 12.7.
        for _ in range(30):
            middle = (inside + outside) / 2
            if self._chance_of(middle) < LEVEL:
                outside = middle
            else:
                inside = middle
        return _portable(self.mean - outside), _portable(self.mean + outside)

    def _chance_of(self, distance: float) -> float:
        """That luck alone moves the mean this far.

        The seeds give Student's t and the examples a normal, and their sum has the Behrens–Fisher distribution.
        Pooled degrees of freedom would claim too much from two or three seeds.
        """
        if distance == 0:
            return 1.0
        chance = 0.0
        for ratio, share in _variance_ratios(len(self.by_seed) - 1):
            chance += share * _normal_tails(distance, self.seed_variance / ratio + self.shared_variance)
        # Counts over a few seeds can agree by chance, so the examples alone must bear the difference out too.
        return max(chance, _normal_tails(distance, self.example_variance))


def _normal_tails(distance: float, variance: float) -> float:
    return math.erfc(distance / math.sqrt(2 * variance + _ROUNDING**2))


@cache
def _variance_ratios(degrees: int) -> list[tuple[float, float]]:
    """Values of an estimated variance over the true one, χ² / degrees, each with its probability."""
    logs = np.linspace(-40, 5, 200) / math.sqrt(degrees)
    density = np.exp(degrees / 2 * (logs - np.expm1(logs)))
    return list(zip(np.exp(logs).tolist(), (density / density.sum()).tolist(), strict=True))


def _portable(value: float) -> float:
    """Rounded, so that committed reports do not depend on a machine's last digit."""
    return float(f"{value:.4g}")
