"""A table's figure, as PNG and PDF."""

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bench._util.files import write_atomically
from bench.report.grid import printable
from bench.report.sheet import Reading, Sheet
from bench.suites.suite import load_suite

# Okabe and Ito's colours. Markers and hatching tell series apart without them.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^DvPX"
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "hatch.linewidth": 0.5,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Conferences refuse Type 3 fonts.
}
_NO_STAMPS = {"png": {"Software": None}, "pdf": {"CreationDate": None, "Creator": None, "Producer": None}}


def write_figure(sheet: Sheet, folder: Path) -> list[Path]:
    paths = []
    with matplotlib.rc_context(_STYLE):
        figure = draw(sheet)
        for kind, metadata in _NO_STAMPS.items():
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=200, metadata=metadata, bbox_inches="tight")
            paths.append(folder / f"{sheet.table.name}.{kind}")
            write_atomically(paths[-1], content.getvalue())
    return paths


def draw(sheet: Sheet) -> Figure:
    """A panel for each group of the table's columns, and a series for each column in it."""
    style = sheet.table.figure
    assert style is not None
    panels: dict[tuple[str, ...], dict[str, list[Reading]]] = defaultdict(dict)
    for column in sheet.table.column_labels(sheet.profile):
        if readings := [each for each in sheet.readings if each.spot.column == column]:
            panels[column[:-1]][column[-1]] = readings
    across = min(style.panels_across, len(panels))
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(3.4 if across == 1 else 7, 0.5 + 2.1 * down), layout="constrained")

    for i, (title, series) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, i)
        (_bars if style.kind == "bars" else _lines)(axes, sheet, series)
        is_loss = next(iter(series.values()))[0].spot.entry.column == "loss"
        axes.set(title=", ".join(title), ylabel="Loss" if is_loss else "Accuracy (%)")
        axes.set_ylim(0, None if is_loss else min(102, 1.08 * axes.get_ylim()[1]))
        axes.grid(axis="y", color="0.9")
        if not axes.has_data():
            axes.set(xticks=[], yticks=[])
            axes.text(0.5, 0.5, "Not measured yet", ha="center", transform=axes.transAxes)

    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    legend = {label: handle for each in pairs for handle, label in each}
    if legend:
        columns = min(len(legend), 2 if across == 1 else 4)
        figure.legend(legend.values(), legend, loc="outside upper center", ncols=columns, frameon=False)
    if sheet.profile != "paper":
        figure.supxlabel(f"Measured with the {sheet.profile} profile, not the paper's protocol", fontsize=7)
    return figure


def _lines(axes: Axes, sheet: Sheet, series: dict[str, list[Reading]]) -> None:
    table = sheet.table
    some = next(iter(series.values()))
    # Published values sit at the paper's radii, which mean something else than ours.
    rescaled = [spot.entry.x for spot in table.spots(sheet.profile)] != [
        spot.entry.x for spot in table.spots("paper")
    ]
    for i, (name, readings) in enumerate(series.items()):
        colour, marker = _COLOURS[i % len(_COLOURS)], _MARKERS[i % len(_MARKERS)]
        published = [(r.x, 100 * r.spot.published) for r in readings if r.spot.published is not None]
        beside_published = bool(published) and not rescaled
        # Only beside the paper's values is its measure drawn, and always with the true one.
        for attacked in (False, True)[: 1 + beside_published]:
            stats = [(r.x or 0, stat) for r in readings if (stat := r.attacked if attacked else r.measured)]
            if not stats:
                continue
            scale = 1 if readings[0].spot.entry.column == "loss" else 100
            xs, means = [x for x, _ in stats], [scale * stat.mean for _, stat in stats]
            spreads = [scale * (stat.spread or 0) for _, stat in stats]
            label = f"{name}, paper's measure" if attacked else name
            axes.errorbar(
                xs, means, spreads if any(spreads) else None, color=colour, marker=marker, ms=3.5, lw=1.2,
                capsize=2, label=label, linestyle=":" if attacked else "-", markevery=max(1, len(xs) // 10),
            )  # fmt: skip
        if beside_published:
            axes.plot(
                *zip(*published, strict=True), color=colour, marker=marker, ms=4.5, mfc="none", lw=0.8,
                ls="--", label=f"{name}, published",
            )  # fmt: skip

    unit = load_suite(some[0].spot.entry.suite, sheet.profile).settings().eps_unit
    axes.set_xlabel(
        table.row_titles[0] + (" / embedding RMS" if rescaled and unit == "rms" and table.rows else "")
    )
    if table.along:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
    elif axes.has_data():
        if table.figure and table.figure.log_x:
            axes.set_xscale("log")
            axes.minorticks_off()
        ticks = [each.x or 0 for each in some]
        _label_ticks(axes, ticks, [f"{x:g}" for x in ticks])


def _bars(axes: Axes, sheet: Sheet, series: dict[str, list[Reading]]) -> None:
    width = 0.8 / len(series)
    for i, (name, readings) in enumerate(series.items()):
        stats = [(r.x or 0, r.line[0], r.measured) for r in readings if r.measured]
        if not stats:
            continue
        spreads = [100 * (stat.spread or 0) for _, _, stat in stats]
        axes.bar(
            [x + (i - (len(series) - 1) / 2) * width for x, _, _ in stats],
            [100 * stat.mean for _, _, stat in stats],
            width,
            yerr=spreads if any(spreads) else None,
            color=_COLOURS[i],
            edgecolor="white",
            linewidth=0,
            error_kw={"lw": 0.7},
            hatch="////" * i,
            label=name,
        )
        _label_ticks(axes, [x for x, _, _ in stats], [printable(label) for _, label, _ in stats])
    axes.set_ylim(0, 100)


def _label_ticks(axes: Axes, ticks: Sequence[float], labels: Sequence[str]) -> None:
    if sum(map(len, labels)) > 24:
        axes.set_xticks(ticks, labels, rotation=40, ha="right", rotation_mode="anchor")
    else:
        axes.set_xticks(ticks, labels)
