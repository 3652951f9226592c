"""A board: the rows of one protocol, with a ranking for each threat."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bench.records.record import Record
from bench.report.row import Key, Row, assignments, group_rows, has, label_rows
from bench.report.significance import LEVEL, paired_p_value
from bench.settings import TUNABLE, Settings
from bench.suites.suite import PROFILES

WORST_CASE = "worst_case"
Kind = Literal["norm", "text", "paired"]
_BySeed = dict[int, NDArray[Any]]
_COLUMN_ORDER = ("fgsm", "cw", "pgd", "aa")


@dataclass(frozen=True)
class Place:
    row: Row
    rank: int | None = None
    p_above: float | None = None
    """The paired test against the row ranked just above."""
    p_best: float | None = None
    overtakes: Row | None = None
    """The row ranked just above, if this one beats it on the seeds that they share."""

    @property
    def tied(self) -> bool:
        return self.p_above is not None and self.p_above >= LEVEL


@dataclass(eq=False)
class Board:
    rows: list[Row]
    title: str = ""

    @property
    def first(self) -> Record:
        return self.rows[0].first

    @property
    def never_ranked(self) -> str | None:
        if self.first.profile == "smoke":
            return "The smoke profile only tests the code, so its rows are not ranked."
        if self.first.settings.split == "validation":
            return "These are results on the validation split, for tuning, so they are not ranked."
        return None

    @cached_property
    def attacks(self) -> dict[str, Kind]:
        """The protocol's attacks and any other that a row has, in the papers' order."""
        kinds: dict[str, Kind] = {name: _expected_kind(name) for name in self.first.settings.attacks}
        for evaluation in (record.evaluation for row in self.rows for record in row.records):
            kinds |= {name: verdicts.threat for name, verdicts in evaluation.attacks.items()}
            kinds |= dict.fromkeys(evaluation.paired, "paired")
        return {name: kinds[name] for name in sorted(kinds, key=_column_order)}

    @cached_property
    def rankings(self) -> dict[str, list[Place]]:
        """Attacks within ε share the worst case. Each attack on the text itself is another threat."""
        names = [name for name, kind in self.attacks.items() if kind != "norm"]
        if "norm" in self.attacks.values():
            names.insert(0, WORST_CASE)
        return {name: self._rank(name) for name in names}

    def key(self, column: str) -> Key:
        """Where a row's scores keep the accuracy of a column."""
        if column not in self.attacks:
            return (column,)
        return ("paired", column, "accuracy") if self.attacks[column] == "paired" else ("attacks", column)

    def as_json(self) -> list[dict[str, Any]]:
        places = {name: {place.row: place for place in ranking} for name, ranking in self.rankings.items()}
        rows = []
        for row, main in next(iter(places.values())).items():
            rankings = {
                name: {"rank": each[row].rank, "p_above": each[row].p_above, "p_best": each[row].p_best}
                for name, each in places.items()
            }
            rows.append({**row.as_json(), "rank": main.rank, "rankings": rankings})
        return rows

    def _rank(self, column: str) -> list[Place]:
        values = {row: stat.mean for row in self.rows if (stat := row.stat(*self.key(column)))}
        # Rounding makes equal counts equal, whatever the order in which their seeds were summed.
        values = {row: round(value, 12) for row, value in values.items()}
        order = sorted(self.rows, key=lambda row: (-values.get(row, -1), row.label, row.shipped))
        ranked = [] if self.never_ranked else [row for row in order if row in values and not row.missing]
        if self.attacks.get(column) == "paired":
            ranked = _on_one_test_set(ranked, column)
        verdicts = [self._verdicts(row, column) for row in ranked]
        places = [Place(row, 1) for row in ranked[:1]]
        for i, row in enumerate(ranked[1:], 1):
            rank = places[-1].rank if values[row] == values[ranked[i - 1]] else i + 1
            above, best = (_on_shared_seeds(verdicts[i], verdicts[other]) for other in (i - 1, 0))
            overtakes = ranked[i - 1] if round((above[0] - above[1]).mean(), 12) > 0 else None
            places.append(Place(row, rank, paired_p_value(*above), paired_p_value(*best), overtakes))
        placed = set(ranked)
        return places + [Place(row) for row in order if row not in placed]

    def _verdicts(self, row: Row, column: str) -> _BySeed:
        evaluations = [record.evaluation for record in row.records]
        seeds: list[Any]
        if column == WORST_CASE:
            seeds = [each.worst_case() for each in evaluations]
        elif self.attacks[column] == "paired":
            # Rows made from one original count as one example.
            sets = [each.paired[column] for each in evaluations]
            seeds = [np.bincount(each.sources, each.right, len(each.right)) for each in sets]
        else:
            seeds = [each.robust(column) for each in evaluations]
        return dict(zip(row.seeds, seeds, strict=True))


