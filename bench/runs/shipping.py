"""Taking plug-in files, and the helpers that they import, to a worker."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bench._util.files import write_atomically
from bench._util.hashing import digest
from bench.errors import BenchError
from bench.plugins.imports import sources
from bench.plugins.registry import Plugin


@dataclass(frozen=True)
class Shipment:
    """The files as they were when the command began."""

    files: dict[Path, bytes]

    @classmethod
    def of(cls, plugins: Sequence[Plugin]) -> Self:
        for plugin in plugins:
            if isinstance(plugin, type) and plugin.__module__ == "__main__":
                raise BenchError(
                    f"Workers cannot load {plugin.__name__} from a script or notebook. "
                    "Put it in a file of its own, and give that file as the plug-in."
                )
        has_files = any(isinstance(plugin, Path) for plugin in plugins)
        return cls(dict(sorted(sources.items())) if has_files else {})

    def unpack(self, scratch: Path) -> dict[Path, Path]:
        """Where each file is on this machine. The originals come first, as data may lie beside them."""
        with suppress(OSError):
            if all(path.read_bytes() == content for path, content in self.files.items()):
                return {path: path for path in self.files}
        root = os.path.commonpath([path.parent for path in self.files])
        folder = scratch.resolve() / digest([(str(path), each.hex()) for path, each in self.files.items()])
        copies = {path: folder / path.relative_to(root) for path in self.files}
        for path, copy in copies.items():
            if not copy.exists():
                write_atomically(copy, self.files[path])
        return copies
