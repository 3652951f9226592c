"""Each format is read back by a program that users read it with."""

import csv
import io
import json
import os
import runpy
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_records import CLASSES, make_record, save
from markdown_it import MarkdownIt

from bench.records.record import Credit, Flag
from bench.report.formats.latex import escape
from bench.report.formats.text import markdown
from bench.report.grid import Box, Grid, Note, Section, printable
from bench.report.rendering import render
from bench.tables.table import table_names

NAMES = [
    "<script>alert(1)</script>",
    "a|b_c & d",
    "=SUM(1)",
    "Müller-β 防御",
    r"[x](y) *z* \input{w} 5% $#~^--`",
]


def need(program):
    if not shutil.which(program) and os.environ.get("CI") != "true":
        pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    records = [
        make_record(
            name,
            robust=60 - 10 * i,
            class_names=[name, *CLASSES[1:]],
            flags=[Flag(name="gradient-masking", detail=name)] * (i % 2),
            credit=Credit(author=name, paper='https://example.org/a_(b)?"<c>', code="javascript:alert(1)"),
        )
        for i, name in enumerate(NAMES)
    ]
    records += [make_record("fedcart", robust=5, seed=seed) for seed in (0, 1)]
    records.append(make_record("partial", attacks={}))
    return save(tmp_path_factory.mktemp("runs"), *records)


def texts(html, wanted):
    """The text of each `wanted` element, and every tag."""
    found, tags, inside = [], set(), []

    class Parser(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)
            if tag == wanted:
                found.append("")
                inside.append(tag)

        def handle_endtag(self, tag):
            if tag == wanted:
                inside.pop()

        def handle_data(self, data):
            if inside:
                found[-1] += data

    Parser().feed(html)
    return found, tags


def to_html(text):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)


def test_names_stay_text_in_markdown_json_csv_and_the_terminal(runs):
    cells, tags = texts(to_html(render(runs, format="markdown", shipped=False)), "td")
    assert set(NAMES) <= set(cells)
    assert tags <= {"h2", "h3", "table", "thead", "tbody", "tr", "th", "td", "strong", "ins", "ul", "li", "a"}
    assert [row["method"] for row in json.loads(render(runs, format="json"))][:5] == NAMES
    methods = [row["method"] for row in csv.DictReader(io.StringIO(render(runs, format="csv")))]
    assert methods[:5] == [f"'{name}" if name.startswith("=") else name for name in NAMES]
    assert all(name in render(runs) for name in NAMES)


@given(st.text(st.sampled_from("a1 .)-+=!\\`*_[]<>|&~$#;é\n\x1b"), min_size=1).map(str.strip).filter(bool))
def test_any_text_survives_markdown(name):
    html = to_html(
        markdown([Section("", [Grid("T", ("A",), [("B",)], [[Box(name), Box("1")]], [Note(name)])])])
    )
    assert texts(html, "td")[0] == [printable(name), "1"]
    assert texts(html, "li")[0] == [printable(name)]


def test_a_name_cannot_steer_the_terminal(tmp_path):
    text = render(save(tmp_path, make_record("a\x1b[2J\nb\u202e")))
    assert r"a\x1b[2J\nb\u202e" in text and "\x1b" not in text


def test_latex_compiles_and_keeps_names(runs, tmp_path):
    need("pdflatex")
    parts = [render(runs, format="latex", shipped=False)]
    parts += [render(runs, table=name, format="latex") for name in table_names()]
    parts.append(
        " ".join(escape(chr(code)) for code in (*range(0x20, 0x400), *range(0x1E00, 0x1F00), 0x1F600))
    )
    body = "\\clearpage\n".join(parts)
    source = (
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    )
    (tmp_path / "all.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "all.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-1500:]
    assert "Float too large" not in result.stdout
    assert r"a\textbar{}b\_c \& d" in source and r"\textless{}script\textgreater{}" in source
    assert r"M\"{u}ller-\ensuremath{\beta}" in source and r"\input" not in source


@pytest.fixture(scope="module")
def browser():
    need("chromium")
    from playwright.sync_api import sync_playwright

    launch = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "site_picture.py"))[
        "launch_chromium"
    ]
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.mark.parametrize("width", [1280, 375])
def test_the_site_works_from_disk(browser, runs, tmp_path, width):
    index = Path(render(runs, format="html", out=tmp_path, shipped=False).strip())
    page, requests, problems = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("pageerror", "dialog", "requestfailed"):
        page.on(event, lambda problem: problems.append(problem))

    def fits():
        return page.evaluate("document.documentElement.scrollWidth") <= width

    page.goto(index.as_uri())
    board = page.locator("table").first
    names = board.locator("td.name")
    assert names.all_inner_texts() == [*NAMES, "fedcart", "partial"] and fits()
    assert board.locator("tbody tr").first.locator("small").first.inner_text() == "50.2–69.1"
    assert board.locator(".warning").all_inner_texts() == ["Gradient masking"] * 2
    board.get_by_role("button", name="Worst case").dblclick()
    assert names.all_inner_texts() == ["fedcart", *reversed(NAMES), "partial"]
    assert not page.locator("a[href^=javascript]").count()

    board.get_by_role("link", name=NAMES[0]).click()
    page.wait_for_url("**/entries/*")
    assert page.locator("h1").inner_text() == NAMES[0] and fits()
    natural, worst = (bar.bounding_box()["width"] for bar in page.locator(".class").first.locator("i").all())
    assert worst / natural == pytest.approx(60 / 80, abs=0.01)
    assert (page.locator("polyline").count(), page.locator(".mix tbody tr").count()) == (3, 5)
    assert f"--method '{NAMES[0]}'" in page.locator("pre").inner_text()
    assert not problems and all(url.startswith(tmp_path.as_uri()) for url in requests)


def test_the_site_drops_its_old_entries_and_nothing_else(tmp_path):
    site = tmp_path / "site"
    render(save(tmp_path / "old", make_record("a"), make_record("b")), format="html", out=site, shipped=False)
    (site / "entries" / "mine.html").write_text("mine")
    render(save(tmp_path / "new", make_record("a")), format="html", out=site, shipped=False)
    assert len(list((site / "entries").iterdir())) == 2 and (site / "entries" / "mine.html").exists()
