"""Loading users' Python files, and pointing at their line when they fail."""

import importlib.util
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from bench._util.hashing import digest
from bench.errors import BenchError
from bench.plugins.code_hash import digest_sources, with_local_imports

_loaded: dict[Path, tuple[str, ModuleType]] = {}
_imported: set[str] = set()
_added_folders: set[str] = set()


def load_file(path: Path) -> ModuleType:
    """Runs a user's file as a module, and again whenever it or a file that it imports from beside it changes."""
    path = path.resolve()
    if not path.is_file():
        raise BenchError(f"There is no file {path}.")
    files = with_local_imports([path])
    version = digest_sources(files)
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
