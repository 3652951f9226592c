"""Loading users' Python files, and pointing at their line when they fail."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from bench._util.hashing import digest, digest_file
from bench._util.seeding import seeded
from bench.errors import BenchError
from bench.plugins.imports import Project, forget_helpers, sources
from bench.plugins.reading import watching_files

_projects: dict[Path, Project] = {}
_loaded: dict[Path, ModuleType] = {}
_data_files: dict[Path, str] = {}
_environment: dict[str, str] = {}


def load_file(path: Path) -> ModuleType:
    """Runs a user's file as a module, once in a command."""
    path = path.resolve()
    if path in _loaded:
        return _loaded[path]
    if not path.is_file():
        raise BenchError(f"There is no file {path}.")
    if not _projects:
        _environment.update(os.environ)
    module = ModuleType(f"bench_plugin_{digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    importlib.invalidate_caches()
    try:
        # Seeded, so that a tensor that the file draws at random is the same one when a run resumes.
        with seeded("import"), watching_files() as watch:
            _projects.setdefault(path, Project(path.parent)).run(module, path)
    except (Exception, SystemExit) as error:  # A file may parse the command line, and exit.
        raise BenchError(describe(error)) from error
    _data_files.update({file: digest_file(file) for file in watch.read})
    _loaded[path] = module
    return module


def reload_on_next_use() -> None:
    """Each file will run again. So will the helpers, if anything that they may have read has changed."""
    _loaded.clear()
    edited = any(not path.is_file() or path.read_bytes() != old for path, old in sources.items())
    replaced = any(not path.is_file() or digest_file(path) != old for path, old in _data_files.items())
    if edited or replaced or _environment != dict(os.environ):
        unload()


def unload() -> None:
    """Forgets users' files, so that a long-lived process cannot take one project's module for another's."""
    forget_helpers()
    for project in _projects.values():
        project.close()
    for remembered in (_projects, _loaded, _data_files, _environment):
        remembered.clear()


def describe(error: BaseException) -> str:
    """One message for any failure. If a user's file is involved, it quotes the innermost line of theirs."""
    if isinstance(error, BenchError):
        return str(error)
    if isinstance(error, SyntaxError) and Path(error.filename or "").resolve() in sources:
        line = (error.text or "").strip()
        return f"{error.filename}, line {error.lineno}:\n    {line}\nSyntaxError: {error.msg}"
    message = f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).resolve() in sources:
            return f"{frame.filename}, line {frame.lineno}:\n    {frame.line}\n{message}"
    return message
