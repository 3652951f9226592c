"""Putting the rows of a board in order, under one threat."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from bench.records.scores import beats_a_constant
from bench.report import words
from bench.report.measure import Measure, fixed_sets, shared_seeds
from bench.report.row import Row
from bench.report.significance import LEVEL


@dataclass(frozen=True, eq=False)
class Place:
    row: Row
    rank: int | None = None
    score: float | None = None
    """What decides the rank."""
    seeds: Sequence[int] = ()
    """Those behind the score, which are the same for every ranked row."""
    p_above: float | None = None
    """The test against the row ranked just above, on all the seeds that the two share."""
    p_best: float | None = None
    tied: bool = False
    """Whether the test cannot tell it from the row above."""
    overtakes: Row | None = None
    """The row above, if this one beats it on all the seeds that the two share."""
    obstacle: str | None = None
    """Why it has no rank."""


def rank(rows: Sequence[Row], measure: Measure) -> list[Place]:
    """The ranked rows, best first, and then the others in the order given."""
    obstacles = _obstacles(rows, measure)
    ranked = [row for row in rows if row not in obstacles]
    seeds = shared_seeds(ranked)
    scores = {row: measure.mean(row, seeds) for row in ranked}
    ranked.sort(key=lambda row: (-scores[row], row.label, row.shipped))

    places = [Place(row, 1, scores[row], seeds) for row in ranked[:1]]
    for row in ranked[1:]:
        above = places[-1]
        from_above = measure.difference(row, above.row)
        from_best = measure.difference(row, ranked[0])
        assert from_above and from_best
        p_above = from_above.p_value
        place = Place(
            row,
            rank=above.rank if scores[row] == above.score else len(places) + 1,
            score=scores[row],
            seeds=seeds,
            p_above=p_above,
            p_best=from_best.p_value,
            tied=p_above is None or p_above >= LEVEL,
            overtakes=above.row if from_above.mean > 0 else None,
        )
        places.append(place)
    return places + [Place(row, obstacle=obstacles[row]) for row in rows if row in obstacles]


def _obstacles(rows: Sequence[Row], measure: Measure) -> dict[Row, str]:
    title = words.column_title(measure.column)
    obstacles = {}
    for row in rows:
        where = " in at least one seed" if len(row.records) > 1 else ""
        if row.missing:
            obstacles[row] = f"it lacks {', '.join(row.missing)}{where}"
        elif not measure.covers(row):
            obstacles[row] = f"it has no result that counts for '{title}'{where}"
        elif not all(beats_a_constant(record.evaluation) for record in row.records):
            obstacles[row] = f"it is no better than a model with one answer{where}"

    left = [row for row in rows if row not in obstacles]
    copies = Counter(each for row in left for each in fixed_sets(row, measure.column))
    if copies:
        usual = max(sorted(copies), key=copies.__getitem__)
        for row in left:
            if fixed_sets(row, measure.column) != {usual}:
                obstacles[row] = f"its copy of {title} differs"

    left = [row for row in rows if row not in obstacles]
    seeds = Counter(seed for row in left for seed in row.seeds)
    if seeds:
        commonest = max(sorted(seeds), key=seeds.__getitem__)
        for row in left:
            if commonest not in row.seeds:
                obstacles[row] = f"it lacks seed {commonest}, which the ranked rows share"
    return obstacles
