"""Loading users' Python files, hashing their code, and pointing at their line when they fail."""

import ast
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from bench.errors import BenchError
from bench.hashing import digest

_CORE = Path(__file__).parent
_loaded: dict[Path, tuple[str, ModuleType]] = {}
_hashes: dict[type, str] = {}
_imported: set[str] = set()
_added_folders: set[str] = set()


def load_file(path: Path) -> ModuleType:
    """Runs a user's file as a module, and again whenever it or a file that it imports from beside it changes."""
    path = path.resolve()
    if not path.is_file():
        raise BenchError(f"There is no file {path}.")
    files = with_local_imports([path])
    version = _digest_sources(files)
    if path in _loaded:
        if _loaded[path][0] == version:
            return _loaded[path][1]
        _forget(set(map(str, files)))
    _imported.update(map(str, files))
    module = ModuleType(f"bench_plugin_{digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
        _added_folders.add(str(path.parent))
    _loaded[path] = ("", module)
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise BenchError(describe(error)) from error
    _loaded[path] = (version, module)
    return module


def unload() -> None:
    """Forgets users' files, so that a long-lived process cannot take one project's module for another's."""
    _forget(_imported)
    sys.path[:] = [entry for entry in sys.path if entry not in _added_folders]
    for remembered in (_loaded, _imported, _added_folders):
        remembered.clear()


def _forget(files: set[str]) -> None:
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") in files:
            del sys.modules[name]
    # Cached bytecode is matched by size and whole seconds, so a quick edit could go unseen.
    for file in files:
        with suppress(OSError):
            Path(importlib.util.cache_from_source(file)).unlink()
    importlib.invalidate_caches()


def describe(error: BaseException) -> str:
    """One message for any failure. If a user's file is involved, it quotes the innermost line of theirs."""
    if isinstance(error, BenchError):
        return str(error)
    message = f"{type(error).__name__}: {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in _imported]
    if not frames:
        return message
    return f"{frames[-1].filename}, line {frames[-1].lineno}:\n    {frames[-1].line}\n{message}"


def file_hash(path: Path) -> str:
    return _digest_sources(with_local_imports([path.resolve()]))


def code_hash(cls: type) -> str:
    """Changes with the code of a class, its bases and the files beside them that they import; not with comments.

    The first answer stands, since a file edited later is not the code that runs.
    """
    files = {base: _file_of(base) for base in cls.__mro__[:-1]}
    if cls not in _hashes:
        _hashes[cls] = _digest_sources(with_local_imports(file for file in files.values() if file))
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


def _digest_sources(files: Iterable[Path]) -> str:
    sources = []
    for file in files:
        tree = _parse(file)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None
        sources.append(ast.unparse(tree))
    return digest(sorted(sources))
