"""Noting the data files that users' code reads, such as a config.json."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from bench.plugins.libraries import is_library, is_library_file

_SYSTEM = ("/proc", "/sys", "/dev", "/etc")
_watches: list["Watch"] = []


@dataclass
class Watch:
    caller: FrameType
    opened: set[Path] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)

    @property
    def read(self) -> set[Path]:
        """Not a log that it also writes, nor what libraries keep in their caches."""
        return {
            path for path in self.opened - self.written if path.is_file() and not _is_kept_by_others(path)
        }


@contextmanager
def watching_files() -> Iterator[Watch]:
    """Sees what Python code opens, and so not what a compiled library opens by itself."""
    _install_hook()
    # Two frames up, past contextlib's, is the `with` statement.
    _watches.append(Watch(sys._getframe(2)))
    try:
        yield _watches[-1]
    finally:
        _watches.pop()


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watches or event != "open" or isinstance(arguments[0], int):
        return
    file, _, flags = arguments
    for watch in _watches:
        if _is_users_call(sys._getframe(1), watch.caller):
            writes = flags & (os.O_WRONLY | os.O_RDWR)
            (watch.written if writes else watch.opened).add(Path(os.fsdecode(file)).absolute())


def _is_users_call(frame: FrameType | None, outermost: FrameType) -> bool:
    while frame is not None and frame is not outermost:
        if frame.f_globals.get("__name__", "").startswith(("importlib._bootstrap", "linecache")):
            return False
        if not is_library(frame.f_globals):
            return True
        frame = frame.f_back
    return False


def _is_kept_by_others(path: Path) -> bool:
    is_code = path.suffix in (".py", ".pyc")
    is_system = any(path.is_relative_to(folder) for folder in _SYSTEM)
    return is_code or is_system or ".cache" in path.parts or is_library_file(str(path))
