"""Leaderboards, tables and figures, made from records alone. Nothing here imports torch."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from bench._util.files import slug, write_atomically
from bench.errors import BenchError, unknown
from bench.records.record import Record
from bench.report.baseline import contrasts
from bench.report.board import Board, make_boards
from bench.report.comparison import beside_the_paper, sheet_grid
from bench.report.formats import text
from bench.report.formats.latex import latex
from bench.report.grid import Section
from bench.report.leaderboard import board_grids
from bench.report.load import read_records, read_shipped, shipped_folder, warn
from bench.report.row import group_rows
from bench.report.sheet import Sheet, fill
from bench.suites.suite import PROFILES, suite_name, suite_names
from bench.tables.table import load_table

FORMATS = {"terminal": "txt", "markdown": "md", "latex": "tex", "csv": "csv", "json": "json", "html": "html"}
_LAYOUTS: dict[str, Callable[[Sequence[Section]], str]] = {
    "terminal": text.terminal,
    "markdown": text.markdown,
    "latex": latex,
}
_LISTS = {"json": text.as_json, "csv": text.as_csv}
_DEFAULT_SITE = Path("site")


def rows(records: Iterable[Record]) -> list[dict[str, Any]]:
    """The JSON rows: protocol by protocol, in the order of their ranks."""
    return [row for board in make_boards(records) for row in board.as_json()]


def render(
    runs: Path,
    *,
    suite: str | None = None,
    table: str | None = None,
    profile: str | None = None,
    format: str = "terminal",
    out: Path | None = None,
    shipped: bool = True,
    baseline: str | None = None,
) -> str:
    """The report's text or, where it goes to files, their paths."""
    format = format.lower()
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if profile is not None and profile not in PROFILES:
        raise unknown("profile", profile, PROFILES)
    if baseline is not None and table is not None:
        raise BenchError("Give --baseline or --table, not both.")
    if baseline is not None and format == "html":
        raise BenchError("The site has no differences from a baseline. Give another --format.")
    if runs == Path("leaderboards") and not runs.exists():
        runs = shipped_folder()
    if format == "json" and out is not None and out.resolve().is_relative_to(runs.resolve()):
        raise BenchError(f"JSON files under {runs} are read as records. Give an --out outside it.")
    if format == "html" and out is None:
        out = _DEFAULT_SITE
    suite = suite and suite_name(suite)

    if table is not None:
        return _render_sheet(_read_sheet(runs, table, profile, suite), format, out)
    records = _select(runs, suite, profile)
    only_own = format in _LISTS and baseline is None
    add_shipped = shipped and not only_own and runs.resolve() != shipped_folder().resolve()
    boards = make_boards(records, read_shipped(r.suite for r in records) if add_shipped else ())
    name = slug(suite or "leaderboard")
    if baseline is not None:
        name += f"-less-{slug(baseline)}"
        content = _render_differences(boards, baseline, format)
    elif format in _LISTS:
        content = _LISTS[format]([row for board in boards for row in board.as_json()])
    elif out is not None and format == "html":
        from bench.report.site.pages import write_site

        return f"{write_site(boards, out)}\n"
    else:
        content = _LAYOUTS[format](sections(boards))
    return content if out is None else _write(out, name, format, content)


def after_run(records: Sequence[Record], runs: Path, table: str | None = None) -> str:
    """What `bench run` prints: the table, or the new rows among the others of their protocol."""
    folders = sorted({runs / slug(record.suite) for record in records})
    if table is not None and records:
        sheet = fill(load_table(table), [*read_records(runs), *records], records[0].profile)
        shown = {row.identity for row in sheet.rows}
        # A run with settings of the user's own is no cell of the paper's table, so it gets its leaderboard.
        others = [
            record for row in group_rows(records) if row.identity not in shown for record in row.records
        ]
        return _render_sheet(sheet, "terminal", None) + (f"\n{after_run(others, runs)}" if others else "")
    protocols = {record.protocol for record in records}
    earlier = [each for folder in folders for each in read_records(folder) if each.protocol in protocols]
    boards = make_boards([*earlier, *records], read_shipped(record.suite for record in records))
    return text.terminal(sections(boards)) if boards else ""


def sections(boards: Iterable[Board]) -> list[Section]:
    return [Section(board.title, board_grids(board) + beside_the_paper(board)) for board in boards]


def _select(runs: Path, suite: str | None, profile: str | None) -> list[Record]:
    records = read_records(runs)
    known = {*suite_names(), *(record.suite for record in records)}
    if records and suite is not None and suite not in known:
        raise unknown("suite", suite, known)
    records = [each for each in records if suite in (None, each.suite) and profile in (None, each.profile)]
    if not records:
        wanted = f"{f' of {suite}' if suite else ''}{f' with the {profile} profile' if profile else ''}"
        raise BenchError(
            f"There are no records{wanted} in {runs}. Make some with `bench run`, "
            "or see the shipped ones with `bench report --runs leaderboards`."
        )
    return records


def _render_differences(boards: Sequence[Board], baseline: str, format: str) -> str:
    found = contrasts(boards, baseline)
    if format in _LISTS:
        return _LISTS[format]([line for contrast in found for line in contrast.as_json()])
    return _LAYOUTS[format]([contrast.section() for contrast in found])


def _read_sheet(runs: Path, name: str, profile: str | None, suite: str | None) -> Sheet:
    table = load_table(name)
    suites = {spot.entry.suite for spot in table.spots("paper")}
    if suite is not None and suite not in suites:
        raise unknown(f"suite of {name}", suite, suites)
    if not runs.exists() and runs != Path("runs"):
        warn(f"{runs} does not exist, so nothing is measured.")
    return fill(table, read_records(runs), profile, suite)


def _render_sheet(sheet: Sheet, format: str, out: Path | None) -> str:
    figures = []
    if sheet.table.figure and out is not None:
        from bench.report.formats.figures import write_figure

        figures = write_figure(sheet, out)
    if out is not None and format == "html":
        from bench.report.site.pages import write_sheet_page

        return _listed([write_sheet_page(sheet, out, bool(figures)), *figures])
    if format in _LISTS:
        content = _LISTS[format](sheet.as_json())
    else:
        content = _LAYOUTS[format]([Section("", [sheet_grid(sheet)])])
    if out is not None:
        return _write(out, sheet.table.name, format, content) + _listed(figures)
    if sheet.table.figure and format == "terminal":
        content += f"To draw it as PNG and PDF: bench report --table {sheet.table.name} --out DIR\n"
    return content


def _write(folder: Path, name: str, format: str, content: str) -> str:
    path = folder / f"{name}.{FORMATS[format]}"
    # Without a byte order mark, Excel misreads the non-ASCII letters of a CSV file.
    has_mark = format == "csv" and not content.isascii()
    write_atomically(path, content.encode("utf-8-sig" if has_mark else "utf-8"))
    return _listed([path])


def _listed(paths: Iterable[Path]) -> str:
    return "".join(f"{path}\n" for path in paths)
