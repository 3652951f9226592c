"""`bench run`."""

from pathlib import Path
from typing import Annotated

import typer

from bench.errors import BenchError


def run(
    suite: Annotated[str | None, typer.Option(help="A suite's name, or a TOML file.")] = None,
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
) -> None:
    """Train and attack. The same command goes on after any interruption."""
    if suite is None:
        raise BenchError("Give --suite NAME; `bench list suites` names them.")
    from bench.progress import Progress
    from bench.runs.execute import execute
    from bench.runs.plan import default_profile, parse_assignments, plan

    progress = Progress(visible=True)
    if profile is None and (profile := default_profile()) == "small":
        progress.say("No accelerator was found, so the profile is `small`: a lighter model than the paper's.")
    jobs = plan(
        suite,
        profile,
        methods=method or (),
        seeds=seed or (),
        attacks=attack or (),
        overrides=parse_assignments(assignments or ()),
        plugins=plugin or (),
    )
    outcome = execute(jobs, runs, progress)
    for record in outcome.records:
        print(record.method, record.scores, record.evaluation.flags)
    outcome.raise_failures()
