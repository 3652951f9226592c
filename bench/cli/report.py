"""`bench report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    suite: Annotated[
        str | None, typer.Option(help="Only this suite. Default: all that have records.")
    ] = None,
    table: Annotated[
        str | None, typer.Option(help="A paper's table or figure; `bench list tables` names them.")
    ] = None,
    profile: Annotated[str | None, typer.Option(help="Only smoke, small or paper.")] = None,
    runs: Annotated[
        Path, typer.Option(help="The folder of records. `leaderboards` gives the shipped ones.")
    ] = Path("runs"),
    format: Annotated[str, typer.Option(help="terminal, markdown, latex, csv, json or html.")] = "terminal",
    out: Annotated[
        Path | None, typer.Option(help="Write files, and a table's figures, to this folder. For html: site.")
    ] = None,
    shipped: Annotated[
        bool, typer.Option(help="Rank among the shipped rows of the same protocol. Not in JSON or CSV rows.")
    ] = True,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="METHOD", help="Print each row less this one, with intervals and p-values."),
    ] = None,
) -> None:
    """Print leaderboards, or a paper's table with measured beside published values."""
    from bench.report.rendering import render

    text = render(
        runs,
        suite=suite,
        table=table,
        profile=profile,
        format=format,
        out=out,
        shipped=shipped,
        baseline=baseline,
    )
    # Bytes, since a pipe's default encoding may have no ε or ±.
    typer.echo(text.encode(), nl=False)
