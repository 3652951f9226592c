"""The static site. It makes no outside request, and works from disk."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from bench._util.files import write_atomically
from bench.errors import BenchError
from bench.report import words
from bench.report.board import Board
from bench.report.comparison import beside_the_paper, sheet_grid
from bench.report.grid import printable
from bench.report.leaderboard import board_grids
from bench.report.row import Row
from bench.report.sheet import Sheet
from bench.report.site.entry import entry_facts

_TEMPLATES = Path(__file__).parent / "templates"
_ASSETS = ("site.css", "site.js")
_OUR_MARK = b'<meta name="generator" content="fedrobustbench">'
_ENTRY_NAME = re.compile(r"[0-9a-f]{20}(-shipped)?\.html")


def site_files(boards: Sequence[Board]) -> dict[str, str]:
    """Each file's content, by its path in the site."""
    pages, files = _environment(), _assets()
    sections = [(board, board_grids(board, site=True), beside_the_paper(board)) for board in boards]
    files["index.html"] = pages.get_template("index.html").render(root="", sections=sections)
    for board in boards:
        for place in next(iter(board.rankings.values())):
            facts = entry_facts(board, place)
            files[_address(place.row)] = pages.get_template("entry.html").render(
                root="../", board=board, **facts
            )
    return files


def write_site(boards: Sequence[Board], folder: Path) -> Path:
    files = site_files(boards)
    _write(files, folder, "index.html")
    for path in (folder / "entries").iterdir():
        if _ENTRY_NAME.fullmatch(path.name) and f"entries/{path.name}" not in files:
            path.unlink()
    return folder / "index.html"


def write_sheet_page(sheet: Sheet, folder: Path, has_figure: bool) -> Path:
    name = f"{sheet.table.name}.html"
    template = _environment().get_template("table.html")
    page = template.render(root="", table=sheet.table, grid=sheet_grid(sheet), has_figure=has_figure)
    _write({**_assets(), name: page}, folder, name)
    return folder / name


def _write(files: dict[str, str], folder: Path, main_page: str) -> None:
    page = folder / main_page
    if page.is_file() and _OUR_MARK not in page.read_bytes():
        raise BenchError(f"{page} is not a page of ours, and would be replaced. Give another --out.")
    for name, content in files.items():
        write_atomically(folder / name, content.encode())


def _assets() -> dict[str, str]:
    return {f"fedrobustbench/{name}": (_TEMPLATES / name).read_text(encoding="utf-8") for name in _ASSETS}


def _address(row: Row) -> str:
    return f"entries/{row.identity}{row.examples[:4]}{'-shipped' * row.shipped}.html"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        finalize=lambda value: (
            printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
    )
    environment.globals |= {"words": words, "address": _address}
    return environment
