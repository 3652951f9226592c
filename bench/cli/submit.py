"""`bench submit`, `bench verify` and `bench attack`."""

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
    weights_url: Annotated[
        str | None, typer.Option(help="A direct link to the weights file, for one of 2 MB or more.")
    ] = None,
    incomplete: Annotated[
        bool, typer.Option("--incomplete", help="Enter a run that lacks some attacks, unranked.")
    ] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite an entry of the same name.")] = False,
) -> None:
    """Check that a run follows its suite's protocol, and enter its record and weights on the leaderboard."""
    from bench._util.progress import Progress
    from bench.records import submission
    from bench.records.record import Credit

    if weights_url is not None and len(run) > 1:
        raise BenchError("--weights-url names the weights of one run. Submit each run with its own link.")
    credit = Credit(author=author, paper=paper, code=code)
    warn = Progress().warn

    def enter(path: Path) -> Path:
        return submission.submit(
            path, to, credit, warn, weights_url=weights_url, incomplete=incomplete, replace=replace
        )

    _print_each(run, enter)


def verify(
    record: Annotated[list[Path], typer.Argument(help="A record, a run's folder or a folder of records.")],
    checkpoint: Annotated[
        Path | None, typer.Option(help="The run's folder or checkpoint. Default: the one beside the record.")
    ] = None,
    download: Annotated[
        bool, typer.Option("--download", help="Fetch the weights of an entry that has a URL for them.")
    ] = False,
    sample: Annotated[int, typer.Option(min=2, help="Examples to attack again, for each attack.")] = 64,
    seed: Annotated[int | None, typer.Option(min=0, help="Draws the sample. Default: a random one.")] = None,
    plugin: Annotated[list[Path] | None, typer.Option(help="A file with an attack that it used.")] = None,
) -> None:
    """Check that a record's numbers follow from its verdicts, and those from its checkpoint."""
    from bench.records.record import record_paths
    from bench.runs.verification import Verifier

    paths = [path for each in record for path in (record_paths(each) if each.is_dir() else [each])]
    if not paths:
        raise BenchError(f"There is no record under {', '.join(map(str, record))}.")

    def verdict(path: Path) -> str:
        sample_seed = secrets.randbits(32) if seed is None else seed
        verifier = Verifier(checkpoint, download, sample, sample_seed, plugin or ())
        try:
            lines = verifier.verify(path, named=path in record)
        except BenchError as error:
            raise BenchError(f"{path} fails: {error}") from error
        return f"{path}: " + "\n  ".join(lines)

    _print_each(paths, verdict)


def attack(
    entry: Annotated[list[Path], typer.Argument(help="An entry, or any other record; repeatable.")],
    attacks: Annotated[
        list[str] | None,
        typer.Option("--attack", help="An attack; repeatable. Default: those of the suite that it lacks."),
    ] = None,
    plugin: Annotated[list[Path] | None, typer.Option(help="A Python file with attacks.")] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(help="The run's folder or its weights. Default: those beside the entry or at its URL."),
    ] = None,
) -> None:
    """Add attacks to an entry, from its weights. The same command goes on after any interruption."""
    from bench.api import add_attacks

    def scores(path: Path) -> str:
        record = add_attacks(path, attacks or (), plugins=plugin or (), checkpoint=checkpoint)
        numbers = ", ".join(f"{name} {value:.2%}" for name, value in record.scores.items())
        flags = [f"Flag {flag.name}: {flag.detail}" for flag in record.evaluation.flags]
        return "\n  ".join([f"{path}: {numbers}", *flags])

    try:
        _print_each(entry, scores)
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command goes on from here.", err=True)
        raise typer.Exit(130) from None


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
