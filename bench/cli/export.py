"""`bench export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    suite: Annotated[str, typer.Option(help="A suite's name, or a TOML file.")],
    out: Annotated[Path, typer.Option(help="The folder that BENCH_DATA will name on the other machine.")],
    profile: Annotated[str, typer.Option(help="smoke, small or paper.")] = "paper",
    seed: Annotated[list[int] | None, typer.Option(help="Repeatable. Default: the suite's.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as for the run.")
    ] = None,
) -> None:
    """Write just the examples that a suite and its seeds need, for a machine without a network."""
    from bench import api
    from bench.runs.plan import parse_assignments

    overrides = parse_assignments(assignments or ())
    if path := api.export(suite, out, profile=profile, seeds=seed or (), overrides=overrides):
        print(path)
