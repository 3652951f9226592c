"""Telling installed libraries, and this package, from users' own code."""

import sysconfig
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = Path(sysconfig.get_path("stdlib")).resolve()
_OURS = Path(__file__).resolve().parents[1]


@cache
def is_library_file(file: str) -> bool:
    path = Path(file).resolve()
    return bool(_INSTALLED & set(path.parts)) or path.is_relative_to(_STANDARD) or path.is_relative_to(_OURS)


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether the module with these globals is a library's. A notebook's and a script's are not."""
    name = str(namespace.get("__name__"))
    if name == "__main__":
        return False
    if name.partition(".")[0] == "bench":
        return True
    if place := location(namespace):
        return is_library_file(place)
    # Python's own modules have a spec and no file, and those that compiled libraries make have neither.
    return "__builtins__" not in namespace or namespace.get("__spec__") is not None


def location(namespace: Mapping[str, Any]) -> str | None:
    """A module's file, or the folder of a package that has none."""
    file = namespace.get("__file__")
    if isinstance(file, str):
        return file
    try:
        return str(next(iter(namespace["__path__"])))
    except (KeyError, StopIteration, TypeError):
        return None
