"""From a command's options to validated jobs."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from bench.errors import BenchError, unknown
from bench.plugins.registry import Plugin, Registry
from bench.runs.build import default_device
from bench.settings import TUNABLE, Settings
from bench.suites.suite import Suite, load_suite


@dataclass(frozen=True)
class Job:
    """One method and seed under one suite: all that another process needs to carry it out."""

    suite: str
    profile: str
    method: str
    seed: int
    settings: Settings
    hyperparameters: dict[str, Any]
    overrides: dict[str, Any]
    attacks: tuple[str, ...]
    plugins: tuple[Plugin, ...]
    command: tuple[str, ...]

    @property
    def title(self) -> str:
        changes = "".join(f", {key}={_as_text(value)}" for key, value in self.overrides.items())
        return f"{self.method} on {self.suite} (seed {self.seed}{changes})"


def default_profile() -> str:
    return "small" if default_device().type == "cpu" else "paper"


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` pairs. A value is TOML if it parses as such, and a string otherwise."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise BenchError(f"--set takes KEY=VALUE, but got '{assignment}'.")
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return values


def plan(
    suite: str,
    profile: str,
    *,
    methods: Sequence[str] = (),
    seeds: Sequence[int] = (),
    attacks: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    plugins: Sequence[Plugin] = (),
) -> list[Job]:
    """A job for each method and seed. What is left empty comes from the suite."""
    loaded, registry = load_suite(suite, profile), Registry(plugins)
    methods = list(dict.fromkeys(methods or loaded.header.methods))
    for name in loaded.header.defences:
        if name not in registry.defences and get_close_matches(name, registry.defences, cutoff=0.85):
            raise unknown("method in [defences]", name, registry.defences)
    for_suite, for_method = _route(overrides or {}, methods, registry)
    jobs = []
    for seed in dict.fromkeys(seeds or loaded.header.seeds):
        for method in methods:
            settings = loaded.settings(method, for_suite[method])
            fields = _hyperparameters(loaded, registry, method, for_method[method])
            changed = _changes(loaded, registry, method, settings, fields)
            names = tuple(dict.fromkeys(attacks or settings.attacks))
            for name in (*names, *([settings.track_attack] if settings.track_every else [])):
                registry.attack(name).check(settings)
            command = [
                "bench",
                "run",
                "--suite",
                suite,
                "--profile",
                profile,
                "--method",
                method,
                "--seed",
                str(seed),
            ]
            command += [
                word for each in plugins if isinstance(each, Path) for word in ("--plugin", str(each))
            ]
            for key, value in changed.items():
                command += ["--set", f"{'suite.' if key in fields else ''}{key}={_as_text(value)}"]
            located = tuple(each.resolve() if isinstance(each, Path) else each for each in plugins)
            jobs.append(
                Job(
                    loaded.name,
                    profile,
                    method,
                    seed,
                    settings,
                    fields,
                    changed,
                    names,
                    located,
                    tuple(command),
                )
            )
    return jobs


def _route(
    overrides: Mapping[str, Any], methods: list[str], registry: Registry
) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, Any]]]:
    """Sorts keys into each method's settings and its fields. `suite.` or `METHOD.` settles a clash."""
    fields = {method: registry.fields(method) for method in methods}
    for_suite: dict[str, Any] = {}
    for_method: dict[str, dict[str, Any]] = {method: {} for method in methods}
    tuned: dict[str, dict[str, Any]] = {method: {} for method in methods}
    for full_key, value in overrides.items():
        scope, _, key = full_key.rpartition(".")
        if scope and scope != "suite" and scope not in methods:
            raise unknown("prefix in --set", scope, ["suite", *methods])
        owners = [method for method in methods if key in fields[method] and scope in ("", method)]
        is_setting = key in Settings.model_fields and scope in ("", "suite")
        if is_setting and owners:
            raise BenchError(
                f"'{key}' is both a setting and a field of {owners[0]}. Write suite.{key} or {owners[0]}.{key}."
            )
        if key in TUNABLE and scope in methods and not owners:
            tuned[scope][key] = value
        elif is_setting:
            for_suite[key] = value
        elif not owners:
            everything = [*Settings.model_fields, *(field for each in fields.values() for field in each)]
            raise unknown("key", key, fields.get(scope, everything))
        for method in owners:
            for_method[method][key] = value
    return {method: for_suite | tuned[method] for method in methods}, for_method


def _hyperparameters(
    suite: Suite, registry: Registry, method: str, values: Mapping[str, Any]
) -> dict[str, Any]:
    return registry.hyperparameters(registry.defence(method, {**suite.hyperparameters(method), **values}))


def _changes(
    suite: Suite, registry: Registry, method: str, settings: Settings, fields: dict[str, Any]
) -> dict[str, Any]:
    """Where a job differs from what the suite prescribes."""
    usual = suite.settings(method).model_dump(mode="json")
    changes = {key: value for key, value in settings.model_dump(mode="json").items() if value != usual[key]}
    try:
        usual = _hyperparameters(suite, registry, method, {})
    except BenchError:  # A field without a default.
        usual = {}
    return changes | {
        f"{method}.{key}": value for key, value in fields.items() if usual.get(key, ...) != value
    }


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
