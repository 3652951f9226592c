"""Noting the data files that users' code reads, such as a config.json."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from bench._util.hashing import digest, digest_file
from bench.plugins.libraries import is_library, is_library_file

_SYSTEM = ("/proc", "/sys", "/dev", "/etc")
_DEEPEST = 4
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


def named_files(
    strings: set[str], folders: set[Path], suffixes: tuple[str, ...], *, exact: bool
) -> set[Path]:
    """The files that some strings may name together, in these folders or in subfolders that the strings name.

    Unless `exact`, a string may also be the end of a name, as in f"{kind}.json".
    """
    pieces = {piece for text in strings for piece in text.replace("\\", "/").split("/")} - {"", ".", ".."}
    endings = tuple(piece for piece in pieces if piece.lower().endswith(suffixes))
    # os.path never raises, whatever a string holds.
    found = {folder / text for folder in folders for text in strings if text.endswith(endings)}
    waiting = [(folder, 0) for folder in folders] if endings else []
    while waiting:
        folder, depth = waiting.pop()
        for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():  # noqa: PTH208
            if name in endings or (
                not exact and name.endswith(tuple(each for each in endings if each[0] in "._-"))
            ):
                found.add(folder / name)
            elif name in pieces and depth < _DEEPEST and (folder / name).is_dir():
                waiting.append((folder / name, depth + 1))
    return {path.resolve() for path in found if os.path.isfile(path)}  # noqa: PTH113


def hashes_of_files(files: Iterable[Path]) -> dict[str, str]:
    """Parts of a fingerprint, which go by the files' names and contents, and not by where they lie."""
    contents: dict[str, list[str]] = {}
    for file in files:
        contents.setdefault(f"the file {file.name}", []).append(digest_file(file))
    return {label: digest(sorted(hashes)) for label, hashes in contents.items()}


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
    is_download = "huggingface" in path.parts or {".cache", "torch"} <= set(path.parts)
    is_system = any(path.is_relative_to(folder) for folder in _SYSTEM)
    return is_download or is_system or is_library_file(str(path))
