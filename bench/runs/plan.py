"""From a command's options to validated jobs."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any

from bench.errors import BenchError, unknown
from bench.plugins.registry import Plugin, Registry
from bench.runs.gpus import default_device
from bench.runs.routing import route
from bench.settings import Settings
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
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise BenchError(f"--set takes KEY=VALUE, but got '{assignment}'.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            value = text
        if key in values and values[key] != value:
            raise BenchError(
                f"--set gives {key} twice, as {values[key]} and {value}. Run once for each value."
            )
        values[key] = value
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
    loaded = load_suite(suite, profile)
    registry = Registry(plugins)
    methods = list(dict.fromkeys(methods or loaded.header.methods))
    for name in loaded.header.defences:
        if name not in registry.defences and get_close_matches(name, registry.defences, cutoff=0.85):
            raise unknown("method in [defences]", name, registry.defences)
    seeds = list(dict.fromkeys(seeds or loaded.header.seeds))
    if any(abs(seed) >= 2**64 for seed in seeds):
        raise BenchError("A seed must be smaller than 2^64.")
    routed = route(overrides or {}, loaded, methods, attacks, registry)
    files = [each for each in plugins if isinstance(each, Path)]
    located = tuple(each.resolve() if isinstance(each, Path) else each for each in plugins)

    jobs = []
    for seed, method in product(seeds, methods):
        settings = loaded.settings(method, routed.settings[method])
        fields = _hyperparameters(loaded, registry, method, routed.fields[method])
        changed = _changes(loaded, registry, method, settings, fields)
        names = tuple(dict.fromkeys(attacks or settings.attacks))
        _check_attacks(names, settings, registry)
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
        for file in files:
            command += ["--plugin", str(file)]
        for key, value in changed.items():
            command += ["--set", f"{'suite.' if key in fields else ''}{key}={_as_text(value)}"]
        jobs.append(
            Job(loaded.name, profile, method, seed, settings, fields, changed, names, located, tuple(command))
        )
    return jobs


def _check_attacks(names: Sequence[str], settings: Settings, registry: Registry) -> None:
    for name in names:
        registry.attack(name, settings.attack_fields).check(settings)
    if settings.track_every:
        attack = registry.attack(settings.track_attack)
        attack.check(settings)
        if not attack.has_radius:
            raise BenchError(
                f"track_attack must perturb pixels or embeddings, and '{settings.track_attack}' does not."
            )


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
    for attack, values in changes.pop("attack_fields", {}).items():
        changes |= {f"{attack}.{key}": value for key, value in values.items()}
    try:
        usual = _hyperparameters(suite, registry, method, {})
    except BenchError:  # A field without a default.
        usual = {}
    return changes | {
        f"{method}.{key}": value for key, value in fields.items() if usual.get(key, ...) != value
    }


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
