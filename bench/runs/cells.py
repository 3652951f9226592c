"""From a paper's table to its jobs."""

from collections.abc import Mapping, Sequence
from typing import Any

from bench.errors import unknown
from bench.plugins.registry import Plugin, Registry
from bench.runs.plan import Job, plan
from bench.settings import Settings
from bench.tables.table import load_table


def plan_table(
    table: str,
    profile: str,
    *,
    suite: str | None = None,
    methods: Sequence[str] = (),
    seeds: Sequence[int] = (),
    attacks: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    plugins: Sequence[Plugin] = (),
) -> list[Job]:
    """`suite` and `methods` select cells. A method that the table lacks runs under each of its settings."""
    cells = load_table(table).cells(profile)
    registry = Registry(plugins)
    if suite is not None:
        if suite not in (suites := {cell.suite for cell in cells}):
            raise unknown(f"suite of {table}", suite, suites)
        cells = [cell for cell in cells if cell.suite == suite]
    newcomers = [method for method in methods if all(cell.method != method for cell in cells)]
    chosen = [(cell, cell.method, cell.overrides) for cell in cells if not methods or cell.method in methods]
    protocols = {repr((cell.suite, cell.attacks, _settings_only(cell.overrides))): cell for cell in cells}
    chosen += [
        (cell, method, _settings_only(cell.overrides)) for method in newcomers for cell in protocols.values()
    ]

    overrides = overrides or {}
    fields = {method: registry.fields(method) for _, method, _ in chosen}
    owners = {
        key: [method for method in fields if _applies(key, method, fields[method])] for key in overrides
    }
    jobs: list[Job] = []
    for cell, method, fixed in chosen:
        # A key that no method owns goes to `plan`, which refuses it with a suggestion.
        changes = {key: value for key, value in overrides.items() if method in (owners[key] or fields)}
        replaced = {key.rpartition(".")[2] for key in changes}
        kept = {key: value for key, value in fixed.items() if key.rpartition(".")[2] not in replaced}
        jobs += plan(
            cell.suite,
            profile,
            methods=[method],
            seeds=seeds,
            attacks=attacks or cell.attacks,
            overrides=kept | changes,
            plugins=plugins,
        )
    order = list(dict.fromkeys(job.seed for job in jobs))
    return sorted(jobs, key=lambda job: order.index(job.seed))


def _settings_only(overrides: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key.removeprefix("suite."): value for key, value in overrides.items()}
    return {f"suite.{key}": value for key, value in keys.items() if key in Settings.model_fields}


def _applies(full_key: str, method: str, fields: list[str]) -> bool:
    scope, _, key = full_key.rpartition(".")
    return (scope in ("", method) and key in fields) or (
        scope in ("", "suite") and key in Settings.model_fields
    )
