"""Each row of a board less one of them: differences, with intervals and p-values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bench.errors import BenchError, unknown
from bench.records.scores import GROUPS
from bench.report import words
from bench.report.board import Board
from bench.report.grid import MISSING, Box, Grid, Note, Section
from bench.report.leaderboard import name_box
from bench.report.measure import WORST_CASE, Measure, shared_seeds
from bench.report.row import Row
from bench.report.significance import LEVEL, Difference

_COLUMNS = ("Difference", "95% CI", "p", "Verdict", "By seed")


@dataclass(frozen=True)
class Contrast:
    board: Board
    baseline: Row

    @property
    def others(self) -> list[Row]:
        places = next(iter(self.board.rankings.values()))
        return [place.row for place in places if place.row is not self.baseline]

    @property
    def measures(self) -> list[Measure]:
        """What ranks, then the other columns, then the class groups."""
        board = self.board
        measures = [board.measure(name) for name in board.rankings]
        measures.append(Measure("natural"))
        measures += [Measure(name) for name in board.attacks if name not in board.rankings]
        for group in GROUPS:
            measures += [Measure("natural", group=group), Measure(WORST_CASE, group=group)]
        return [measure for measure in measures if measure.covers(self.baseline)]

    def as_json(self) -> list[dict[str, Any]]:
        lines = []
        for measure in self.measures:
            for row in self.others:
                if difference := measure.difference(row, self.baseline):
                    lines.append(self._json_line(measure, row, difference))
        return lines

    def section(self) -> Section:
        grids = [self._grid(measure) for measure in self.measures]
        grids[0].notes += [
            Note(f"{words.setup(self.board.first)} Differences in points, on the seeds that both rows have."),
            Note(
                "Intervals and p-values allow for the luck of training and for the choice of test examples. "
                "One seed cannot show the first. They are not corrected for the number of comparisons."
            ),
        ]
        if WORST_CASE in self.board.rankings:
            grids[0].notes.append(Note(f"The worst case is over {words.RANKED_ATTACKS}."))
        if self.board.never_ranked:
            grids[0].notes.append(Note(self.board.never_ranked))
        if degenerate := [name_box(row).text for row in self.board.rows if row.is_degenerate]:
            grids[0].notes.append(Note(words.degenerate(sorted(degenerate))))
        if any(row.shipped for row in self.board.rows):
            grids[0].notes.append(Note(words.SHIPPED))
        return Section(f"{self.board.title}: each row less {name_box(self.baseline).text}", grids)

    def _grid(self, measure: Measure) -> Grid:
        lines = []
        for row in self.others:
            texts = _texts(measure.difference(row, self.baseline))
            lines.append([name_box(row), *map(Box, texts)])
        title = words.column_title(measure.column)
        if measure.by_class:
            title += ", mean over classes"
        if measure.group:
            title += f", {measure.group} classes"
        return Grid(title, ("Method",), [(column,) for column in _COLUMNS], lines)

    def _json_line(self, measure: Measure, row: Row, difference: Difference) -> dict[str, Any]:
        return {
            "suite": row.first.suite,
            "profile": row.first.profile,
            "protocol": row.protocol,
            "method": row.first.method,
            "label": row.label,
            "shipped": row.shipped,
            "baseline": self.baseline.label,
            "baseline_shipped": self.baseline.shipped,
            "column": measure.column,
            "group": measure.group,
            "by_class": measure.by_class,
            "seeds": shared_seeds([row, self.baseline]),
            "difference": difference.mean,
            "difference_interval": difference.interval and list(difference.interval),
            "p": difference.p_value,
            "by_seed": [round(each, 12) for each in difference.by_seed],
        }


def contrasts(boards: Sequence[Board], name: str) -> list[Contrast]:
    """For each board that has a row of this label or method, and another row."""
    found = []
    for board in boards:
        if baseline := _row_named(board, name):
            found.append(Contrast(board, baseline))
    if not found:
        raise unknown("baseline", name, {row.label for board in boards for row in board.rows})
    found = [contrast for contrast in found if contrast.others]
    if not found:
        raise BenchError(
            f"No other row shares a protocol with {name}, so there is nothing to compare it with."
        )
    return found


def _row_named(board: Board, name: str) -> Row | None:
    """One of the user's own comes before a shipped one."""
    labelled = [row for row in board.rows if row.label == name]
    rows = labelled or [row for row in board.rows if row.first.method == name]
    rows = [row for row in rows if not row.shipped] or rows
    if len(rows) > 1:
        labels = " or ".join(sorted(f"'{row.label}'" for row in rows))
        raise BenchError(f"{board.title} has several rows of {name}. As the baseline, give {labels}.")
    return rows[0] if rows else None


def _texts(difference: Difference | None) -> list[str]:
    if difference is None:
        return [MISSING, MISSING, MISSING, "no shared result", MISSING]
    mean = _points(difference.mean)
    p = difference.p_value
    interval = difference.interval
    if p is None or interval is None:
        return [mean, MISSING, MISSING, "one seed: no claim", mean]
    direction = "higher" if difference.mean > 0 else "lower"
    return [
        mean,
        " to ".join(map(_points, interval)),
        f"{p:.3f}" if p >= 0.001 else "< 0.001",
        direction if p < LEVEL else "cannot be told",
        ", ".join(map(_points, difference.by_seed)),
    ]


def _points(share: float) -> str:
    points = round(100 * share, 1)
    return f"{points:+.1f}" if points else "0.0"
