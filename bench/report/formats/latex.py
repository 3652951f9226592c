"""Grids as booktabs tables, which pdfLaTeX, XeLaTeX and LuaLaTeX all compile."""

import re
import string
import unicodedata
from collections.abc import Sequence
from functools import cache

from bench.report.grid import Box, Grid, Section, printable

_MOST_COLUMNS = 12
_MOST_LINES = 45
_PREAMBLE = r"% Needs \usepackage{booktabs,graphicx}. Best in bold, second underlined."
_COMMANDS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Braces keep these from being read as part of the \\ before them.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
}
_MATH = {
    "±": r"\pm",
    "×": r"\times",
    "≈": r"\approx",
    "≥": r"\geq",
    "∞": r"\infty",
    "†": r"\dagger",
    "↑": r"\uparrow",
    "↓": r"\downarrow",
    "✓": r"\surd",
    "′": "'",
    "ε": r"\varepsilon",
    "λ": r"\lambda",
    **{letter: "\\" + unicodedata.name(letter).split()[-1].lower() for letter in "αβγδζηθικμνξπρστυφχψω"},
}
# What pdfLaTeX's default font encoding can set.
_LETTERS = "ßæÆøØœŒłŁı"
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def latex(sections: Sequence[Section]) -> str:
    tables = [
        _table(section.title, part, start)
        for section in sections
        for grid in section.grids
        for part in grid.parts(_MOST_COLUMNS)
        for start in range(0, max(1, len(part.lines)), _MOST_LINES)
    ]
    return "\n\n".join([_PREAMBLE, *tables]) + "\n"


def escape(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", printable(text))))
    return re.sub("-(?=-)", "-{}", escaped)


def _table(section: str, grid: Grid, start: int) -> str:
    """A float cannot break across pages, so a long grid is several."""
    stubs, levels = len(grid.stubs), grid.header()
    head = []
    for level in levels[:-1]:
        groups = [rf"\multicolumn{{{span}}}{{c}}{{{escape(name)}}}" for name, span in level]
        head.append(_line([*[""] * stubs, *groups]))
        first = stubs + 1
        for name, span in level:
            head += [rf"\cmidrule(lr){{{first}-{first + span - 1}}}"] if name else []
            first += span
    head.append(_line([*map(escape, grid.stubs), *(escape(name) for name, _ in levels[-1])]))
    body = []
    for i, line in enumerate(grid.lines[start : start + _MOST_LINES], start):
        body += [r"\addlinespace[2pt]"] if i in grid.rules and i > start else []
        body.append(_line([*map(_box, line)]))
    notes = [" ".join([note.text, *(url for _, url in note.links)]) for note in grid.notes]
    is_last = start + _MOST_LINES >= len(grid.lines)
    caption = ": ".join(filter(None, [section, grid.title])) + (" (continued)" if start else "")
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            r"\centering\small",
            rf"\caption{{{escape(caption)}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * stubs}{'r' * len(grid.columns)}}}",
            r"\toprule",
            *head,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            *([r"\par\smallskip\footnotesize\raggedright", *map(escape, notes)] if notes and is_last else []),
            r"\end{table}",
        ]
    )


def _line(texts: list[str]) -> str:
    return " & ".join(texts) + r" \\"


def _box(box: Box) -> str:
    command = {"best": r"\textbf", "second": r"\underline", None: None}[box.mark]
    return f"{command}{{{escape(box.text)}}}" if command else escape(box.text)


@cache
def _character(character: str) -> str:
    if character in _MATH:
        return rf"\ensuremath{{{_MATH[character]}}}"
    if character in _COMMANDS or character.isascii() or character in _LETTERS:
        return _COMMANDS.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    if parts[0] in string.ascii_letters and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    # pdfLaTeX has no glyph for it and would stop, so there it prints its code point. \relax ends the name.
    return rf"\ifdefined\Umathcode\relax {character}\else{{[U+{ord(character):04X}]}}\fi{{}}"
