"""A board's tables: a ranking for each threat, and the breakdown by class group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bench.core.modality import modality_of
from bench.records.scores import GROUPS, ROBUST_AVG_COLUMNS, class_groups, ranked_attacks
from bench.report import words
from bench.report.board import Board
from bench.report.grid import MISSING, Box, Grid, Note, interval, mark_best, number
from bench.report.measure import WORST_CASE, Measure
from bench.report.ranking import Place
from bench.report.row import Key, Row, Stat
from bench.report.significance import LEVEL


@dataclass(frozen=True)
class _Column:
    title: tuple[str, ...]
    key: Key
    interval: Key | None
    lowest: bool = False
    spell_interval: bool = False


def board_grids(board: Board, *, site: bool = False) -> list[Grid]:
    """The site has room for an interval under every value, and for flags and cost in columns."""
    grids = []
    for name, places in board.rankings.items():
        kind = board.attacks.get(name, "norm")
        if kind == "norm":
            grids.append(_worst_case(board, site))
        elif kind == "text":
            grids.append(_text_attack(board, name, site))
        else:
            grids += _paired(board, name, places, site)
    if degenerate := [name_box(row).text for row in board.rows if row.is_degenerate]:
        for grid in grids:
            grid.notes.append(Note(words.degenerate(sorted(degenerate))))
    grids[0].notes[:0] = [Note(f"{words.setup(board.first)} Accuracies in %.")]
    grids[0].notes += _row_notes(board, site)
    if site:
        _add_flags_and_cost(grids[0], next(iter(board.rankings.values())))
    return grids + _groups(board, site) + _checkpoints(board)


def _worst_case(board: Board, site: bool) -> Grid:
    attacks = [name for name, kind in board.attacks.items() if kind == "norm"]
    average = ["robust_avg"] if set(ROBUST_AVG_COLUMNS) <= set(attacks) else []
    columns = [_accuracy(board, name) for name in ("natural", *attacks, *average)]
    # A phone shows only the first few columns, so there the one that ranks comes first.
    columns.insert(0 if site else len(columns), _accuracy(board, WORST_CASE, spell_interval=True))
    title = modality_of(board.first.settings).board_title
    grid = _ranking(board, title, WORST_CASE, columns, site)
    decides = "" if _score_note(board, WORST_CASE) else " It decides the rank."
    notes = [f"Worst case: right on the clean input and under every attack.{decides}"]
    if "aa-fast" in attacks:
        notes.append("aa-fast is a quick screen, and not AutoAttack (AA).")
    grid.notes[:0] = map(Note, notes)
    return grid


def _text_attack(board: Board, name: str, site: bool) -> Grid:
    columns = [
        _accuracy(board, "natural"),
        _accuracy(board, name, spell_interval=True),
        _Column(("ASR ↓",), ("asr", name), None, lowest=True),
    ]
    grid = _ranking(board, words.column_title(name), name, columns, site)
    grid.notes[:0] = [
        Note("Ranked by accuracy on both texts. ASR: the share of right answers that it breaks.")
    ]
    return grid


def _paired(board: Board, name: str, places: list[Place], site: bool) -> list[Grid]:
    def pair(group: tuple[str, ...], *path: str) -> list[_Column]:
        return [
            _Column((*group, title), (*path, key), (*path, f"{key}_interval"), key == "asr", True)
            for title, key in (("Accuracy", "accuracy"), ("ASR ↓", "asr"))
        ]

    title = words.column_title(name)
    ranking = _ranking(board, title, name, [_accuracy(board, "natural"), *pair((), "paired", name)], site)
    note = (
        f"Ranked by accuracy on {title}. ASR: of the rows whose clean original is answered rightly, "
        "the share answered wrongly. Intervals and tests allow for rows that share an original."
    )
    ranking.notes[:0] = [Note(note)]

    lines: list[list[Box]] = []
    rules, columns = set(), pair(())
    by_kind = {place: place.row.mean("paired", name, "by_kind") or {} for place in places}
    for kind in sorted({kind for kinds in by_kind.values() for kind in kinds}):
        having = [place for place in places if kind in by_kind[place]]
        columns = pair((), "paired", name, "by_kind", kind)
        rules.add(len(lines))
        for place, values in zip(having, _values(having, columns, site), strict=True):
            n = by_kind[place][kind]["n"]
            lines.append([Box(kind), name_box(place.row), Box(f"{n:g}", n), *values])
    if not lines:
        return [ranking]
    titles = [("Rows",), *_titles(columns, site)]
    return [
        ranking,
        Grid(f"{title} by perturbation", ("Type", "Method"), titles, lines, [], frozenset(rules)),
    ]


def _groups(board: Board, site: bool) -> list[Grid]:
    """FedCART's group table, with the ranked column beside it."""
    ranked, places = next(iter(board.rankings.items()))
    groups = [group for group in GROUPS if any(row.stat("groups", group, "natural") for row in board.rows)]
    if not groups:
        return []
    names = ["natural", *(["pgd-20"] if "pgd-20" in board.attacks else [])]
    names += [] if board.attacks.get(ranked) == "paired" else [ranked]
    columns = [
        _Column(
            (group.capitalize(), words.column_title(name)),
            ("groups", group, name),
            ("group_intervals", group, name),
        )
        for group in groups
        for name in names
    ]
    lines = []
    for place, values in zip(places, _values(places, columns, site), strict=True):
        worst = place.row.worst_class(names[-1])
        box = Box(f"{100 * worst[1]:.1f} ({worst[0]})", worst[1]) if worst else Box(MISSING)
        lines.append([name_box(place.row), *values, box])
    evaluation = board.first.evaluation
    tested = np.bincount(evaluation.labels, minlength=len(evaluation.class_names))
    members = class_groups(evaluation.train_counts)
    sizes = [f"{tested[members[group]].sum():,} {group}" for group in groups if group in members]
    note = (
        f"Classes are grouped by their number of training examples. Tested on {', '.join(sizes)} examples, and "
        f"on {tested[tested > 0].min():,} of the rarest class. The worst class is that of the column "
        f"'{words.column_title(names[-1])}'."
    )
    return [
        Grid("Class groups", ("Method",), [*_titles(columns, site), ("Worst class",)], lines, [Note(note)])
    ]


