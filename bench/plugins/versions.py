"""The hash that names an attack, a built-in defence or a model's function in a record.

A built-in goes by its declared `version`, so tidying its code makes nothing run again. versions.json has each
one's hash, and a fingerprint of the code that its numbers were checked on. Once edited, it counts as a user's.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from bench._util.hashing import digest
from bench.core.attack import AnyAttack
from bench.plugins.files import reload_on_next_use
from bench.plugins.fingerprint import Fingerprint
from bench.plugins.reading import hashes_of_files, named_files

VERSIONS = Path(__file__).with_name("versions.json")
# Not what code is likely to log to, which would rename it each time that it ran.
_DATA_FILES: tuple[str, ...] = (
    ".json",
    ".yaml",
    ".yml",
    ".toml",
    ".ini",
    ".cfg",
    ".npy",
    ".npz",
    ".pkl",
    ".parquet",
)
_DATA_FILES += (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".h5", ".onnx")


def begin_command() -> None:
    """Within a command, code is loaded and named once. It may have changed by the next."""
    reload_on_next_use()
    parts_of.cache_clear()


@cache
def parts_of(code: Any) -> dict[str, str]:
    """A hash for each function, value and file that a class or a function reaches."""
    fingerprint = Fingerprint(code)
    if is_built_in(code):  # Its strings name no file, whatever may lie in the working folder.
        return fingerprint.parts
    # Doubt about an attack only runs it again, while doubt about a model would move it to another board.
    exact = not (isinstance(code, type) and issubclass(code, AnyAttack))
    return fingerprint.parts | hashes_of_files(
        named_files(fingerprint.strings, fingerprint.folders, _DATA_FILES, exact=exact)
    )


def code_hash(cls: type) -> str:
    return declared_hash(cls) or digest(parts_of(cls))


def declared_hash(cls: type) -> str | None:
    """The hash of a built-in's version. There is none for other code, or for a built-in that was edited."""
    if not is_built_in(cls):
        return None
    declared = _declared().get(built_in_key(cls))
    return declared["hash"] if declared and declared["code"] == digest(parts_of(cls)) else None


def is_built_in(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith(("bench.trainers.", "bench.attacks."))


def built_in_key(cls: Any) -> str:
    return f"{'defence' if cls.__module__.startswith('bench.trainers.') else 'attack'}/{cls.name}"


@cache
def _declared() -> dict[str, dict[str, str]]:
    declared: dict[str, dict[str, str]] = json.loads(VERSIONS.read_text(encoding="utf-8"))
    return declared
