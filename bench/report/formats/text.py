"""Grids for the terminal and for Markdown, and rows as JSON and CSV."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

from tabulate import tabulate

from bench.report.grid import Box, Grid, Section, printable

_MOST_COLUMNS = 10
_LONGEST_GROUP = 12
_NOTE_WIDTH = 110
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#]")
_LIST_MARKER = re.compile(r"^(\s*\d*)([-+=.)])(?=\s|$|[-=])")
_NOT_IN_CSV = ("flag_details", "class_names", "per_class", "hyperparameters", "group_intervals")


def terminal(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        title = printable(section.title)
        blocks += [f"{title}\n{'=' * min(len(title), _NOTE_WIDTH)}"] if title else []
        for grid in _narrow(section.grids):
            levels = [
                [text for name, span in level for text in (name, *[""] * (span - 1))]
                for level in grid.header()
            ]
            stubs = [[*[""] * (len(levels) - 1), title] for title in grid.stubs]
            headers = ["\n".join(map(printable, each)) for each in (*stubs, *zip(*levels, strict=True))]
            lines = [[printable(box.text) for box in line] for line in grid.lines]
            notes = [
                " ".join([note.text, *(f"[{name}: {url}]" for name, url in note.links)])
                for note in grid.notes
            ]
            table = _tabulate(grid, lines, headers, "simple")
            blocks.append("\n".join([printable(grid.title), table, *map(_wrap, notes)]))
    return "\n\n".join(blocks) + "\n"


def markdown(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        blocks += [f"## {_escape(section.title)}"] if section.title else []
        for grid in _narrow(section.grids):
            headers = [*grid.stubs, *(" ".join(column) for column in grid.columns)]
            lines = [[_markdown_box(box) for box in line] for line in grid.lines]
            blocks += [f"### {_escape(grid.title)}", _tabulate(grid, lines, [*map(_escape, headers)], "pipe")]
            notes = []
            for note in grid.notes:
                links = [f"[{name}]({quote(url, safe=':/?#@%=+,;~&')})" for name, url in note.links]
                notes.append(" ".join(["-", _LIST_MARKER.sub(r"\1\\\2", _escape(note.text)), *links]))
            blocks += ["\n".join(notes)] if notes else []
    return "\n\n".join(blocks) + "\n"


def as_json(rows: Sequence[dict[str, Any]]) -> str:
    """A row to a line, so that a change to one shows as one line of a diff."""
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n" if rows else "[]\n"


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    flat = [dict(_flatten({k: v for k, v in row.items() if k not in _NOT_IN_CSV}, "")) for row in rows]
    names = list(dict.fromkeys(name for row in flat for name in row))
    # A row without a nest of values, such as one seed's `spread`, needs no column of its own for that.
    names = [name for name in names if not any(other.startswith(f"{name}.") for other in names)]
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows(
        [_csv_value(value) for value in line] for line in (names, *(map(r.get, names) for r in flat))
    )
    return output.getvalue()


def _narrow(grids: Sequence[Grid]) -> Iterator[Grid]:
    """Plain text cannot span a heading over columns, so groups with long names get a table each."""
    for grid in grids:
        longest = max((len(column[0]) for column in grid.columns if len(column) > 1), default=0)
        yield from grid.parts(1 if longest > _LONGEST_GROUP else _MOST_COLUMNS)


def _tabulate(grid: Grid, lines: list[list[str]], headers: list[str], style: str) -> str:
    align = ["left"] * len(grid.stubs) + ["right"] * len(grid.columns)
    return tabulate(lines, headers, style, disable_numparse=True, colalign=align if lines else None)


def _wrap(note: str) -> str:
    return textwrap.fill(
        printable(note), _NOTE_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _escape(text: str) -> str:
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
    return _MARKDOWN_SPECIAL.sub(lambda found: entities.get(found[0], f"\\{found[0]}"), printable(text))


def _markdown_box(box: Box) -> str:
    # GitHub drops <u>.
    return {"best": "**{}**", "second": "<ins>{}</ins>", None: "{}"}[box.mark].format(_escape(box.text))


def _flatten(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list) and (prefix == "intervals." or key.endswith("_interval")):
            yield from _flatten(dict(zip(("low", "high"), value, strict=True)), f"{prefix}{key}.")
        else:
            yield prefix + key, "; ".join(map(str, value)) if isinstance(value, list) else value


def _csv_value(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
