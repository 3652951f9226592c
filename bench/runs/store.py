"""A run's folder: round states, the trained model, shards and records."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, TypeAdapter, ValidationError

from bench._util.files import PARTIAL, write_atomically
from bench._util.hashing import digest, digest_file
from bench._util.tensor_files import load_tensors, save_tensors
from bench.core.classifier import Classifier
from bench.core.server import Server, Tensors
from bench.errors import BenchError
from bench.records.record import NewerFormatError, Record, Round, load_record, record_file_name
from bench.runs.client_files import ClientFiles

_HISTORY = TypeAdapter(list[Round])


Which = Literal["last", "best"]


@dataclass
class State:
    """All that a training needs in order to go on."""

    server: Server
    history: list[Round] = field(default_factory=list)
    best: Tensors = field(default_factory=dict)
    """The deployed weights of the best round so far, among the multiples of `track_every`."""
    depends_on_length: bool = False
    """Whether these rounds might have gone otherwise in a longer run."""
    clients: dict[int, int] = field(default_factory=dict)
    """For each client that has a state, the round of its file."""


class Kept(BaseModel):
    round: int
    weights_hash: str


class Trained(BaseModel):
    """Written last, so it marks the training as finished."""

    weights_file: str
    weights_hash: str
    """Of the checkpoint to evaluate. On disk, that is the last."""
    history: list[Round]
    environment: dict[str, str]
    kept: dict[Which, Kept] = {}
    """Both checkpoints, if there is a best one."""


class Store:
    """Reads and writes one run's files. A damaged file is named through `warn`, and then made again.

    The training, each record and each shard have a lock of the operating system's, which ends with its
    process. Unless `wait` is set, taking one that is held raises `filelock.Timeout`.
    """

    def __init__(self, folder: Path, warn: Callable[[str], None], wait: bool = True) -> None:
        self.folder = folder
        self._warn = warn
        self._timeout = -1 if wait else 0
        self.checkpoint = folder / "checkpoint"
        self.checkpoints: dict[Which, Path] = {"last": self.checkpoint, "best": folder / "best"}
        self._marker = self.checkpoint / "trained.json"

    def training_lock(self) -> BaseFileLock:
        return FileLock(self.folder / ".lock", timeout=self._timeout)

    def record_lock(self, protocol: str) -> BaseFileLock:
        return FileLock(self.folder / f".record-{protocol[:8]}.lock", timeout=self._timeout)

    def shard_lock(self, path: Path) -> BaseFileLock:
        return FileLock(path, timeout=self._timeout)

    def client_files(self, state: State, device: torch.device) -> ClientFiles:
        return ClientFiles(self.folder / "clients", device, state.clients)

    def save_state(self, state: State) -> None:
        """Keeps the round before as well, in case this one's file is damaged later."""
        server = state.server
        parts = {"weights": server.weights, "state": server.state, "best": state.best}
        tensors = {f"{part}/{name}": tensor for part in parts for name, tensor in parts[part].items()}
        details = {
            "history": _HISTORY.dump_python(state.history, mode="json", exclude_none=True),
            "order": list(tensors),
            "depends_on_length": state.depends_on_length,
            "clients": state.clients,
        }
        save_tensors(self.folder / f"round-{server.round:06d}.safetensors", tensors, details)
        for path in self._states():
            if int(path.stem.removeprefix("round-")) not in (server.round, server.round - 1):
                path.unlink()

    def load_state(self, device: torch.device) -> State | None:
        for path in reversed(self._states()):
            try:
                state = _read_state(path, device)
                self.client_files(state, device).check()
                return state
            except BenchError as error:
                self._warn(f"{error}. Training goes on from an earlier round.")
        return None

    def rounds_saved(self) -> int:
        states = self._states()
        return int(states[-1].stem.removeprefix("round-")) if states else 0

    def save_checkpoint(self, model: Classifier, which: Which) -> str:
        """Returns the hash of the weights."""
        model.save(self.checkpoints[which])
        return digest_file(self.checkpoints[which] / model.weights_file)

    def mark_trained(self, trained: Trained) -> None:
        for path in self._states()[:-1]:
            path.unlink()
        write_atomically(self._marker, trained.model_dump_json(exclude_none=True).encode())

    def load_trained(self) -> Trained | None:
        if not self._marker.exists():
            return None
        path = self._marker
        try:
            trained = Trained.model_validate_json(path.read_bytes())
            hashes = {which: each.weights_hash for which, each in trained.kept.items()}
            for which, expected in (hashes or {"last": trained.weights_hash}).items():
                path = self.checkpoints[which] / trained.weights_file
                if digest_file(path) != expected:
                    break
            else:
                return trained
        except (OSError, ValidationError):
            pass
        self._warn(f"{path} is damaged or was replaced, and is made again from the saved training state.")
        return None

    def record_path(self, protocol: str) -> Path:
        return self.folder / record_file_name(protocol)

    def load_record(self, protocol: str, weights_hash: str) -> Record | None:
        if not self.record_path(protocol).exists():
            return None
        try:
            record = load_record(self.record_path(protocol))
        except NewerFormatError:
            raise
        except BenchError as error:
            self._warn(f"{error}. The model is evaluated again.")
            return None
        return record if record.weights_hash == weights_hash else None

    def shards(self, protocol: str, weights_hash: str) -> Path:
        return self.folder / "shards" / f"{protocol[:8]}-{weights_hash[:16]}"

    def has_shard(self, shards: Path, key: str) -> bool:
        return any(shards.glob(f"{key}-*.json"))

    def log(self, protocol: str) -> Path:
        return self.folder / f"error-{protocol[:8]}.log"

    def save_record(self, record: Record) -> None:
        """Only the holder of the record's lock may call this."""
        path = self.record_path(record.protocol)
        _remove(self.folder, f".{path.name}*{PARTIAL}")
        record.save(path)
        self.log(record.protocol).unlink(missing_ok=True)
        self.prune_shards(record)

    def prune_shards(self, record: Record) -> None:
        """Removes the shards that the record now holds, and spares those of attacks still under way."""
        shards = self.shards(record.protocol, record.weights_hash)
        with suppress(OSError):
            for name, verdicts in record.evaluation.attacks.items():
                _remove(shards, f"*{digest(name, verdicts.code_hash)}-*")
            if all("clean-" in path.name for path in shards.iterdir()):
                _remove(shards, "*clean-*")
                shards.rmdir()

    def sweep(self) -> None:
        """Removes what a killed trainer left. Only the holder of the training lock may call this."""
        _remove(self.folder, f".round-*{PARTIAL}")
        for folder in self.checkpoints.values():
            _remove(folder, f"*{PARTIAL}")

    def _states(self) -> list[Path]:
        return sorted(self.folder.glob("round-" + "[0-9]" * 6 + ".safetensors"))


def _read_state(path: Path, device: torch.device) -> State:
    tensors, details = load_tensors(path)
    try:  # The checksum covers the tensors, and not the details.
        history = _HISTORY.validate_python(details["history"])
        clients = TypeAdapter(dict[int, int]).validate_python(details.get("clients", {}))
        parts: dict[str, dict[str, torch.Tensor]] = {"weights": {}, "state": {}, "best": {}}
        for key in details["order"]:
            part, _, name = key.partition("/")
            parts[part][name] = tensors[key].to(device)
    except (KeyError, TypeError, ValidationError) as error:
        raise BenchError(f"The checkpoint {path} is damaged or is not a round's state") from error
    server = Server(parts["weights"], parts["state"], len(history))
    # Format 1 does not say, and what we cannot tell, we assume.
    return State(server, history, parts["best"], details.get("depends_on_length", True), clients)


def _remove(folder: Path, pattern: str) -> None:
    for path in folder.glob(pattern):
        path.unlink(missing_ok=True)