def _checkpoints(board: Board) -> list[Grid]:
    """The best checkpoint beside the last, which shows robust overfitting."""
    rows = [place.row for place in next(iter(board.rankings.values())) if place.row.checkpoints]
    if not rows:
        return []
    titles: list[tuple[str, ...]] = [("Attack",), ("Last", "Natural"), ("Last", "Robust")]
    titles += [("Best", "Natural"), ("Best", "Robust"), ("Best", "Round")]
    lines = []
    for row in rows:
        last, best = row.checkpoints["last"], row.checkpoints["best"]
        attack = Box(words.column_title(row.first.settings.track_attack))
        accuracies = [number(each[name]) for each in (last, best) for name in ("natural", "robust")]
        lines.append(
            [name_box(row), attack, *accuracies, Box(f"{best['round'].mean:.0f}", best["round"].mean)]
        )
    settings = board.first.settings
    note = (
        "The best checkpoint is the tracked round with the highest robust accuracy on validation examples. "
        f"Both are scored here on the {settings.split} examples. The other tables are of the {settings.checkpoint}."
    )
    return [Grid("Last and best checkpoint", ("Method",), titles, lines, [Note(note)])]


def _accuracy(board: Board, name: str, *, spell_interval: bool = False) -> _Column:
    return _Column((words.column_title(name),), board.key(name), ("intervals", name), False, spell_interval)


def _ranking(board: Board, title: str, name: str, columns: list[_Column], site: bool) -> Grid:
    places = board.rankings[name]
    titles = _titles(columns, site)
    values = _values(places, columns, site)
    score_note = _score_note(board, name)
    if score_note:
        position = 0 if site else len(titles)
        titles.insert(position, ("Score",))
        scores = [number(None if place.score is None else Stat(place.score)) for place in places]
        mark_best(scores)
        for line, score in zip(values, scores, strict=True):
            line.insert(position, score)
    lines = []
    for place, line in zip(places, values, strict=True):
        rank = Box(f"{place.rank}{' ≈' * place.tied}", place.rank) if place.rank else Box(MISSING)
        seeds = len(place.row.records)
        lines.append([rank, name_box(place.row), *line, Box(str(seeds), seeds)])
    notes = [score_note] if score_note else []
    notes += _place_notes(places)
    return Grid(title, ("Rank", "Method"), [*titles, ("Seeds",)], lines, [*map(Note, notes)])


