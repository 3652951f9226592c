"""Finding defences and attacks: the built-in ones, installed packages' entry points, and plug-in files."""

import dataclasses
import inspect
import math
import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from bench.core.attack import AnyAttack
from bench.core.defence import Defence
from bench.errors import BenchError, invalid, unknown
from bench.plugins.files import describe, load_file
from bench.plugins.syntax import instructions

T = TypeVar("T", Defence, AnyAttack)
Plugin = Path | type
"""A file that defines defences or attacks, or one such class."""

_PLACEHOLDER = re.compile(r"(?<=[-:])[A-Z]+$")
_RESERVED = ("natural", "worst_case", "robust_avg", "suite")


class Registry:
    def __init__(self, plugins: Sequence[Plugin] = ()) -> None:
        loaded = [load_file(plugin) if isinstance(plugin, Path) else plugin for plugin in plugins]
        for plugin, holder in zip(plugins, loaded, strict=True):
            if not list(_named(holder, (Defence, AnyAttack))):
                raise BenchError(
                    f'{plugin} has no subclass of bench.Defence or bench.Attack with a name = "...".'
                )
        self.defences = _collect(Defence, [*_installed("bench.trainers", "defences"), *loaded])
        self.attacks = _collect(AnyAttack, [*_installed("bench.attacks", "attacks"), *loaded])

    def defence_class(self, name: str) -> type[Defence]:
        if name not in self.defences:
            raise unknown("method", name, self.defences)
        return self.defences[name]

    def fields(self, name: str) -> list[str]:
        return fields_of(self.defence_class(name))

    def defence(self, name: str, hyperparameters: Mapping[str, Any]) -> Defence:
        _refuse_unused_methods(self.defence_class(name))
        return _validated(self.defence_class(name), hyperparameters, name, f"Method '{name}'")

    def hyperparameters(self, plugin: Defence | AnyAttack) -> dict[str, Any]:
        values = TypeAdapter(type(plugin)).dump_python(plugin, mode="json")
        return {name: values[name] for name in fields_of(type(plugin))}

    def attack(self, name: str, fields: Mapping[str, Mapping[str, Any]] | None = None) -> AnyAttack:
        """`fields` has the values that differ from the defaults, for this attack and for others, by name."""
        cls, argument = self.attack_class(name)
        if fields and name in fields:
            return _validated(cls, fields[name], name, f"Attack '{name}'", argument=argument)
        try:
            return cls(argument)
        except TypeError as error:
            raise BenchError(f"Attack '{name}': give each of its fields a default. {error}") from error

    def attack_class(self, name: str) -> tuple[type[AnyAttack], str]:
        """The class, and the argument that the name gives it."""
        if name in self.attacks and not _PLACEHOLDER.search(name):
            return self.attacks[name], ""
        for pattern, cls in self.attacks.items():
            prefix = _PLACEHOLDER.sub("", pattern)
            if prefix != pattern and name.startswith(prefix) and name != prefix:
                return cls, name.removeprefix(prefix)
        # AutoAttack and its like are often asked for by their full name.
        spelled_out = {cls.__name__.lower(): pattern for pattern, cls in self.attacks.items()}
        if name.lower() in spelled_out:
            raise BenchError(f"Unknown attack '{name}'. Did you mean '{spelled_out[name.lower()]}'?")
        raise unknown("attack", name, self.attacks)

    def in_role(self, role: str) -> AnyAttack:
        """The built-in attack that plays this part in the audit."""
        [cls] = [cls for cls in self.attacks.values() if role in vars(cls).get("audit_roles", ())]
        return cls(**cls.audit_roles[role])


def fields_of(cls: type[Defence | AnyAttack]) -> list[str]:
    fixed = ("name", "argument") if issubclass(cls, AnyAttack) else ("name",)
    return [field.name for field in dataclasses.fields(cls) if field.name not in fixed]


def _refuse_unused_methods(cls: type[Defence]) -> None:
    """A method that looks like a hook and is never called would leave FedAvg running under another name."""
    methods = dict(inspect.getmembers(cls, inspect.isfunction))
    if "__create_fn__" not in methods["__init__"].__code__.co_qualname:
        raise BenchError(
            f"{cls.__name__}.__init__ is never called. Declare hyperparameters as fields, such as `mu: float = 0.1`, "
            "and prepare the rest in setup()."
        )
    hooks = [name for name in vars(Defence) if not name.startswith("_")]
    unchanged = [name for name in hooks if methods[name] is vars(Defence)[name]]
    called = {
        step.argval
        for each in methods.values()
        for step in instructions(inspect.unwrap(each).__code__)
        if isinstance(step.argval, str)
    }
    for name in sorted(methods.keys() - called - set(hooks)):
        if not name.startswith("_") and (close := get_close_matches(name, unchanged, n=1, cutoff=0.85)):
            raise BenchError(f"{cls.__name__}.{name} is never called. Did you mean '{close[0]}'?")


def _validated(cls: type[T], values: Mapping[str, Any], name: str, subject: str, **fixed: str) -> T:
    fields = fields_of(cls)
    for key in values.keys() - fields:
        raise unknown(f"field of {name}", key, fields)
    try:
        plugin = TypeAdapter(cls).validate_python({**values, **fixed})
    except ValidationError as error:
        raise invalid(subject, error) from None
    for key, value in vars(plugin).items():
        if key in fields and isinstance(value, float) and not math.isfinite(value):
            raise BenchError(f"{subject}: {key} = {value}: expected a finite number")
    return plugin


def load_entry_point(point: EntryPoint) -> Any:
    try:
        return point.load()
    except Exception as error:
        raise BenchError(
            f"The installed plug-in '{point.value}' failed to load. {describe(error)}"
        ) from error


@cache
def _installed(package: str, kind: str) -> list[ModuleType | type]:
    names = [module.name for module in pkgutil.iter_modules(import_module(package).__path__)]
    points = entry_points(group=f"fedrobustbench.{kind}")
    return [*(import_module(f"{package}.{name}") for name in names), *map(load_entry_point, points)]


def _named(holder: ModuleType | type, base: type | tuple[type, ...]) -> Iterator[Any]:
    for each in vars(holder).values() if isinstance(holder, ModuleType) else [holder]:
        if inspect.isclass(each) and issubclass(each, base) and "name" in vars(each):
            yield each


def _collect(base: type[T], holders: Sequence[ModuleType | type]) -> dict[str, type[T]]:
    found: dict[str, type[T]] = {}
    for cls in (cls for holder in holders for cls in _named(holder, base)):
        if not isinstance(cls.name, str) or not cls.name.strip() or cls.name in _RESERVED:
            raise BenchError(f"{cls.__name__} cannot have the name {cls.name!r}.")
        if found.setdefault(cls.name, cls) is not cls:
            raise BenchError(
                f"The name '{cls.name}' is taken by {found[cls.name].__name__}. Give {cls.__name__} its own."
            )
        for ancestor in reversed(cls.__mro__):
            # Without this, the fields of a class that lacks the decorator would silently not be settings.
            if issubclass(ancestor, base) and "__dataclass_fields__" not in vars(ancestor):
                dataclasses.dataclass(kw_only=True)(ancestor)
    return dict(sorted(found.items()))
