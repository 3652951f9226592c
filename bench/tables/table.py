"""The papers' tables and figures, as data. docs/tables.md explains the files. Nothing here imports torch."""

import math
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from bench.errors import unknown
from bench.records.scores import ROBUST_AVG_COLUMNS
from bench.suites.suite import PROFILES, load_suite

_FOLDER = Path(__file__).parent
_RADII = ("eps", "attack_eps")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Entry(_Strict):
    """A row or column. A value's definition is the table's `base`, then its row's and column's entries."""

    label: str | tuple[str, ...] = ""
    x: float | None = None
    suite: str = ""
    method: str = ""
    set: dict[str, Any] = {}
    fields: dict[str, Any] = {}
    column: str = ""
    """`natural`, `robust_avg`, `loss` or an attack's name."""
    measure: Literal["accuracy", "attacked", "asr"] = "accuracy"
    group: str | None = None
    over_rounds: Literal["max", "last-5"] | None = None
    profiles: dict[str, "Entry"] = {}

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label

    def then(self, later: "Entry") -> "Entry":
        given = {name: getattr(later, name) for name in later.model_fields_set - {"profiles"}}
        merged = {"set": self.set | later.set, "fields": self.fields | later.fields}
        return self.model_copy(update=given | merged)

    def under(self, profile: str) -> "Entry":
        return self.then(self.profiles[profile]) if profile in self.profiles else self


class Axis(_Strict):
    title: str | tuple[str, ...] = ""
    entries: tuple[Entry, ...]


class Figure(_Strict):
    kind: Literal["lines", "bars"] = "lines"
    log_x: bool = False
    panels_across: int = 3


@dataclass(frozen=True)
class Cell:
    """A run that a table needs."""

    suite: str
    method: str
    overrides: dict[str, Any] = field(default_factory=dict)
    """Keyed as `--set` takes them."""
    attacks: tuple[str, ...] = ()
    """Empty for the suite's own."""


@dataclass(frozen=True)
class Spot:
    """One value of a table."""

    row: tuple[str, ...]
    column: tuple[str, ...]
    entry: Entry
    rivals: tuple[int, ...]
    """Equal for the values among which the best is marked."""
    published: float | None
    """A fraction."""

    @property
    def overrides(self) -> dict[str, Any]:
        fields = {f"{self.entry.method}.{key}": value for key, value in self.entry.fields.items()}
        return self.entry.set | fields


class Table(_Strict):
    name: str
    title: str
    source: str
    notes: tuple[str, ...] = ()
    base: Entry = Entry()
    axes: dict[str, Axis]
    rows: tuple[str, ...] = ()
    along: Literal["rounds", "classes"] | None = None
    """In place of `rows`: a row for each round or class of the records."""
    columns: tuple[str, ...]
    compare: str | None = None
    published: tuple[tuple[float, ...], ...] = ()
    """Percentages, row by row, with nan where the paper has none."""
    decimals: int = 2
    only_published: bool = False
    beside_leaderboards: bool = False
    figure: Figure | None = None

    @property
    def row_titles(self) -> tuple[str, ...]:
        if self.along:
            return ("Round" if self.along == "rounds" else "Class",)
        titles = [self.axes[name].title for name in self.rows]
        return tuple(part for title in titles for part in ((title,) if isinstance(title, str) else title))

    def column_labels(self, profile: str) -> list[tuple[str, ...]]:
        return [labels for labels, _, _ in self._lines(self.columns, profile)]

    def spots(self, profile: str) -> list[Spot]:
        """Every value, row by row."""
        if profile not in PROFILES:
            raise unknown("profile", profile, PROFILES)
        base = self.base.under(profile)
        spots = []
        columns = list(self._lines(self.columns, profile))
        for i, (row, row_entry, row_place) in enumerate(self._lines(self.rows, profile)):
            for j, (column, column_entry, column_place) in enumerate(columns):
                percent = self.published[i][j] if self.published else math.nan
                published = None if math.isnan(percent) else round(percent / 100, 6)
                if published is not None or not self.only_published:
                    entry = base.then(row_entry).then(column_entry)
                    spots.append(Spot(row, column, entry, row_place + column_place, published))
        return spots

    def cells(self, profile: str) -> list[Cell]:
        """The runs behind the table, each once, with only the overrides that change something."""
        runs: dict[str, tuple[Cell, tuple[str, ...], dict[str, None]]] = {}
        for spot in self.spots(profile):
            entry = spot.entry
            usual = load_suite(entry.suite, profile).settings(entry.method)
            changes = {
                key: value for key, value in spot.overrides.items() if getattr(usual, key, ...) != value
            }
            cell = Cell(entry.suite, entry.method, dict(sorted(changes.items())))
            _, _, attacks = runs.setdefault(repr(cell), (cell, usual.attacks, dict.fromkeys(usual.attacks)))
            if entry.column == "robust_avg":
                attacks |= dict.fromkeys(ROBUST_AVG_COLUMNS)
            elif entry.column not in ("natural", "loss"):
                attacks[entry.column] = None
        return [
            Cell(cell.suite, cell.method, cell.overrides, () if tuple(attacks) == usual else tuple(attacks))
            for cell, usual, attacks in runs.values()
        ]

    def _lines(
        self, names: tuple[str, ...], profile: str
    ) -> Iterator[tuple[tuple[str, ...], Entry, tuple[int, ...]]]:
        """Each combination of the axes' entries: its labels, its definition, and its place among rivals."""
        axes = [[self._resolve(each, profile) for each in self.axes[name].entries] for name in names]
        for chosen in product(*map(enumerate, axes)):
            merged = Entry()
            for _, entry in chosen:
                merged = merged.then(entry)
            place = tuple(i for name, (i, _) in zip(names, chosen, strict=True) if name != self.compare)
            yield tuple(label for _, entry in chosen for label in entry.labels), merged, place

    def _resolve(self, entry: Entry, profile: str) -> Entry:
        """A paper's radius does not carry to another model, so it keeps its ratio to the suite's own."""
        entry = entry.under(profile)
        key = next((key for key in _RADII if key in entry.set), None)
        if key is None:
            return entry
        ours, papers = (load_suite(self.base.suite, each).settings() for each in (profile, "paper"))
        radius = float(f"{entry.set[key] * ours.eps / papers.eps:.6g}")
        unit = " × RMS" if ours.eps_unit == "rms" else ""
        label = entry.label if profile == "paper" else f"{radius:g}{unit} (paper: {entry.label})"
        values = {**entry.set, key: radius}
        if radius == ours.eps:
            del values[key]
        return entry.model_copy(update={"set": values, "label": label, "x": radius})


def table_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.toml"))


@cache
def load_table(name: str) -> Table:
    if name not in table_names():
        raise unknown("table", name, table_names())
    values = _read(name)
    shared = f"_{name.partition('-')[0]}"
    axes = (_read(shared)["axes"] if (_FOLDER / f"{shared}.toml").exists() else {}) | values.get("axes", {})
    for axis in {*values.get("rows", ()), *values.get("columns", ())} - axes.keys():
        raise unknown(f"axis of the table {name}", axis, axes)
    return Table.model_validate({**values, "name": name, "axes": axes})


@cache
def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
