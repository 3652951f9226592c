"""`python -m bench.report.publish`, in a checkout, makes reports/ from leaderboards/."""

import shutil
import sys
from pathlib import Path

from bench._util.files import slug, write_atomically
from bench.errors import BenchError
from bench.records.record import load_record, record_paths
from bench.report.board import make_boards
from bench.report.comparison import sheet_grid
from bench.report.formats import text
from bench.report.grid import Section
from bench.report.rendering import sections
from bench.report.sheet import fill
from bench.report.site.pages import site_files
from bench.tables.table import load_table, table_names

GENERATED = ("suites", "tables", "site")


def report_files(leaderboards: Path) -> dict[str, str]:
    """Each file's content, by its path under reports/. Here a damaged record is an error."""
    records = [load_record(path) for path in record_paths(leaderboards)]
    boards, files = make_boards(records), {}
    for suite in sorted({record.suite for record in records}):
        own = [board for board in boards if board.first.suite == suite]
        files[f"suites/{slug(suite)}.md"] = text.markdown(sections(own))
        files[f"suites/{slug(suite)}.json"] = text.as_json([row for board in own for row in board.as_json()])
    for table in map(load_table, table_names()):
        if (sheet := fill(table, records, None)).measured:
            files[f"tables/{table.name}.md"] = text.markdown([Section("", [sheet_grid(sheet)])])
    return files | {f"site/{name}": page for name, page in (site_files(boards) if boards else {}).items()}


def publish(leaderboards: Path, reports: Path) -> None:
    if not leaderboards.is_dir():
        raise BenchError(f"There is no {leaderboards}/ here. Run this at the top of the checkout.")
    files = report_files(leaderboards)
    for folder in GENERATED:
        shutil.rmtree(reports / folder, ignore_errors=True)
    for name, content in files.items():
        write_atomically(reports / name, content.encode())
    print(f"Wrote {len(files)} files to {reports}/.")


if __name__ == "__main__":
    try:
        publish(Path("leaderboards"), Path("reports"))
    except BenchError as error:
        sys.exit(f"Error: {error}")
