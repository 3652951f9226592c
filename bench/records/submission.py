"""Checking a record, and entering it on a leaderboard. Nothing here imports torch."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bench._util.files import slug
from bench._util.hashing import digest
from bench.errors import BenchError
from bench.records.record import Credit, Record, load_record, protocol_hash
from bench.records.scores import audit_attacks, built_in_kind, headline
from bench.records.weights import (
    MAX_STORED_BYTES,
    checkpoint_files,
    entry_folder,
    find_weights,
    is_link,
    store_weights,
    weights_beside,
)
from bench.settings import INCIDENTAL, TUNABLE, Settings
from bench.suites.suite import load_suite, suite_names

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
    derived = headline(record.evaluation)
    evaluation = record.evaluation
    settings = record.settings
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
    if absent := set(evaluation.called_for or ()) - evaluation.attacks.keys():
        problems.append(f"it lacks {', '.join(sorted(absent))}, which its audit called for")
    chosen = record.checkpoints.get(settings.checkpoint)
    if chosen and chosen.weights_hash != record.weights_hash:
        problems.append(f"its weights are not those of its {settings.checkpoint} checkpoint")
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
    theirs = record.settings.model_dump(mode="json")
    problems = []
    evaluation = record.evaluation
    kinds = {name: each.threat for name, each in evaluation.attacks.items()} | dict.fromkeys(
        evaluation.paired, "paired"
    )
    for name in (*prescribed.attacks, *audit_attacks(evaluation, prescribed)):
        if name in kinds and kinds[name] != built_in_kind(name):
            problems.append(f"its verdicts for {name} are of another kind of attack")
    for key, value in prescribed.model_dump(mode="json").items():
        if theirs[key] == value or _is_incidental(key, record, prescribed):
            continue
        if key not in TUNABLE:
            problems.append(f"{key} is {theirs[key]}, and the suite prescribes {value}")
        elif record.overrides.get(key, ...) != theirs[key]:
            problems.append(
                f"{key} is {theirs[key]}, not the suite's {value}, and is not among its overrides"
            )
    return problems


def _is_incidental(key: str, record: Record, prescribed: Settings) -> bool:
    """Whether the record's value leaves it on the suite's board. Tracking does not, if it picks the checkpoint."""
    if key not in INCIDENTAL:
        return False
    changed = prescribed.model_copy(update={key: getattr(record.settings, key)})
    usual_board = protocol_hash(record.suite, record.profile, prescribed, record.data.hash)
    return protocol_hash(record.suite, record.profile, changed, record.data.hash) == usual_board


def missing_attacks(record: Record) -> list[str]:
    """The attacks of its protocol that a record lacks. It is not ranked until it has them."""
    ran = record.evaluation.attacks.keys() | record.evaluation.paired.keys()
    return [name for name in record.settings.attacks if name not in ran]


def submit(
    run: Path,
    board: Path,
    credit: Credit,
    warn: Callable[[str], None],
    *,
    weights_url: str | None = None,
    incomplete: bool = False,
    replace: bool = False,
) -> Path:
    """Writes the run's record under `board`, with its weights if they are small, and returns where."""
    for kind, link in (("--paper", credit.paper), ("--code", credit.code), ("--weights-url", weights_url)):
        if link is not None and not is_link(link):
            raise BenchError(f"{kind} takes a link that starts with https://, but got '{link}'.")
    source, record = _eligible_record(run, incomplete)
    entry = _entry_path(record, board)
    changes = {
        "credit": record.credit.model_copy(update=credit.model_dump(exclude_none=True)),
        "weights_url": weights_url or record.weights_url,
    }
    record = portable(record).model_copy(update=changes)
    if entry.exists():
        record = _over_earlier_entry(record, entry, replace)

    try:
        files = _storable_files(record, source, entry)
    except BenchError as error:
        # A record alone is still an entry, and scripts that submit one must not stop here.
        files = []
        if record.weights_url is None:
            warn(
                f"{entry} has no weights, so nobody can check its verdicts or attack it. {error} "
                "Publish the weights file, and submit again with --weights-url."
            )
    store_weights(entry, files)
    record.save(entry)
    if missing := missing_attacks(record):
        warn(f"{entry} is not ranked until it has {', '.join(missing)}. Run: bench attack {entry}")
    return entry


