"""A filled table in the paper's layout: measured lines above published ones."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from bench.report import words
from bench.report.board import Board
from bench.report.grid import Box, Grid, Note, mark_best, number
from bench.report.row import Row, Stat
from bench.report.sheet import Reading, Sheet, fill, tracked_examples
from bench.suites.suite import PROFILES
from bench.tables.table import load_table, table_names

_MEASURED, _ATTACKED, _PUBLISHED = "measured", "measured, paper's measure", "published"


def sheet_grid(sheet: Sheet, *, excerpt: bool = False) -> Grid:
    """An excerpt leaves out the lines that nothing was measured for."""
    table = sheet.table
    present = {reading.spot.column for reading in sheet.readings}
    columns = [column for column in table.column_labels(sheet.profile) if column in present]
    blocks: dict[tuple[str, ...], dict[str, dict[tuple[str, ...], Box]]] = {}
    rivals = defaultdict(list)
    for reading in sheet.readings:
        if table.along and not reading.line:
            continue
        for source, box in _boxes(sheet, reading):
            blocks.setdefault(reading.line, {}).setdefault(source, {})[reading.spot.column] = box
            if table.compare and (source == _PUBLISHED or sheet.profile != "smoke"):
                data = reading.row.first.data.hash if reading.row and source != _PUBLISHED else ""
                rivals[source, reading.spot.rivals, data, reading.spot.entry.measure == "asr"].append(box)
    for (*_, lowest), boxes in rivals.items():
        mark_best(boxes, lowest=lowest)

    lines: list[list[Box]] = []
    rules = set()
    for labels, by_source in blocks.items():
        shown = [source for source in (_MEASURED, _ATTACKED, _PUBLISHED) if source in by_source]
        if excerpt:
            shown = [
                source for source in shown if any(b.value is not None for b in by_source[source].values())
            ]
        if table.published:
            rules.add(len(lines))
        for source in shown:
            names = [Box(label if source == shown[0] else "") for label in labels]
            values = [by_source[source].get(column, Box()) for column in columns]
            lines.append([*names, *([Box(source)] if table.published else []), *values])
    stubs = (*table.row_titles, *(["Source"] if table.published else []))
    return Grid(table.title, stubs, columns, lines, [*map(Note, _notes(sheet, excerpt))], frozenset(rules))


def beside_the_paper(board: Board) -> list[Grid]:
    """The columns of the papers' main tables that this board's rows fill."""
    own = {row.identity for row in board.rows if not row.shipped}
    records = [r for row in board.rows if not (row.shipped and row.identity in own) for r in row.records]
    grids = []
    for table in map(load_table, table_names()):
        if table.beside_leaderboards and board.first.profile in PROFILES:
            sheet = fill(table, records, board.first.profile, board.first.suite)
            if sheet.measured:
                groups = {reading.spot.column[0] for reading in sheet.readings if reading.row}
                kept = [reading for reading in sheet.readings if reading.spot.column[0] in groups]
                grid = sheet_grid(replace(sheet, readings=kept), excerpt=True)
                grids.append(replace(grid, title=f"Beside the paper ({table.name})"))
    return grids


def _boxes(sheet: Sheet, reading: Reading) -> Iterator[tuple[str, Box]]:
    entry, decimals = reading.spot.entry, sheet.table.decimals
    is_loss = entry.column == "loss"
    yield _MEASURED, number(reading.measured, 3, 1) if is_loss else number(reading.measured, decimals)
    if entry.measure == "attacked":
        yield _ATTACKED, number(reading.attacked, decimals)
    if reading.spot.published is not None:
        yield _PUBLISHED, number(Stat(reading.spot.published), decimals)


def _notes(sheet: Sheet, excerpt: bool) -> Iterator[str]:
    table, rows = sheet.table, sheet.rows
    yield f"Accuracies in %. {'Published values' if table.published else 'After'}: {table.source}."
    if rows and not excerpt:
        seeds = sorted({len(row.records) for row in rows})
        models = ", ".join(sorted({words.model_name(row.first) for row in rows}))
        is_tracked = "track_every" in table.base.set
        examples = {
            tracked_examples(row.first) if is_tracked else (len(row.first.evaluation.labels), "test")
            for row in rows
        }
        sizes = sorted({size for size, _ in examples})
        kinds = " or ".join(sorted({kind for _, kind in examples}))
        threats = {words.threat(row.first) for row in rows}
        yield (
            f"Measured: {sheet.profile} profile; model {models}; "
            f"{f'{threats.pop()}; ' if len(threats) == 1 else ''}"
            f"{_span(sizes, f'{kinds} example')}; {_span(seeds, 'seed')}"
            f"{', ± their standard deviation' if seeds[-1] > 1 else ''}."
        )
        yield from _setups_by_suite(rows)
    if sheet.profile != "paper":
        yield (
            f"The {sheet.profile} profile is not the paper's protocol: it has a smaller model, less training "
            "and fewer test examples. Do not read it as a reproduction."
        )
    if any(reading.spot.entry.measure == "attacked" for reading in sheet.readings):
        yield (
            "Under attack, 'measured' counts an example only if it is also right when clean. The paper's "
            "measure counts the attacked input alone, so label leaking can lift it above clean accuracy."
        )
    yield from table.notes
    if sheet.superseded:
        yield "Some runs exist for more than one version of the code or data; the newest is shown."
    copies = Counter(suite for suite, _ in {(row.first.suite, row.first.data.hash) for row in rows})
    for suite in sorted(suite for suite, n in copies.items() if n > 1):
        yield f"Runs of {suite} are on {copies[suite]} different copies of its data: do not compare them."
    if excerpt:
        if degenerate := sorted({row.first.method for row in rows if row.is_degenerate}):
            yield words.degenerate(degenerate)
        return
    flagged = defaultdict(set)
    for row in rows:
        for name in row.flags:
            flagged[words.flag_title(name)].add(f"{row.first.method} on {row.first.suite}")
    for title, runs in sorted(flagged.items()):
        yield f"Audit: {title}, in runs of {', '.join(sorted(runs))}."
    if sheet.measured < len(sheet.readings):
        yield f"To measure what is missing: bench run --table {table.name} --profile {sheet.profile}"


def _setups_by_suite(rows: list[Row]) -> Iterator[str]:
    """A difference in model, length or ε would otherwise pass for one between the suites' data."""
    setups = defaultdict(set)
    for row in rows:
        setups[row.first.suite].add(words.setup(row.first))
    if len(set().union(*setups.values())) > 1 and len(setups) > 1:
        for suite in sorted(setups):
            yield from (f"{suite}: {setup}" for setup in sorted(setups[suite]))


def _span(values: list[int], noun: str) -> str:
    return ("" if len(values) == 1 else f"{values[0]:,} to ") + words.count(values[-1], noun)
