"""A run's folder: round states, the trained model, shards and records."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from pydantic import BaseModel, TypeAdapter, ValidationError

from bench.checkpoint import load_tensors, save_tensors
from bench.defence import Server
from bench.errors import BenchError
from bench.files import PARTIAL, write_atomically
from bench.hashing import digest_file
from bench.models.classifier import Classifier
from bench.record import NewerFormatError, Record, Round, load_record

_HISTORY = TypeAdapter(list[Round])


class Trained(BaseModel):
    """Written last, so it marks the training as finished."""

    weights_file: str
    weights_hash: str
    history: list[Round]
    environment: dict[str, str]


class Store:
    """Reads and writes one run's files. A damaged file is named through `warn`, and then made again."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.folder, self._warn = folder, warn
        self.checkpoint = folder / "checkpoint"
        self.log = folder / "error.log"
        self._marker = self.checkpoint / "trained.json"

    def save_state(self, server: Server, history: list[Round]) -> None:
        """Keeps the round before as well, in case this one's file is damaged later."""
        tensors = {f"weights/{name}": tensor for name, tensor in server.weights.items()}
        tensors |= {f"state/{name}": tensor for name, tensor in server.state.items()}
        details = {
            "history": _HISTORY.dump_python(history, mode="json", exclude_none=True),
            "order": list(tensors),
        }
        save_tensors(self.folder / f"round-{server.round:06d}.safetensors", tensors, details)
        for path in self._states():
            if int(path.stem.removeprefix("round-")) not in (server.round, server.round - 1):
                path.unlink()

    def load_state(self, device: torch.device) -> tuple[Server, list[Round]] | None:
        for path in reversed(self._states()):
            try:
                tensors, details = load_tensors(path)
            except BenchError as error:
                self._warn(f"{error}. Training goes on from an earlier round.")
                continue
            history = _HISTORY.validate_python(details["history"])
            server = Server({}, {}, len(history))
            for key in details["order"]:
                part, _, name = key.partition("/")
                getattr(server, part)[name] = tensors[key].to(device)
            return server, history
        return None

    def save_trained(self, model: Classifier, history: list[Round], environment: dict[str, str]) -> Trained:
        model.save(self.checkpoint)
        weights_hash = digest_file(self.checkpoint / model.weights_file)
        trained = Trained(
            weights_file=model.weights_file,
            weights_hash=weights_hash,
            history=history,
            environment=environment,
        )
        write_atomically(self._marker, trained.model_dump_json(exclude_none=True).encode())
        for path in self._states()[:-1]:
            path.unlink()
        return trained

    def load_trained(self) -> Trained | None:
        if not self._marker.exists():
            return None
        path = self._marker
        try:
            trained = Trained.model_validate_json(path.read_bytes())
            path = self.checkpoint / trained.weights_file
            if digest_file(path) == trained.weights_hash:
                return trained
        except (OSError, ValidationError):
            pass
        self._warn(f"{path} is damaged or was replaced, and is made again from the saved training state.")
        return None

    def record_path(self, protocol: str) -> Path:
        return self.folder / f"record-{protocol[:8]}.json"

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

    def save_record(self, record: Record) -> None:
        record.save(self.record_path(record.protocol))
        shutil.rmtree(self.shards(record.protocol, record.weights_hash), ignore_errors=True)
        self.log.unlink(missing_ok=True)

    def sweep(self) -> None:
        """Removes what a killed writer left. Only the holder of the run's lock may call this."""
        for path in (*self.folder.glob(f"*{PARTIAL}"), *self.checkpoint.glob(f"*{PARTIAL}")):
            path.unlink(missing_ok=True)

    def _states(self) -> list[Path]:
        return sorted(self.folder.glob("round-" + "[0-9]" * 6 + ".safetensors"))
