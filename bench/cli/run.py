"""`bench run`."""

from pathlib import Path
from typing import Annotated

import typer


def run(
    suite: Annotated[
        str | None, typer.Option(help="A suite's name, or a TOML file. With --table, it selects cells.")
    ] = None,
    table: Annotated[str | None, typer.Option(help="A paper's table: runs all of its cells.")] = None,
    profile: Annotated[
        str | None, typer.Option(help="smoke, small or paper. Default: paper with a GPU, else small.")
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(help="A defence; repeatable. Default: the suite's.")
    ] = None,
    attack: Annotated[
        list[str] | None, typer.Option(help="An attack; repeatable. Default: the suite's.")
    ] = None,
    seed: Annotated[list[int] | None, typer.Option(help="Repeatable. Default: the suite's.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting or a method's field."),
    ] = None,
    plugin: Annotated[list[Path] | None, typer.Option(help="A Python file with defences or attacks.")] = None,
    runs: Annotated[Path, typer.Option(help="Where checkpoints and records are kept.")] = Path("runs"),
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Processes on this machine. Default: one per GPU or, for long image runs, per core.",
        ),
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A running Dask scheduler: tcp://HOST:8786.")
    ] = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Stream training curves into each run's folder.")
    ] = False,
) -> None:
    """Train and attack. The same command goes on after any interruption."""
    try:
        from bench._util.progress import Progress
        from bench.runs.launch import launch
        from bench.runs.plan import parse_assignments

        outcome = launch(
            suite=suite,
            table=table,
            profile=profile,
            methods=method or (),
            attacks=attack or (),
            seeds=seed or (),
            overrides=parse_assignments(assignments or ()),
            plugins=plugin or (),
            runs=runs,
            workers=workers,
            cluster=cluster,
            tensorboard=tensorboard,
            progress=Progress(visible=True),
        )
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command goes on from here.", err=True)
        raise typer.Exit(130) from None
    if outcome.records:
        from bench.report.rendering import after_run

        print(after_run(outcome.records, runs, table))
    outcome.raise_failures()
