"""Writing files so that a crash or a full disk never leaves half of one."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from bench.errors import BenchError

PARTIAL = ".partial"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` once it is whole and on disk."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise BenchError(
            f"Cannot write {path}: {error.strerror or error}. Fix that and run the same command to go on."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def cache_folder() -> Path:
    return Path(os.environ.get("BENCH_CACHE") or user_cache_path("fedrobustbench"))


def slug(name: str) -> str:
    """A name that is safe as part of a file name on any system."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