def _score_note(board: Board, name: str) -> str | None:
    """How the score differs from the column that it is named after, if it does."""
    ranked = [place for place in board.rankings[name] if place.rank]
    if not ranked:
        return None
    measure = board.measure(name)
    seeds = list(ranked[0].seeds)
    departures = []
    if name == WORST_CASE and any(_has_lost_to_extra_attacks(place.row) for place in ranked):
        departures.append(f"over {words.RANKED_ATTACKS}")
    if measure.by_class:
        sizes = np.unique(board.first.evaluation.labels, return_counts=True)[1]
        departures.append(f"as a mean over classes, which have {sizes.min():,} to {sizes.max():,} examples")
    if any(place.row.seeds != seeds for place in ranked):
        plural = "s" if len(seeds) > 1 else ""
        departures.append(f"on seed{plural} {', '.join(map(str, seeds))}, which all ranked rows have")
    if not departures:
        return None
    return f"Score decides the rank. It is '{words.column_title(name)}' {'; '.join(departures)}."


def _has_lost_to_extra_attacks(row: Row) -> bool:
    if all(set(each.evaluation.norm_attacks()) == set(ranked_attacks(each)) for each in row.records):
        return False
    shown = row.mean(WORST_CASE)
    return not math.isclose(Measure(WORST_CASE).mean(row, row.seeds), shown, abs_tol=1e-9)


def _place_notes(places: Sequence[Place]) -> list[str]:
    notes = []
    if any(place.tied for place in places):
        notes.append(
            f"≈: cannot be told from the row above. Either p ≥ {LEVEL} over seeds and examples, "
            "or the two share one seed, which cannot show the luck of training."
        )
    for place in places:
        name = name_box(place.row).text
        if place.overtakes:
            notes.append(
                f"{name} is above {name_box(place.overtakes).text} in the mean over their shared seeds."
            )
        if place.obstacle:
            notes.append(f"{name} is not ranked: {place.obstacle}.")
    return notes


def _titles(columns: Sequence[_Column], site: bool) -> list[tuple[str, ...]]:
    titles = []
    for column in columns:
        titles += [column.title, *([("95% CI",)] if column.spell_interval and not site else [])]
    return titles


def _values(places: Sequence[Place], columns: Sequence[_Column], site: bool) -> list[list[Box]]:
    lines: list[list[Box]] = [[] for _ in places]
    for column in columns:
        boxes = [number(place.row.stat(*column.key)) for place in places]
        mark_best([box for box, place in zip(boxes, places, strict=True) if place.rank], lowest=column.lowest)
        for line, box, place in zip(lines, boxes, places, strict=True):
            line.append(box)
            if column.interval and site:
                box.interval = interval(place.row.mean(*column.interval))
            elif column.interval and column.spell_interval:
                line.append(Box(interval(place.row.mean(*column.interval)) or MISSING))
    return lines


def name_box(row: Row) -> Box:
    return Box(f"{row.label} †" if row.shipped else row.label, row=row)


def _row_notes(board: Board, site: bool) -> list[Note]:
    notes = [Note(board.never_ranked)] if board.never_ranked else []
    if any(len(row.records) > 1 for row in board.rows):
        notes.append(Note("±: the standard deviation over seeds."))
    if any(row.shipped for row in board.rows):
        notes.append(Note(words.SHIPPED))
    rows = [place.row for place in next(iter(board.rankings.values()))]
    if passes := [f"{name_box(row).text} {row.passes:.1f}" for row in rows if row.passes is not None]:
        notes.append(
            Note(f"Passes through the model for each training example in a round: {', '.join(passes)}.")
        )
    for row in rows:
        name = name_box(row).text
        if not site:
            notes += [Note(f"{name}: {words.flag_title(flag)}. {text}") for flag, text in row.flags.items()]
        links = words.credit_links(row.credit)
        if row.credit.author or links:
            notes.append(Note(f"{name}: by {row.credit.author}" if row.credit.author else f"{name}:", links))
    return notes


def _add_flags_and_cost(grid: Grid, places: Sequence[Place]) -> None:
    grid.columns = [*grid.columns, ("Training",), ("Sent a round",), ("Audit",)]
    for line, place in zip(grid.lines, places, strict=True):
        seconds, sent = place.row.cost["training_seconds"], place.row.cost["bytes_per_round"]
        flags = [words.flag_title(name) for name in place.row.flags]
        line += [Box(words.duration(seconds), seconds), Box(words.size(sent), sent)]
        line.append(Box("; ".join(flags) or "Clear", len(flags), warning=bool(flags)))
