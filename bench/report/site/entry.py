"""What the site's page for one row shows."""

import math
import shlex
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from bench.report import words
from bench.report.board import Board
from bench.report.grid import interval, number
from bench.report.ranking import Place
from bench.report.row import Row, assignments
from bench.report.sheet import curve, tracked_examples
from bench.settings import TUNABLE

_MOST_CLIENTS = 50
_MOST_POINTS = 75
# The plot's box in the drawing of entry.html.
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 388, 10, 180


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[tuple[str, list[str]]]
    """Each line's name, and its points as SVG writes them."""
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]


def entry_facts(board: Board, place: Place) -> dict[str, Any]:
    row, first = place.row, place.row.first
    ranked = next(iter(board.rankings))
    robust = ranked if row.mean("per_class", ranked) else None
    results = [
        (words.column_title(name), number(stat).text, interval(_interval(board, row, name)))
        for name in dict.fromkeys(["natural", ranked, *board.attacks])
        if (stat := row.stat(*board.key(name)))
    ]
    names, counts = first.evaluation.class_names, first.data.client_counts
    shares = [row.mean("per_class", column) for column in ("natural", robust) if column]
    attack_notes = [
        f"{name}: {note}"
        for record in row.records
        for name, verdicts in record.evaluation.attacks.items()
        for note in verdicts.notes
    ]
    return {
        "row": row,
        "rank": place.rank,
        "obstacle": place.obstacle,
        "setup": words.setup(first),
        "results": results,
        "bar_titles": [words.column_title(column) for column in ("natural", robust) if column],
        "classes": list(zip(names, first.evaluation.train_counts or repeat(None), *shares, strict=False)),
        "charts": [chart for chart in (_accuracy_chart(row), _loss_chart(row)) if chart],
        "clients": counts[:_MOST_CLIENTS],
        "largest": max((n for client in counts[:_MOST_CLIENTS] for n in client), default=0) or 1,
        "commands": [shlex.join(record.command) for record in row.records],
        "notes": list(dict.fromkeys([*(note for r in row.records for note in r.notes), *attack_notes])),
        "details": {
            "Hyperparameters": ", ".join(assignments(first.hyperparameters)) or "none",
            "Training": ", ".join(
                assignments({key: getattr(first.settings, key) for key in sorted(TUNABLE)})
            ),
            "Training time": words.duration(row.cost["training_seconds"]),
            "Sent a round": words.size(row.cost["bytes_per_round"]),
            "Model": ", ".join(assignments(first.model)),
            "Environment": ", ".join(f"{name} {value}" for name, value in first.environment.items()),
            "Hashes": f"protocol {row.protocol}, code {first.code_hash}, data {first.data.hash}",
        },
    }


def _interval(board: Board, row: Row, name: str) -> Any:
    is_paired = board.attacks.get(name) == "paired"
    return row.mean("paired", name, "accuracy_interval") if is_paired else row.mean("intervals", name)


def _accuracy_chart(row: Row) -> Chart | None:
    titles = {"natural": "Natural", "robust": words.column_title(row.first.settings.track_attack)}
    curves = {title: _mean_curve(row, name, 100) for name, title in titles.items()}
    size, kind = tracked_examples(row.first)
    return _chart(f"Accuracy (%) on {words.count(size, f'{kind} example')}", curves, 100)


def _loss_chart(row: Row) -> Chart | None:
    losses = _mean_curve(row, "loss", 1)
    highest = max([*losses.values(), 1e-6])
    unit = 10 ** math.floor(math.log10(highest))
    top = next((unit * each for each in (1.2, 2, 4, 6, 8) if unit * each >= highest), unit * 10)
    return _chart("Training loss", {"Loss": losses}, top)


def _mean_curve(row: Row, name: str, scale: float) -> dict[int, float]:
    seeds = [curve(record, name) for record in row.records]
    shared = [i for i in seeds[0] if all(i in each for each in seeds)]
    kept = shared[:: -1 - len(shared) // _MOST_POINTS][::-1]
    return {i: scale * math.fsum([each[i] for each in seeds]) / len(seeds) for i in kept}


def _chart(title: str, curves: dict[str, dict[int, float]], top: float) -> Chart | None:
    curves = {name: values for name, values in curves.items() if values}
    if not curves:
        return None
    last = max(1, *(max(values) for values in curves.values()))
    bottom = min(0, *(min(values.values()) for values in curves.values()))

    def x(round_: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * round_ / last, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - bottom) / (top - bottom), 1)

    levels = [bottom + (top - bottom) * i / 4 for i in range(5)]
    return Chart(
        title,
        [(name, [f"{x(i)},{y(value)}" for i, value in values.items()]) for name, values in curves.items()],
        [(x(i), i) for i in range(0, last + 1, math.ceil(last / 5))],
        [(y(level), f"{level:.3g}") for level in levels],
    )
