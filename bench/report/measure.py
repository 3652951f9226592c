"""An accuracy that rows are ranked or compared by, as a weighted mean over the test examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.records.record import Evaluation, Record
from bench.records.scores import class_groups, ranked_attacks
from bench.report.row import Row, has
from bench.report.significance import Difference

WORST_CASE = "worst_case"
_Shares = NDArray[np.float64]


@dataclass(frozen=True)
class Measure:
    column: str
    """`natural`, an attack, or the worst case over the attacks that count for a rank."""
    by_class: bool = False
    """Whether it is the mean over classes, and not over examples."""
    group: str | None = None

    def covers(self, row: Row) -> bool:
        if self.group and not row.stat("groups", self.group, "natural"):
            return False
        if self.column == WORST_CASE:
            return not row.missing and all(ranked_attacks(record) for record in row.records)
        return self.column == "natural" or all(has(record, self.column) for record in row.records)

    def mean(self, row: Row, seeds: Sequence[int]) -> float:
        hits, weights = self._over(row, seeds)
        # Rounding makes equal counts equal, whatever the order in which they were summed.
        return round(fmean(map(np.dot, hits, weights)), 12)

    def difference(self, row: Row, other: Row) -> Difference | None:
        """None unless both have this measure, on the same examples, for some seed.

        A seed draws the clients, so seeds that only one row has would pass their luck off as the method's.
        """
        seeds = shared_seeds([row, other])
        if not (seeds and self.covers(row) and self.covers(other)):
            return None
        if len(fixed_sets(row, self.column) | fixed_sets(other, self.column)) > 1:
            return None
        hits, weights = self._over(row, seeds)
        other_hits, _ = self._over(other, seeds)
        gaps = [np.subtract(*pair, dtype=float) for pair in zip(hits, other_hits, strict=True)]
        return Difference.of(gaps, weights)

    def _over(self, row: Row, seeds: Sequence[int]) -> tuple[list[NDArray[Any]], list[_Shares]]:
        """For each seed, how right each example is, and its weight."""
        hits: list[NDArray[Any]] = []
        weights = []
        for record in row.records:
            if record.seed not in seeds:
                continue
            if paired := record.evaluation.paired.get(self.column):
                # Rows made from one original count as one example.
                _, originals, sizes = np.unique(paired.sources, return_inverse=True, return_counts=True)
                hits.append(np.bincount(originals, paired.right) / sizes)
                weights.append(sizes / sizes.sum())
            else:
                hits.append(self._right(record))
                weights.append(self._weights(record.evaluation))
        return hits, weights

    def _weights(self, evaluation: Evaluation) -> _Shares:
        labels = evaluation.labels
        weights = 1 / np.bincount(labels)[labels] if self.by_class else np.ones(len(labels))
        if self.group:
            weights *= np.isin(labels, class_groups(evaluation.train_counts)[self.group])
        weights /= weights.sum()
        return weights

    def _right(self, record: Record) -> NDArray[np.bool_]:
        if self.column == "natural":
            return record.evaluation.clean
        attacks = ranked_attacks(record) if self.column == WORST_CASE else [self.column]
        right: NDArray[np.bool_] = np.logical_and.reduce([record.evaluation.robust(name) for name in attacks])
        return right


def shared_seeds(rows: Sequence[Row]) -> list[int]:
    return sorted(set.intersection(*(set(row.seeds) for row in rows))) if rows else []


def fixed_sets(row: Row, attack: str) -> set[tuple[str, int]]:
    """Which copies of a fixed adversarial test set its seeds met. The protocol does not hash those."""
    sets = [record.evaluation.paired.get(attack) for record in row.records]
    return {(each.data_hash, len(each.right)) for each in sets if each}
