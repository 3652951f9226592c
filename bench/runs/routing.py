"""Which setting, method or attack each key of `--set` is meant for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bench.errors import BenchError, unknown
from bench.plugins.registry import Registry, fields_of
from bench.settings import TUNABLE, Settings
from bench.suites.suite import Suite


@dataclass(frozen=True)
class Routed:
    """Both are keyed by method."""

    settings: dict[str, dict[str, Any]]
    fields: dict[str, dict[str, Any]]


def route(
    overrides: Mapping[str, Any], suite: Suite, methods: list[str], attacks: Sequence[str], registry: Registry
) -> Routed:
    """`suite.`, `METHOD.` or `ATTACK.` before a key settles a clash, and beats the same key without it."""
    fields = {method: registry.fields(method) for method in methods}
    routed = Routed({method: {} for method in methods}, {method: {} for method in methods})
    for_attacks = {}
    for full_key in sorted(overrides, key=lambda key: "." in key.removeprefix("suite.")):
        value = overrides[full_key]
        scope, _, key = full_key.rpartition(".")
        owners = [method for method in methods if key in fields[method] and scope in ("", method)]
        is_setting = key in Settings.model_fields and scope in ("", "suite")
        if is_setting and owners:
            raise BenchError(
                f"'{key}' is both a setting and a field of {owners[0]}. Write suite.{key} or {owners[0]}.{key}."
            )
        if is_setting:
            if scope and overrides.get(key, value) != value:
                raise BenchError(f"{key} and suite.{key} are one setting, and they are given two values.")
            for method in methods:
                routed.settings[method][key] = value
        elif owners:
            for method in owners:
                routed.fields[method][key] = value
        elif scope in methods and key in TUNABLE:
            routed.settings[scope][key] = value
        elif scope in methods or scope == "suite":
            raise unknown("key", key, fields.get(scope, Settings.model_fields))
        else:
            for_attacks[full_key] = value

    others = [*Settings.model_fields, *(field for each in fields.values() for field in each)]
    for method in methods if for_attacks else ():
        settings = suite.settings(method, routed.settings[method])
        names = [*attacks, *settings.attacks]
        changed = attack_fields(for_attacks, names, settings, registry, ["suite", *methods], others)
        routed.settings[method]["attack_fields"] = changed
    return routed


def attack_fields(
    overrides: Mapping[str, Any],
    attacks: Sequence[str],
    settings: Settings,
    registry: Registry,
    other_scopes: Sequence[str] = (),
    other_keys: Sequence[str] = (),
) -> dict[str, dict[str, Any]]:
    """`settings.attack_fields` with these overrides. A value that is the default is left out, as it changes nothing."""
    fields = {name: fields_of(registry.attack_class(name)[0]) for name in attacks}
    given = {name: dict(values) for name, values in settings.attack_fields.items()}
    for full_key, value in overrides.items():
        scope, _, key = full_key.rpartition(".")
        if scope and scope not in fields:
            raise unknown("prefix in --set", scope, [*other_scopes, *fields])
        owners = [name for name in fields if key in fields[name] and scope in ("", name)]
        if not owners:
            everything = [*other_keys, *(field for each in fields.values() for field in each)]
            raise unknown("key", key, fields.get(scope, everything))
        for name in owners:
            given.setdefault(name, {})[key] = value

    changed = {}
    for name in given:
        usual = registry.hyperparameters(registry.attack(name))
        values = registry.hyperparameters(registry.attack(name, given))
        if differing := {key: value for key, value in values.items() if value != usual[key]}:
            changed[name] = differing
    return changed
