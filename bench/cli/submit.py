"""`bench submit` and `bench verify`."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from bench.errors import BenchError


def submit(
    run: Annotated[list[Path], typer.Argument(help="A run's folder, or its record; repeatable.")],
    author: Annotated[str | None, typer.Option(help="Who made the entry.")] = None,
    paper: Annotated[str | None, typer.Option(help="A link to the paper.")] = None,
    code: Annotated[str | None, typer.Option(help="A link to the code.")] = None,
    to: Annotated[Path, typer.Option(help="The leaderboards folder.")] = Path("leaderboards"),
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite an entry of the same name.")] = False,
) -> None:
    """Check that a run follows its suite's protocol, and write its record to the leaderboard."""
    from bench import submission
    from bench.record import Credit

    credit = Credit(author=author, paper=paper, code=code)
    _print_each(run, lambda path: submission.submit(path, to, credit, replace=replace))


def verify(
    record: Annotated[list[Path], typer.Argument(help="A record, a run's folder or a folder of records.")],
    checkpoint: Annotated[
        Path | None, typer.Option(help="The run's folder or checkpoint. Default: the one beside the record.")
    ] = None,
    sample: Annotated[int, typer.Option(min=2, help="Examples to attack again, for each attack.")] = 64,
    seed: Annotated[int | None, typer.Option(min=0, help="Draws the sample. Default: a random one.")] = None,
    plugin: Annotated[list[Path] | None, typer.Option(help="A file with an attack that it used.")] = None,
) -> None:
    """Check that a record's numbers follow from its verdicts, and those from its checkpoint."""
    from bench.record import record_paths

    paths = [path for each in record for path in (record_paths(each) if each.is_dir() else [each])]
    if not paths:
        raise BenchError(f"There is no record under {', '.join(map(str, record))}.")

    def verdict(path: Path) -> str:
        try:
            checks = _verify(path, checkpoint, sample, secrets.randbits(32) if seed is None else seed, plugin)
        except BenchError as error:
            raise BenchError(f"{path} fails: {error}") from error
        return "\n  ".join([f"{path}: verified", *checks])

    _print_each(paths, verdict)


def _print_each(paths: list[Path], result: Callable[[Path], object]) -> None:
    """One path's refusal stops no other. All are raised together at the end."""
    failures = []
    for path in paths:
        try:
            print(result(path))
        except BenchError as error:
            failures.append(str(error))
    if failures:
        raise BenchError("\n".join(failures))


def _verify(
    path: Path, checkpoint: Path | None, sample: int, seed: int, plugins: list[Path] | None
) -> list[str]:
    from bench.record import load_record
    from bench.submission import LEADERBOARDS, departures, inconsistencies

    record = load_record(path)
    if problems := inconsistencies(record):
        raise BenchError(f"{'; '.join(problems)}.")
    checks = ["Its numbers follow from its verdicts."]
    if not (problems := departures(record)):
        checks.append(f"It follows the protocol of {record.suite}, profile {record.profile}.")
    elif path.resolve().parent.parent.name == LEADERBOARDS:
        raise BenchError(f"{'; '.join(problems)}.")
    else:
        checks.append(f"It could not be submitted: {'; '.join(problems)}.")
    if checkpoint is None and not (path.parent / "checkpoint").is_dir():
        return [*checks, "Its verdicts were not checked: that needs --checkpoint."]

    from bench.evaluation.replay import replay
    from bench.progress import Progress

    return checks + replay(record, checkpoint or path.parent, sample, seed, plugins or (), Progress(True))
