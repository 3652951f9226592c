"""Clients' states on disk, a file for each, so that only the client in training is in memory."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from bench._util.files import atomic
from bench._util.tensor_files import load_tensors, save_tensors
from bench.core.server import Tensors


@dataclass
class ClientFiles:
    """A round writes new files and leaves the old ones, since a kill takes the run back to the round before."""

    folder: Path
    device: torch.device
    latest: dict[int, int]
    """For each client that has a state, the round that wrote it. The round's own state saves this."""
    round: int = 0
    """The round under way, from 1."""

    def get(self, index: int) -> Tensors | None:
        if index not in self.latest:
            return None
        tensors, order = load_tensors(self._path(index, self.latest[index]))
        return {name: tensors[name].to(self.device) for name in order}

    def __setitem__(self, index: int, state: Tensors) -> None:
        save_tensors(self._path(index, self.round), state, list(state))
        self.latest[index] = self.round

    def check(self) -> None:
        """Raises a BenchError if a file is damaged."""
        for index, round_number in self.latest.items():
            load_tensors(self._path(index, round_number))

    def copy_from(self, folder: Path) -> None:
        for index, round_number in self.latest.items():
            path = self._path(index, round_number)
            with atomic(path) as scratch:
                shutil.copyfile(folder / path.name, scratch)

    def prune(self, earlier: dict[int, int]) -> None:
        """Keeps the latest files, and the `earlier` ones."""
        wanted = {self._path(*each).name for each in (*self.latest.items(), *earlier.items())}
        for path in self.folder.glob("*"):
            if path.name not in wanted:
                path.unlink()

    def _path(self, index: int, round_number: int) -> Path:
        return self.folder / f"client-{index}-round-{round_number}.safetensors"
