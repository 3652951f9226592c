"""`bench list`."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from bench.errors import unknown
from bench.suites.suite import load_suite, suite_names

Lines = list[tuple[str, str]]


def list_names(
    kind: Annotated[str | None, typer.Argument(help="suites, methods, attacks or tables.")] = None,
    plugin: Annotated[
        list[Path] | None, typer.Option(help="Also list what this Python file defines.")
    ] = None,
) -> None:
    """Name the suites, methods, attacks and tables."""
    from tabulate import tabulate

    if kind is not None and kind not in _KINDS:
        raise unknown("kind", kind, _KINDS)
    for each in [kind] if kind else _KINDS:
        table = tabulate(_KINDS[each](plugin or []), tablefmt="plain", disable_numparse=True)
        print(table if kind else f"{each.capitalize()}\n{table}\n")


def _suites(plugins: Sequence[Path]) -> Lines:
    return [(name, load_suite(name, "paper").header.description) for name in suite_names()]


def _methods(plugins: Sequence[Path]) -> Lines:
    from bench.plugins.registry import Registry

    return [(name, _summary(cls)) for name, cls in Registry(plugins).defences.items()]


def _attacks(plugins: Sequence[Path]) -> Lines:
    from bench.plugins.registry import Registry

    return [(name, _summary(cls)) for name, cls in Registry(plugins).attacks.items()]


def _tables(plugins: Sequence[Path]) -> Lines:
    from bench.tables.table import load_table, table_names

    return [(table.name, f"{table.title} ({table.source})") for table in map(load_table, table_names())]


def _summary(cls: type) -> str:
    first_line = inspect.cleandoc(cls.__doc__ or "").split("\n")[0]
    # A dataclass without a docstring is given its signature as one.
    return "" if first_line.startswith(f"{cls.__name__}(") else first_line


_KINDS: dict[str, Callable[[Sequence[Path]], Lines]] = {
    "suites": _suites,
    "methods": _methods,
    "attacks": _attacks,
    "tables": _tables,
}
