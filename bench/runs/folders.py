"""Which folder a training belongs in. Each folder's identity.json says what was trained there."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from bench._util.files import slug, write_atomically
from bench._util.hashing import digest, digest_file
from bench.errors import BenchError
from bench.records.identity import Identity
from bench.records.record import Data
from bench.runs import format_1
from bench.runs.examination import Findings
from bench.runs.plan import Job
from bench.settings import EVALUATION_ONLY

_FILE = "identity.json"


class Label(BaseModel):
    recipe: str
    """A hash of all that decides the training, but for the code."""
    code_hash: str
    identity: Identity
    inputs: dict[str, str] = {}
    """The hash of each file that the training has read, by its path from the folder."""

    def changed_inputs(self, folder: Path) -> list[str]:
        changed = []
        for name, old in self.inputs.items():
            path = Path(os.path.normpath(folder.resolve() / name))
            if not path.is_file() or digest_file(path) != old:
                changed.append(f"`{path.name}`")
        return changed

    def matches(self, other: "Label") -> bool:
        same_name = (self.recipe, self.code_hash) == (other.recipe, other.code_hash)
        return same_name and self.identity.behaves_like(other.identity)


@dataclass(frozen=True)
class Place:
    folder: Path
    label: Label
    reason: str | None = None
    """Why an earlier training with the same settings does not serve."""

    def claim(self, job: Job, findings: Findings) -> None:
        """Creates the folder, or migrates it from format 1."""
        if (found := _label_in(self.folder)) is None:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with FileLock(self.folder / ".identity.lock"):
                    if (found := _label_in(self.folder)) is None:
                        format_1.migrate_records(self.folder, job, findings)
                        write_atomically(self.folder / _FILE, self.label.model_dump_json(indent=1).encode())
            except OSError as error:
                raise BenchError(f"Cannot create {error.filename}: {error.strerror}.") from error
        if found and not found.matches(self.label):
            raise BenchError(f"Another command has just taken {self.folder}. Run the same command again.")

    def note_inputs(self, read: set[Path], written: set[Path]) -> None:
        """The miniature may not have met these files. One that the training writes to is no input."""
        label = _label_in(self.folder) or self.label
        names = {path: os.path.relpath(path.resolve(), self.folder.resolve()) for path in read | written}
        inputs = dict(label.inputs)
        for path in read:
            if names[path] not in inputs and path.is_file():
                inputs[names[path]] = digest_file(path)
        for path in written:
            inputs.pop(names[path], None)
        if inputs != label.inputs:
            write_atomically(
                self.folder / _FILE,
                label.model_copy(update={"inputs": inputs}).model_dump_json(indent=1).encode(),
            )

    def identity(self) -> Identity:
        """For the record, which holds no paths."""
        inputs = (_label_in(self.folder) or self.label).inputs
        read = {
            "/".join(Path(name).parts[-2:]).removeprefix("../"): value[:16] for name, value in inputs.items()
        }
        return self.label.identity.model_copy(update={"read": read})


def label_of(job: Job, data: Data, findings: Findings) -> Label:
    recipe = digest(job.method, _training(job), job.hyperparameters, data.hash, data.client_counts)
    return Label(recipe=recipe, code_hash=findings.code_hash, identity=findings.identity)


def find_place(runs: Path, job: Job, data: Data, findings: Findings) -> Place:
    """The folder that holds this training or, if we cannot tell that one does, a new one."""
    label = label_of(job, data, findings)
    reason = None
    for folder, earlier in labelled_siblings(runs, job):
        if earlier.recipe != label.recipe:
            continue
        changes = label.identity.changes_since(earlier.identity) or "its code changed"
        if earlier.matches(label):
            if not (changed := earlier.changed_inputs(folder)):
                return Place(folder, earlier)
            changes = f"{', '.join(changed[:5])} changed"
        reason = f"It trains anew, and {folder.name} is kept: {changes}."

    def folder_for(hyperparameters: object, code_hash: str) -> Path:
        key = digest(_training(job), hyperparameters, code_hash, data.hash, data.client_counts)
        return runs / slug(job.suite) / f"{_prefix(job)}{key[:10]}"

    unlabelled = [folder for folder in _siblings(runs, job) if not (folder / _FILE).exists()]
    if unlabelled:
        old = folder_for(format_1.hyperparameters(job), format_1.code_hash(job))
        if old in unlabelled and format_1.is_of(old, job):
            return Place(old, label)
    for attempt in count():
        folder = folder_for(
            job.hyperparameters, digest(label.code_hash, attempt) if attempt else label.code_hash
        )
        # An empty one is another command's, which is about to label it.
        if not folder.exists() or (folder in unlabelled and not any(folder.glob("[!.]*"))):
            break
    if reason is None and attempt:
        reason = "It trains anew, as nothing says which code trained the folder of these settings."
    return Place(folder, label, reason)


def labelled_siblings(runs: Path, job: Job) -> Iterator[tuple[Path, Label]]:
    """The folders of the same method, profile and seed, from the oldest to the newest."""
    files = [folder / _FILE for folder in _siblings(runs, job) if (folder / _FILE).is_file()]
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
        if label := _label_in(file.parent):
            yield file.parent, label


def _siblings(runs: Path, job: Job) -> list[Path]:
    return list((runs / slug(job.suite)).glob(f"{_prefix(job)}*"))


def _prefix(job: Job) -> str:
    return f"{slug(job.method)}-{job.profile}-seed{job.seed}-"


def _training(job: Job) -> dict[str, object]:
    """Data counts by its content, and not by where it lies."""
    return job.settings.without(EVALUATION_ONLY | {"data", "test_data"})


def _label_in(folder: Path) -> Label | None:
    try:
        return Label.model_validate_json((folder / _FILE).read_bytes())
    except (OSError, ValidationError):
        return None
