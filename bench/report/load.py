"""Reading the records of a runs folder, and those that ship with the package."""

import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from bench._util.files import slug
from bench.errors import BenchError
from bench.records.record import Record, load_record, record_paths
from bench.report.grid import printable


def warn(message: str) -> None:
    print(f"Warning: {printable(message)}", file=sys.stderr)


def read_records(folder: Path) -> list[Record]:
    """A damaged record is named and left out."""
    records = []
    for path in [folder] if folder.is_file() else record_paths(folder):
        try:
            records.append(load_record(path))
        except BenchError as error:
            warn(f"{str(error).rstrip('.')}. It is left out.")
    return records


def shipped_folder() -> Path:
    return Path(import_module("bench.leaderboards").__path__[0])


def read_shipped(suites: Iterable[str]) -> list[Record]:
    folders = sorted({shipped_folder() / slug(suite) for suite in suites})
    return [record for folder in folders for record in read_records(folder)]
