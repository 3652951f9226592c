"""The `bench` command. Each subcommand imports its heavy libraries only when it runs."""

import io
import os
import sys

import typer

from bench.cli.evaluate import evaluate
from bench.cli.export import export
from bench.cli.listing import list_names
from bench.cli.report import report
from bench.cli.run import run
from bench.cli.submit import attack, submit, verify
from bench.errors import BenchError

app = typer.Typer(
    help="Train federated defences, attack them, and rank them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run)
app.command("report")(report)
app.command("eval")(evaluate)
app.command("list")(list_names)
app.command("submit")(submit)
app.command("verify")(verify)
app.command("attack")(attack)
app.command("export")(export)


def main() -> None:
    # torch's threads spin while they wait, which stalls small models when another program holds a core.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    _write_utf8()
    try:
        app()
    except BenchError as error:
        sys.exit(f"Error: {error}")


def _write_utf8() -> None:
    """A Windows pipe is cp1252, which has no ε or ρ, and a redirected report must keep them."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
