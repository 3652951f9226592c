"""Whether two rows can be told apart on the same test examples."""

import math

import numpy as np
from numpy.typing import NDArray

LEVEL = 0.05


def paired_p_value(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """Two-sided, for each example's share of seeds on which it is right.

    The null hypothesis is that each example's difference is as likely to have either sign. With differences
    of one size, as one seed gives, this is McNemar's exact test; otherwise its normal approximation.
    """
    differences = first - second
    differences = differences[np.abs(differences) > 1e-9]
    if not len(differences):
        return 1.0
    if np.ptp(np.abs(differences)) < 1e-9:
        wins = int((differences > 0).sum())
        p = 2 * _fair_coin_tail(min(wins, len(differences) - wins), len(differences))
    else:
        corrected = max(0, abs(differences.sum()) - np.abs(differences).min())  # For continuity.
        p = math.erfc(corrected / math.sqrt(2 * np.square(differences).sum()))
    # Rounded, so that committed reports do not depend on a machine's last digit.
    return float(f"{min(1.0, p):.6g}")


def _fair_coin_tail(heads: int, tosses: int) -> float:
    steps = np.arange(1, heads + 1)
    log_binomials = np.concatenate([[0.0], np.cumsum(np.log((tosses - steps + 1) / steps))])
    return float(np.exp(log_binomials - tosses * math.log(2)).sum())
