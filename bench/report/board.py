"""A board: the rows of one protocol, with a ranking for each threat."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from bench.records.record import Record
from bench.records.scores import built_in_kind, has_balanced_classes
from bench.report.measure import WORST_CASE, Measure
from bench.report.ranking import Place, rank
from bench.report.row import Key, Row, assignments, group_rows, has, label_rows
from bench.settings import TUNABLE, Settings
from bench.suites.suite import PROFILES

Kind = Literal["norm", "text", "paired"]
_COLUMN_ORDER = ("fgsm", "cw", "pgd", "aa")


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
        kinds: dict[str, Kind] = {name: built_in_kind(name) for name in self.first.settings.attacks}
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
        # The first is the main ranking, which an extra attack on one row must not replace.
        required = {name if name in names else WORST_CASE for name in self.first.settings.attacks}
        names.sort(key=lambda name: name not in required)
        return {name: self._rank(name) for name in names}

    def measure(self, column: str) -> Measure:
        """What a ranking goes by. A record has no labels for a fixed adversarial test set."""
        is_paired = self.attacks.get(column) == "paired"
        return Measure(column, by_class=not is_paired and not has_balanced_classes(self.first.evaluation))

    def key(self, column: str) -> Key:
        """Where a row's scores keep the accuracy of a column."""
        if column not in self.attacks:
            return (column,)
        return ("paired", column, "accuracy") if self.attacks[column] == "paired" else ("attacks", column)

    def as_json(self) -> list[dict[str, Any]]:
        places = {name: {place.row: place for place in ranking} for name, ranking in self.rankings.items()}
        rows = []
        for row, main in next(iter(places.values())).items():
            rankings = {name: _as_json(each[row]) for name, each in places.items()}
            rows.append({**row.as_json(), "rank": main.rank, "rankings": rankings})
        return rows

    def _rank(self, column: str) -> list[Place]:
        values = {row: stat.mean for row in self.rows if (stat := row.stat(*self.key(column)))}
        # Rounding makes equal counts equal, whatever the order in which their seeds were summed.
        values = {row: round(value, 12) for row, value in values.items()}
        order = sorted(self.rows, key=lambda row: (-values.get(row, -1), row.label, row.shipped))
        if self.never_ranked:
            return [Place(row) for row in order]
        return rank(order, self.measure(column))


def make_boards(records: Iterable[Record], shipped: Iterable[Record] = ()) -> list[Board]:
    """A board for each protocol of `records`, with the shipped rows of that protocol."""
    own = group_rows(records)
    groups = defaultdict(list)
    for row in own:
        groups[row.protocol, row.examples].append(row)
    for row in _not_copies(group_rows(shipped, shipped=True), own):
        if (row.protocol, row.examples) in groups:
            groups[row.protocol, row.examples].append(row)

    boards = [Board(rows, _title(rows[0])) for rows in groups.values()]
    titles = Counter(board.title for board in boards)
    for board in boards:
        label_rows(board.rows)
        if titles[board.title] > 1:
            board.title += f", protocol {board.rows[0].protocol[:8]}"
    return sorted(boards, key=_board_order)


def _as_json(place: Place) -> dict[str, Any]:
    return {
        "rank": place.rank,
        "score": place.score,
        "seeds": list(place.seeds),
        "p_above": place.p_above,
        "p_best": place.p_best,
        "obstacle": place.obstacle,
    }


def _not_copies(shipped: Iterable[Row], own: Sequence[Row]) -> Iterable[Row]:
    """A row stays whole, since without the seeds that the user has run it would share none with theirs."""
    twins = {(row.protocol, r.method, r.seed, r.weights_hash): r for row in own for r in row.records}

    def is_copy(row: Row, record: Record) -> bool:
        twin = twins.get((row.protocol, record.method, record.seed, record.weights_hash))
        if twin is None:
            return False
        return all(has(twin, name) for name in twin.settings.attacks if has(record, name))

    for row in shipped:
        if not all(is_copy(row, record) for record in row.records):
            yield row


def _title(row: Row) -> str:
    changes = {k: v for k, v in row.overrides.items() if k in Settings.model_fields and k not in TUNABLE}
    return ", ".join([row.first.suite, f"{row.first.profile} profile", *assignments(changes)])


def _board_order(board: Board) -> tuple[str, int, str]:
    profile = board.first.profile
    return board.first.suite, -PROFILES.index(profile) if profile in PROFILES else 1, board.title


def _column_order(name: str) -> tuple[int, int, str]:
    family = name.partition("-")[0]
    return _COLUMN_ORDER.index(family) if family in _COLUMN_ORDER else len(_COLUMN_ORDER), len(name), name
