"""Checking a record, and entering it on a leaderboard. Nothing here imports torch."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from bench.errors import BenchError
from bench.files import slug
from bench.hashing import digest
from bench.record import Credit, Record, load_record
from bench.scores import headline
from bench.settings import INCIDENTAL, TUNABLE
from bench.suites import load_suite, suite_names

LEADERBOARDS = "leaderboards"
_ABSOLUTE = re.compile(r"(?<![\w:/.~])(?:/|[A-Za-z]:[\\/])(?:[^\s/\\'\"]+[/\\])+")


def records_of(run: Path) -> list[Path]:
    """The records that a path names: itself, or those in a run's folder."""
    paths = sorted(run.glob("record-*.json")) if run.is_dir() else [run]
    if not paths or not run.exists():
        raise BenchError(
            f"{run} is neither a record nor the folder of a finished run, such as runs/SUITE/METHOD-...; "
            "`bench run` prints each run's folder."
        )
    return paths


def inconsistencies(record: Record) -> list[str]:
    """Where a record contradicts itself."""
    derived, evaluation, settings = headline(record.evaluation), record.evaluation, record.settings
    problems = [
        f"its {name} is {record.scores.get(name, 'missing')}, "
        f"but its verdicts give {derived.get(name, 'none')}"
        for name in sorted(derived.keys() | record.scores.keys())
        if not math.isclose(record.scores.get(name, math.nan), derived.get(name, math.nan), abs_tol=1e-12)
    ]
    counts = record.data.client_counts
    if {len(row) for row in counts} != {len(evaluation.class_names)}:
        problems.append("its clients' class counts do not match its classes")
    elif evaluation.train_counts != np.sum(counts, axis=0).tolist():
        problems.append("its training counts are not the sum of its clients' counts")
    if [entry.round for entry in record.history] != list(range(1, settings.rounds + 1)):
        problems.append(f"its history does not hold the {settings.rounds} rounds of its settings")
    if len(evaluation.labels) > (settings.test_size or math.inf):
        problems.append(f"it has {len(evaluation.labels)} verdicts for a test_size of {settings.test_size}")
    return problems


def departures(record: Record) -> list[str]:
    """Why a record may not stand on its suite's leaderboard."""
    if record.profile == "smoke":
        return ["smoke runs are never ranked; use --profile small or paper"]
    if record.settings.split != "test":
        return ["it was evaluated on the validation split"]
    if record.suite not in suite_names():
        return [f"'{record.suite}' is not a shipped suite; add its file to bench/suites/ first"]
    prescribed = load_suite(record.suite, record.profile).settings(record.method)
    theirs, problems = record.settings.model_dump(mode="json"), []
    for key, value in prescribed.model_dump(mode="json").items():
        if theirs[key] == value or key in INCIDENTAL:
            continue
        if key not in TUNABLE:
            problems.append(f"{key} is {theirs[key]}, and the suite prescribes {value}")
        elif record.overrides.get(key, ...) != theirs[key]:
            problems.append(
                f"{key} is {theirs[key]}, not the suite's {value}, and is not among its overrides"
            )
    ran = record.evaluation.attacks.keys() | record.evaluation.paired.keys()
    if missing := [name for name in prescribed.attacks if name not in ran]:
        problems.append(
            f"it lacks {', '.join(missing)}; run it again without --attack, which does not retrain"
        )
    return problems


def submit(run: Path, board: Path, credit: Credit, *, replace: bool = False) -> Path:
    """Writes the run's record under `board`, and returns where."""
    for kind, link in (("--paper", credit.paper), ("--code", credit.code)):
        if link is not None and not re.fullmatch(r"https?://\S+", link):
            raise BenchError(f"{kind} takes a link that starts with https://, but got '{link}'.")
    refusals = []
    for path in records_of(run):
        record = load_record(path)
        if problems := inconsistencies(record) or departures(record):
            refusals.append(f"{path} cannot be submitted: {'; '.join(problems)}.")
            continue
        given = record.credit.model_copy(update=credit.model_dump(exclude_none=True))
        return _enter(_portable(record).model_copy(update={"credit": given}), board, replace)
    raise BenchError("\n".join(refusals))


def _enter(record: Record, board: Path, replace: bool) -> Path:
    changes = {key: value for key, value in record.overrides.items() if key not in INCIDENTAL}
    variant = f"-{digest(changes)[:6]}" if changes else ""
    name = f"{slug(record.method)}-{record.profile}-seed{record.seed}{variant}.json"
    path = board / slug(record.suite) / name
    if path.exists() and not replace and load_record(path).model_dump() != record.model_dump():
        raise BenchError(
            f"{path} already holds another entry. Give your method its own name, or pass --replace."
        )
    record.save(path)
    return path


def _portable(record: Record) -> Record:
    """The record without the folders of the machine that made it."""
    values = record.model_dump(mode="json")
    for index, option in enumerate(record.command[:-1]):
        if option == "--suite":
            values["command"][index + 1] = record.suite
    for key in ("command", "hyperparameters", "overrides", "model", "environment", "notes"):
        values[key] = _without_folders(values[key])
    for verdicts in values["evaluation"]["attacks"].values():
        verdicts["notes"] = _without_folders(verdicts["notes"])
    return Record.model_validate(values)


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_folders(each) for each in value]
    if not isinstance(value, str):
        return value
    key, equals, rest = value.partition("=") if re.match(r"[\w.-]+=", value) else ("", "", value)
    if not (path := Path(rest)).is_absolute():
        return _ABSOLUTE.sub("", value)
    inside = path.is_relative_to(Path.cwd())
    return f"{key}{equals}{path.relative_to(Path.cwd()).as_posix() if inside else path.name}"
