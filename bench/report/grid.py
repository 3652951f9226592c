"""A table ready to be written in any format. Its text is raw: each writer escapes it."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from bench.report.row import Row, Stat

MISSING = "–"
_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_OVERRIDES = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


@dataclass
class Box:
    text: str = ""
    value: float | None = None
    """What it sorts by."""
    mark: Literal["best", "second"] | None = None
    interval: str = ""
    warning: bool = False
    row: Row | None = None
    """The entry that it names."""


@dataclass(frozen=True)
class Note:
    text: str
    links: tuple[tuple[str, str], ...] = ()


@dataclass
class Grid:
    title: str
    stubs: tuple[str, ...]
    """The titles of the leading columns, which name a line."""
    columns: Sequence[tuple[str, ...]]
    """Each value column's title, after those of the groups it is in."""
    lines: list[list[Box]]
    notes: list[Note] = field(default_factory=list)
    rules: frozenset[int] = frozenset()
    """The lines that start a block."""

    def header(self) -> list[list[tuple[str, int]]]:
        """The value columns' titles, level by level, each with the number of columns it spans."""
        depth = max(map(len, self.columns))
        padded = [("",) * (depth - len(column)) + column for column in self.columns]
        groups = [
            [(path[-1], len(list(run))) for path, run in groupby(column[:level] for column in padded)]
            for level in range(1, depth)
        ]
        return [*groups, [(column[-1], 1) for column in padded]]

    def parts(self, most_columns: int) -> list["Grid"]:
        """Split between column groups to fit a page. A group that is alone moves into the title."""
        runs = [list(run) for _, run in groupby(enumerate(self.columns), lambda each: each[1][:-1][:1])]
        chunks = [runs[0]]
        for run in runs[1:]:
            if len(chunks[-1]) + len(run) <= most_columns:
                chunks[-1] += run
            else:
                chunks.append(run)
        parts = []
        for chunk in chunks:
            title, columns = self.title, [column for _, column in chunk]
            if min(map(len, columns)) > 1 and len({column[0] for column in columns}) == 1:
                title, columns = f"{title}: {columns[0][0]}", [column[1:] for column in columns]
            kept = [*range(len(self.stubs)), *(len(self.stubs) + i for i, _ in chunk)]
            lines = [[line[i] for i in kept] for line in self.lines]
            notes = self.notes if chunk is chunks[-1] else []
            parts.append(replace(self, title=title, columns=columns, lines=lines, notes=notes))
        return parts


@dataclass(frozen=True)
class Section:
    title: str
    grids: list[Grid]


def number(stat: Stat | None, decimals: int = 2, scale: float = 100) -> Box:
    if stat is None:
        return Box(MISSING)
    spread = "" if stat.spread is None else f" ± {scale * stat.spread:.{decimals}f}"
    return Box(f"{scale * stat.mean:.{decimals}f}{spread}", round(scale * stat.mean, decimals))


def interval(bounds: Sequence[float] | None) -> str:
    return f"{100 * bounds[0]:.1f}–{100 * bounds[1]:.1f}" if bounds else ""


def mark_best(rivals: Sequence[Box], *, lowest: bool = False) -> None:
    """Values that print alike share a mark. The last is never second, and equals all round get no mark."""
    values = sorted({box.value for box in rivals if box.value is not None}, reverse=not lowest)
    for box in rivals:
        if len(values) > 1 and box.value == values[0]:
            box.mark = "best"
        elif len(values) > 2 and box.value == values[1]:
            box.mark = "second"


def printable(text: str) -> str:
    """One line, with nothing that could steer a terminal or reorder the text around it."""
    if text.isprintable():
        return text
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in _UNPRINTABLE or character in _DIRECTION_OVERRIDES
        else character
        for character in text
    )