def _eligible_record(run: Path, incomplete: bool) -> tuple[Path, Record]:
    refusals = []
    for path in records_of(run):
        record = load_record(path)
        problems = inconsistencies(record) or departures(record)
        if not incomplete and (missing := missing_attacks(record)):
            problems.append(
                f"it lacks {', '.join(missing)}; run it again without --attack, which does not retrain, "
                "or enter it unranked with --incomplete"
            )
        if not problems:
            return path, record
        refusals.append(f"{path} cannot be submitted: {'; '.join(problems)}.")
    raise BenchError("\n".join(refusals))


def _entry_path(record: Record, board: Path) -> Path:
    changes = {key: value for key, value in record.overrides.items() if key not in INCIDENTAL}
    variant = f"-{digest(changes)[:6]}" if changes else ""
    name = f"{slug(record.method)}-{record.profile}-seed{record.seed}{variant}.json"
    return board / slug(record.suite) / name


def _over_earlier_entry(record: Record, entry: Path, replace: bool) -> Record:
    """The record to write in the entry's place. Giving an entry its weights needs no --replace."""
    try:
        earlier = load_record(entry)
    except BenchError:
        if replace:
            return record
        raise
    same_weights = earlier.weights_hash == record.weights_hash
    if same_weights and record.weights_url is None:
        record = record.model_copy(update={"weights_url": earlier.weights_url})
    ignored = {"format"} if earlier.weights_url else {"format", "weights_url"}
    if replace or earlier.model_dump(exclude=ignored) == record.model_dump(exclude=ignored):
        return record
    added = [name for name in earlier.evaluation.attacks if name not in record.evaluation.attacks]
    if same_weights and added:
        raise BenchError(
            f"{entry} already holds this run, and also {', '.join(added)}, which --replace would drop. "
            "To change its credit or its URL, submit the entry itself with --replace."
        )
    raise BenchError(
        f"{entry} already holds another entry. Give your method its own name, or pass --replace."
    )


def _storable_files(record: Record, source: Path, entry: Path) -> list[Path]:
    """The checkpoint to keep beside the entry. A BenchError says why there is none."""
    try:
        place = weights_beside(source)
        if place is None:
            raise BenchError(f"There is no checkpoint beside {source}.")
        weights = find_weights(record, place)
    except BenchError as error:
        try:
            weights = find_weights(record, entry_folder(entry))  # From an earlier submission.
        except BenchError:
            raise error from None
    files = checkpoint_files(weights)
    size = sum(file.stat().st_size for file in files)
    if size >= MAX_STORED_BYTES:
        raise BenchError(
            f"{weights} takes {size / 1e6:.1f} MB, and only a checkpoint under "
            f"{MAX_STORED_BYTES / 1e6:g} MB is stored."
        )
    return files


def portable(record: Record) -> Record:
    """The record without the folders of the machine that made it."""
    values = record.model_dump(mode="json")
    for index, option in enumerate(record.command[:-1]):
        if option == "--suite":
            values["command"][index + 1] = record.suite
    for key in ("command", "hyperparameters", "overrides", "model", "environment", "notes"):
        values[key] = without_folders(values[key])
    for verdicts in values["evaluation"]["attacks"].values():
        verdicts["notes"] = without_folders(verdicts["notes"])
    return Record.model_validate(values)


def without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_folders(each) for each in value]
    if not isinstance(value, str):
        return value
    key, equals, rest = value.partition("=") if re.match(r"[\w.-]+=", value) else ("", "", value)
    if not (path := Path(rest)).is_absolute():
        return _ABSOLUTE.sub("", value)
    inside = path.is_relative_to(Path.cwd())
    return f"{key}{equals}{path.relative_to(Path.cwd()).as_posix() if inside else path.name}"
