"""Hashes that change with code, and not with its comments."""

import ast
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

from bench._util.hashing import digest
from bench.errors import BenchError

_CORE = Path(__file__).parent
_hashes: dict[type, str] = {}


def file_hash(path: Path) -> str:
    return digest_sources(with_local_imports([path.resolve()]))


def code_hash(cls: type) -> str:
    """Changes with the code of a class, its bases and the files beside them that they import; not with comments.

    The first answer stands, since a file edited later is not the code that runs.
    """
    files = {base: _file_of(base) for base in cls.__mro__[:-1]}
    if cls not in _hashes:
        _hashes[cls] = digest_sources(with_local_imports(file for file in files.values() if file))
    # A notebook's code has no file, and its helpers may be redefined at any time.
    return digest(
        _hashes[cls], [_typed_in(base, base.__module__, set()) for base, file in files.items() if not file]
    )


def _file_of(cls: type) -> Path | None:
    file = Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
    return file.resolve() if file.is_file() else None


def _typed_in(value: Any, home: str, seen: set[int]) -> object:
    """What identifies a value of the module `home`: its code and constants, and those of the globals that it uses."""
    value = getattr(value, "fget", None) or getattr(value, "__func__", value)
    if isinstance(value, CodeType):
        return [
            value.co_code.hex(),
            value.co_names,
            [_typed_in(each, home, seen) for each in value.co_consts],
        ]
    if isinstance(value, int | float | str | None):
        return repr(value)
    if id(value) in seen:
        return None
    if isinstance(value, list | tuple | dict):
        return [_typed_in(each, home, seen) for each in (value.items() if isinstance(value, dict) else value)]
    if not (inspect.isfunction(value) or inspect.isclass(value)) or value.__module__ != home:
        return getattr(value, "__qualname__", type(value).__qualname__)
    seen.add(id(value))
    if inspect.isclass(value):
        members = {name: each for name, each in vars(value).items() if name == "__init__" or name[:2] != "__"}
        return _typed_in(members, home, seen)
    used = [value.__globals__.get(name) for name in sorted(_names_in(value.__code__))]
    enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
    return [_typed_in(each, home, seen) for each in (value.__code__, value.__defaults__, *used, *enclosed)]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    )


def with_local_imports(paths: Iterable[Path]) -> set[Path]:
    found: set[Path] = set()
    waiting = [(path, path.parent) for path in paths]
    while waiting:
        path, root = waiting.pop()
        if path in found or not path.is_file() or path.parent == _CORE:
            continue
        found.add(path)
        for node in ast.walk(_parse(path)):
            if isinstance(node, ast.Import):
                stems = [root.joinpath(*alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                home = (path.parents[node.level - 1] if node.level else root).joinpath(
                    *(node.module or "").split(".")
                )
                stems = [home / alias.name for alias in node.names] + ([home] if node.module else [])
            else:
                continue
            stems += [package for stem in stems for package in stem.parents if root in package.parents]
            waiting += [
                (file, root) for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")
            ]
    return found


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        line = (error.text or "").strip()
        raise BenchError(f"{path}, line {error.lineno}:\n    {line}\nSyntaxError: {error.msg}") from None


def digest_sources(files: Iterable[Path]) -> str:
    sources = []
    for file in files:
        tree = _parse(file)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None
        sources.append(ast.unparse(tree))
    return digest(sorted(sources))
