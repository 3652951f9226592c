"""Naming users' code by the objects that are loaded: a class or function, and all that it can reach.

Files on disk are no guide. They may have been edited since, and they lack a closure's or a notebook's values.
"""

import dataclasses
import inspect
import os
import re
import sys
import threading
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from bench._util.hashing import digest, digest_arrays
from bench._util.tensor_files import digest_tensors
from bench.core.defence import Defence
from bench.plugins.libraries import is_library, is_library_file, location
from bench.plugins.syntax import effects_in, hash_of_code, instructions, source_of
from bench.plugins.undo import Undo

_LONGEST_PATH = 1024
_HEAP_TYPE = 1 << 9
_TYPING = ("typing", "typing_extensions", "annotationlib", "_abc")
_A_MONTH = 30 * 24 * 3600
# Libraries' classes in which users keep their own values.
_HOLDERS = (Namespace, SimpleNamespace, Mapping, list, tuple, set, deque, partial, torch.nn.Module)
# With these, code reaches what it does not name.
_INDIRECT_FUNCTIONS = {"globals", "vars", "eval", "exec", "__import__", "import_module"}
_INDIRECT_ATTRIBUTES = {"import_module", "__subclasses__"}


class Fingerprint:
    """`parts` has a hash for each global and each class member that `root` reaches, by its name.

    The walk stops at libraries, which count by name alone. The package that `root` is from is never one.
    """

    def __init__(self, root: object) -> None:
        self.parts: dict[str, str] = {}
        self._own = _package_of(str(getattr(root, "__module__", "")))
        self._labels: dict[tuple[int, str], str] = {}
        self._waiting: deque[tuple[str, object, frozenset[str]]] = deque()
        self._seen: dict[int, tuple[object, str]] = {}
        self.is_indirect = False
        """Whether it may reach code by a computed name."""
        self.undo = Undo()
        self.strings: set[str] = set()
        self.folders = {Path()}
        """The working folder, and those of the code."""
        self._inside_library_object = False
        self._live: set[int] = set()
        """Objects that hold a file, a lock or a thread."""
        self._met_live = False
        self._names: frozenset[str] = frozenset()
        """The attribute names in the function that is being read."""

        if inspect.isclass(root):
            self._describe(root)
        else:
            self._part(root, getattr(root, "__name__", "function"), root)
        while self._waiting:
            label, value, self._names = self._waiting.popleft()
            try:
                self.parts[label] = digest(self._describe(value))
            except RecursionError:
                self.parts[label] = "too deep to read"

    def _describe(self, value: object) -> object:
        if isinstance(value, str | PurePath):
            return self._text(str(value) if isinstance(value, PurePath) else str.__str__(value))
        if type(value) is float and time.time() - _A_MONTH < value <= time.time():
            return "a time"
        if value is None or type(value) in (bool, int, float, complex):
            return repr(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if id(value) not in self._seen:
            # The value is kept, so that its id is not used again.
            self._seen[id(value)] = (value, "itself")
            self._seen[id(value)] = (value, digest(self._object(value)))
        self._met_live |= id(value) in self._live
        return self._seen[id(value)][1]

    def _object(self, value: Any) -> object:
        if type(value).__module__ in _TYPING or type(value).__name__ in ("UnionType", "GenericAlias"):
            return "a type"
        if inspect.isclass(value):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return self._each([value.__func__, value.__self__])
        if isinstance(value, property):
            return self._each([value.fget, value.fset])
        if isinstance(value, cached_property):
            return self._describe(value.func)
        if isinstance(value, bytes):
            return digest_arrays(np.frombuffer(value, np.uint8))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return digest_arrays(value)
        if isinstance(value, torch.Tensor):
            with suppress(Exception):  # A lazy layer's weight has no values yet.
                return digest_tensors({"": value.to_dense()})
            return "a tensor"
        if value is os.environ:  # All that a shell sets would count. What matters shows in the miniature.
            return "the environment"
        if not isinstance(value, _HOLDERS) and not self._is_users_class(type(value)):
            return self._library_object(value)
        if not self._inside_library_object:
            self.undo.contents(value)
        if type(value) in (list, tuple):
            return self._each(value)
        if type(value) in (set, frozenset):
            return sorted(map(str, self._each(value)))
        if type(value) is dict:
            return [self._each(value), self._each(value.values())]
        return self._instance(value)

    def _library_object(self, value: Any) -> object:
        """One that is live, such as a SummaryWriter, counts by its type. None is undone, as threads may use it."""
        was_inside = self._inside_library_object
        had_met_live = self._met_live
        self._inside_library_object = True
        self._met_live = False
        description = self._instance(value)
        if self._met_live:
            self._live.add(id(value))
            description = type(value).__name__
        self._inside_library_object = was_inside
        self._met_live |= had_met_live
        return description

    def _instance(self, value: Any) -> object:
        if inspect.getattr_static(value, "__wrapped__", None) is not None:
            if hasattr(value, "cache_clear"):  # So that a file behind `functools.cache` is seen to be read.
                value.cache_clear()
                self.undo.call(value.cache_clear)
            return self._describe(value.__wrapped__)
        if inspect.isroutine(value) and hasattr(value, "__name__"):
            owner = getattr(value, "__self__", None)
            is_bound = isinstance(owner, list | dict | set | deque | torch.Tensor | np.ndarray)
            return [value.__name__, self._describe(owner) if is_bound else None]
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:  # An open file or a lock.
            self._met_live |= not isinstance(value, threading.local)
            return [self._describe(type(value)), self._describe(getattr(value, "__dict__", None))]
        if isinstance(recipe, str):
            return recipe
        # It is what pickle would save. Its last parts are iterators over any items.
        return [
            self._describe(type(value)),
            self._each(recipe[1:3]),
            self._each(list(p or ()) for p in recipe[3:5]),
        ]

    def _class(self, cls: type) -> object:
        if not self._is_users_class(cls):
            return [cls.__name__, vars(cls).get("version") if cls.__module__.startswith("bench.") else None]
        self.undo.members(cls)
        self._top_level(_namespace_of(cls))
        fields = vars(cls).get("__dataclass_fields__", {})
        for name, member in sorted(vars(cls).items()):
            # A defence's hyperparameters are recorded with their values, so their defaults do not count.
            if not (issubclass(cls, Defence) and name in fields and name != "name") and _is_written(
                name, member
            ):
                self._part(cls, f"{cls.__name__}.{name}", member)
        for name, field in fields.items():
            if field.default_factory is not dataclasses.MISSING and not issubclass(cls, Defence):
                self._part(cls, f"{cls.__name__}.{name}", field.default_factory)
        self._part(cls, cls.__name__, list(cls.__bases__))
        return cls.__name__

    def _function(self, function: FunctionType) -> object:
        cells = [cell for cell in function.__closure__ or () if _is_filled(cell)]
        enclosed = [cell.cell_contents for cell in cells]
        namespace = function.__globals__
        if not self._is_users(namespace):
            if hasattr(function, "__wrapped__"):
                return self._each([function.__wrapped__, dict(getattr(function, "registry", {}))])
            return [function.__name__, self._each(enclosed) if "<locals>" in function.__qualname__ else None]

        for cell, content in zip(cells, enclosed, strict=True):
            self.undo.call(partial(setattr, cell, "cell_contents", content))
        self._top_level(namespace)
        steps = list(instructions(function.__code__))
        outer_names = self._names
        self._names = frozenset(step.argval for step in steps if isinstance(step.argval, str))
        used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")}
        for name in sorted(used):
            self.undo.variable(namespace, name)
            if name in namespace and not name.startswith("__"):
                self._global(namespace, name, name)
        if used & _INDIRECT_FUNCTIONS or self._names & _INDIRECT_ATTRIBUTES:
            self._whole(namespace, "")
            self.is_indirect = True
        for index, step in enumerate(steps):
            if step.opname == "LOAD_CONST" and isinstance(step.argval, str):
                self._text(step.argval)
            if step.opname == "IMPORT_NAME":
                self._import(function, step.argval, steps[index - 1].argval, steps[index - 2].argval)
        # Named one by one, so that a list that a closure logs to does not hide the values beside it.
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if _is_filled(cell) and name != "__class__":
                self._part(cell, name, cell.cell_contents)
        values = [function.__defaults__, function.__kwdefaults__, vars(function)]
        description = [hash_of_code(function.__code__), self._each(values)]
        self._names = outer_names
        return description

    def _module(self, module: ModuleType) -> object:
        """A user's module counts whole. Its submodules count if they are used, as others may have imported them."""
        namespace = vars(module)
        if not self._is_users(namespace):
            return module.__name__
        self._whole(namespace, f"{module.__name__}.")
        return module.__name__

    def _whole(self, namespace: dict[str, Any], prefix: str) -> None:
        self._top_level(namespace)
        for name, value in sorted(namespace.items()):
            is_unused_module = isinstance(value, ModuleType) and name not in self._names
            if not name.startswith("__") and not is_unused_module:
                self._global(namespace, name, f"{prefix}{name}")

    def _top_level(self, namespace: dict[str, Any]) -> None:
        """What a module does as it is imported. A script's top level is left out, as it also holds the calls."""
        file = location(namespace) or ""
        if (id(namespace), "") in self._labels or not file.endswith(".py"):
            return
        self._labels[id(namespace), ""] = file
        self.folders.add(Path(file).parent)
        if namespace["__name__"] == "__main__":
            return
        if effects := effects_in(source_of(file)):
            statements, names = effects
            self._part(namespace, "top-level statements", statements)
            for name in names:
                if isinstance(namespace.get(name), FunctionType | type):
                    self._global(namespace, name, name)
        for value in list(namespace.values()):
            if isinstance(value, ModuleType) and self._is_users(vars(value)) and value.__name__ != self._own:
                self._top_level(vars(value))

    def _import(self, function: FunctionType, name: str, wanted: tuple[str, ...] | None, level: int) -> None:
        """Carries out an import statement inside a function, unless it is a library's."""
        with suppress(Exception):
            top = name.partition(".")[0]
            spec = None if level or top == self._own else find_spec(top)
            if top in sys.stdlib_module_names or (spec and spec.origin and is_library_file(spec.origin)):
                return
            importer = getattr(function, "__builtins__")["__import__"]  # noqa: B009
            module = importer(name, function.__globals__, None, wanted, level)
            if not wanted:
                self._names |= frozenset(name.split("."))
                self._module(module)
            elif self._is_users(vars(module)):
                for each in wanted:
                    self._global(vars(module), each, each)

    def _global(self, namespace: dict[str, Any], name: str, label: str) -> None:
        value = namespace[name]
        use = (id(value), digest(sorted(self._names))) if isinstance(value, ModuleType) else None
        if use and use not in self._labels:  # Each function may use other submodules of it.
            self._labels[use] = label
            self._module(value)
        self._part(namespace, label, value)
        self.undo.variable(namespace, name)

    def _part(self, holder: object, label: str, value: object) -> None:
        if (id(holder), label) not in self._labels:
            unique = label
            while unique in self.parts:
                unique += "′"
            self._labels[id(holder), label] = unique
            self.parts[unique] = ""
            self._waiting.append((unique, value, self._names))

    def _text(self, text: str) -> str:
        """A project may move, so an absolute path counts by its last part. What is read there counts by content."""
        if 0 < len(text) < _LONGEST_PATH:
            self.strings.add(text)
        text = re.sub(r"^bench_plugin_\w+", "", text)  # A plug-in's __name__ depends on where it lies.
        path = Path(text)
        return ascii(path.name if path.is_absolute() and path.suffix else "" if path.is_absolute() else text)

    def _each(self, values: Iterable[object]) -> list[object]:
        return [self._describe(value) for value in list(values)]

    def _is_users_class(self, cls: type) -> bool:
        made_by_exec = cls.__module__ == "builtins" and cls.__flags__ & _HEAP_TYPE
        return bool(made_by_exec) or self._is_users(_namespace_of(cls))

    def _is_users(self, namespace: Mapping[str, Any]) -> bool:
        package = _package_of(str(namespace.get("__name__")))
        return (package == self._own and package not in sys.stdlib_module_names) or not is_library(namespace)


def _namespace_of(cls: type) -> dict[str, Any]:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {"__name__": "__main__"})


def _package_of(module: str) -> str:
    """The built-in defences and attacks are packages of their own."""
    return ".".join(module.split(".")[: 2 if module.startswith("bench.") else 1])


def _is_written(name: str, member: object) -> bool:
    """Whether a class's member is its author's, and not Python's or `dataclass`'s, which differ by version."""
    if not name.startswith("__"):
        return not name.startswith("_abc_")
    function = getattr(member, "__func__", member)
    if not isinstance(function, FunctionType) or name.startswith("__annotate"):
        return False
    code = inspect.unwrap(function).__code__
    return "__create_fn__" not in code.co_qualname and not code.co_filename.endswith("dataclasses.py")


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