def make_boards(records: Iterable[Record], shipped: Iterable[Record] = ()) -> list[Board]:
    """A board for each protocol of `records`, with the shipped rows of that protocol."""
    own = group_rows(records)
    groups = defaultdict(list)
    for row in own:
        groups[row.protocol, row.examples].append(row)
    for row in group_rows(_not_copies(shipped, own), shipped=True):
        if (row.protocol, row.examples) in groups:
            groups[row.protocol, row.examples].append(row)

    boards = [Board(rows, _title(rows[0])) for rows in groups.values()]
    titles = Counter(board.title for board in boards)
    for board in boards:
        label_rows(board.rows)
        if titles[board.title] > 1:
            board.title += f", protocol {board.rows[0].protocol[:8]}"
    return sorted(boards, key=_board_order)


def _on_shared_seeds(first: _BySeed, second: _BySeed) -> list[NDArray[np.float64]]:
    """Each example's share of seeds on which each row is right. Rows that share no seed keep all of theirs.

    A seed draws the clients, so a method on a lucky one would otherwise beat its own mean.
    """
    shared = sorted(first.keys() & second.keys())
    return [np.mean([verdicts[seed] for seed in shared or verdicts], axis=0) for verdicts in (first, second)]


def _not_copies(shipped: Iterable[Record], own: Sequence[Row]) -> Iterable[Record]:
    twins = {(row.protocol, r.method, r.seed, r.weights_hash): r for row in own for r in row.records}
    for record in shipped:
        twin = twins.get((record.protocol, record.method, record.seed, record.weights_hash))
        if twin is None or any(has(record, name) and not has(twin, name) for name in twin.settings.attacks):
            yield record


def _on_one_test_set(rows: list[Row], attack: str) -> list[Row]:
    """The protocol does not hash a fixed adversarial set, so rank the rows that share the commonest one."""
    sets = {
        row: {
            (each.data_hash, len(each.right)) for each in (r.evaluation.paired[attack] for r in row.records)
        }
        for row in rows
    }
    usual = Counter(each for row in rows for each in sorted(sets[row])).most_common(1)
    return [row for row in rows if sets[row] == {usual[0][0]}]


def _title(row: Row) -> str:
    changes = {k: v for k, v in row.overrides.items() if k in Settings.model_fields and k not in TUNABLE}
    return ", ".join([row.first.suite, f"{row.first.profile} profile", *assignments(changes)])


def _board_order(board: Board) -> tuple[str, int, str]:
    profile = board.first.profile
    return board.first.suite, -PROFILES.index(profile) if profile in PROFILES else 1, board.title


def _expected_kind(name: str) -> Kind:
    """For an attack that the protocol names and no row has."""
    return "paired" if name == "advglue" else "text" if name.startswith("textattack:") else "norm"


def _column_order(name: str) -> tuple[int, int, str]:
    family = name.partition("-")[0]
    return _COLUMN_ORDER.index(family) if family in _COLUMN_ORDER else len(_COLUMN_ORDER), len(name), name
