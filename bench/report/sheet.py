"""A paper's table, filled in from records."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

from bench.records.record import Record
from bench.report.row import Row, Stat, group_rows, look_up
from bench.settings import INCIDENTAL, TRACKING
from bench.suites.suite import PROFILES, load_suite
from bench.tables.table import Entry, Spot, Table, load_table

_LAST_ROUNDS = 5


@dataclass(frozen=True)
class Reading:
    spot: Spot
    line: tuple[str, ...]
    x: float | None
    row: Row | None
    measured: Stat | None
    """Under an attack: right on the clean input too."""
    attacked: Stat | None = None
    """The fedEAT paper's measure, where that is what the table prints."""


@dataclass(frozen=True)
class Sheet:
    table: Table
    profile: str
    readings: list[Reading]
    superseded: bool
    """Whether some value could also have come from older code or other data."""

    @property
    def rows(self) -> list[Row]:
        return list(dict.fromkeys(reading.row for reading in self.readings if reading.row))

    @property
    def measured(self) -> int:
        return sum(reading.measured is not None for reading in self.readings)

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {
                "table": self.table.name,
                "profile": self.profile,
                "row": list(reading.line),
                "column": list(reading.spot.column),
                "suite": reading.spot.entry.suite,
                "method": reading.spot.entry.method,
                "overrides": reading.spot.overrides,
                "seeds": reading.row.seeds if reading.row else [],
                "measured": reading.measured.mean if reading.measured else None,
                "spread": reading.measured.spread if reading.measured else None,
                "measured_attacked": reading.attacked.mean if reading.attacked else None,
                "published": reading.spot.published,
                "published_measure": reading.spot.entry.measure,
                "flags": list(reading.row.flags) if reading.row else [],
            }
            for reading in self.readings
        ]


def fill(table: Table, records: Sequence[Record], profile: str | None, suite: str | None = None) -> Sheet:
    """Without a profile: the one nearest to the paper's that has a measured value."""
    if profile is None:
        present = [each for each in reversed(PROFILES) if any(r.profile == each for r in records)]
        sheets = (fill(table, records, each, suite) for each in present)
        return next((sheet for sheet in sheets if sheet.measured), None) or fill(table, [], "paper", suite)

    candidates = defaultdict(list)
    for record in records:
        if record.profile == profile:
            candidates[record.suite, record.method].append(record)
    found: dict[str, list[Row]] = {}
    readings = []
    for spot in _spots(table.name, profile):
        entry = spot.entry
        if suite not in (None, entry.suite):
            continue
        run = repr((entry.suite, entry.method, spot.overrides))
        if run not in found:
            found[run] = group_rows(_matching(candidates[entry.suite, entry.method], spot, profile))
        readings += _read(table, spot, max(found[run], key=_newest, default=None))
    if table.along:
        readings.sort(key=lambda reading: reading.x or 0)
    return Sheet(table, profile, readings, any(len(rows) > 1 for rows in found.values()))


@cache
def _spots(table: str, profile: str) -> list[Spot]:
    return load_table(table).spots(profile)


def _matching(records: Sequence[Record], spot: Spot, profile: str) -> Iterable[Record]:
    """The records of exactly this run, whichever command made them."""
    if not records:
        return
    entry = spot.entry
    suite = load_suite(entry.suite, profile)
    ignored = INCIDENTAL - TRACKING if TRACKING & entry.set.keys() else INCIDENTAL
    settings = suite.settings(entry.method, entry.set).without(ignored)
    fields = suite.hyperparameters(entry.method) | entry.fields
    for record in records:
        # A method's defaults need torch, but a record lists the fields in which it departs from them.
        changed = {key for key in record.hyperparameters if f"{entry.method}.{key}" in record.overrides}
        if (
            changed <= fields.keys()
            and all(record.hyperparameters.get(key) == value for key, value in fields.items())
            and record.settings.without(ignored) == settings
        ):
            yield record


def _newest(row: Row) -> str:
    return max(record.created for record in row.records)


def _read(table: Table, spot: Spot, row: Row | None) -> list[Reading]:
    entry = spot.entry
    if row is None:
        return [Reading(spot, spot.row, entry.x, None, None)]
    if table.along == "classes":
        seeds = [scores["per_class"].get(entry.column) for scores in row.scores]
        return [
            Reading(spot, (name,), i, row, Stat.over([shares and shares[i] for shares in seeds]))
            for i, name in enumerate(row.first.evaluation.class_names)
        ]
    if table.along == "rounds":
        curves = [curve(record, _tracked_field(entry)) for record in row.records]
        return [
            Reading(spot, (str(i),), i, row, Stat.over([each.get(i) for each in curves])) for i in curves[0]
        ]

    if entry.over_rounds:
        measured, attacked = (
            Stat.over([_summarise(curve(record, name), entry) for record in row.records])
            for name in (_tracked_field(entry), "attacked")
        )
    else:
        measured = Stat.over([_value(scores, entry) for scores in row.scores])
        attacked = row.stat("attacked", entry.column)
    return [
        Reading(spot, spot.row, entry.x, row, measured, attacked if entry.measure == "attacked" else None)
    ]


def curve(record: Record, name: str) -> dict[int, float]:
    """A field of the record's history, by round."""
    return {each.round: value for each in record.history if (value := getattr(each, name)) is not None}


def tracked_examples(record: Record) -> tuple[int, str]:
    """How many examples are behind the accuracies in the record's history, and of which kind."""
    last = record.history[-1] if record.history else None
    if last and last.tracked_on and last.tracked_size:
        return last.tracked_size, last.tracked_on
    return min(record.settings.track_size, len(record.evaluation.labels)), record.settings.split


def _tracked_field(entry: Entry) -> str:
    return entry.column if entry.column in ("natural", "loss") else "robust"


def _summarise(by_round: dict[int, float], entry: Entry) -> float | None:
    values = list(by_round.values())
    if not values:
        return None
    return max(values) if entry.over_rounds == "max" else fmean(values[-_LAST_ROUNDS:])


def _value(scores: dict[str, Any], entry: Entry) -> Any:
    if entry.group:
        return look_up(scores, ("groups", entry.group, entry.column))
    if entry.measure == "asr":
        return look_up(scores, ("paired", entry.column, "asr"))
    return scores.get(entry.column, scores["attacks"].get(entry.column))
