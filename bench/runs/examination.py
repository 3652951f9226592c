"""Finding out which code a training would run, and how that code behaves."""

import json
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench._util.hashing import digest
from bench.core.modality import HUB_REVISION, modality_of
from bench.data.split import Split
from bench.errors import BenchError
from bench.plugins.fingerprint import Fingerprint
from bench.plugins.imports import modules_within
from bench.plugins.reading import hashes_of_files, named_files, watching_files
from bench.plugins.registry import Registry
from bench.plugins.versions import declared_hash
from bench.records.identity import Behaviour, Identity, changed_names
from bench.runs.plan import Job
from bench.training import federation
from bench.training.adapting import adapts_model
from bench.training.miniature import Miniature, miniature_settings

# Compiled libraries open these, so Python does not see them being read.
_READ_UNSEEN = (".safetensors", ".parquet", ".h5", ".onnx")


@dataclass(frozen=True)
class Findings:
    identity: Identity
    code_hash: str
    model_hash: str
    stamps: dict[Path, tuple[int, int] | None] = field(default_factory=dict)
    """The size and time of each data file that the code reads."""
    warnings: tuple[str, ...] = ()
    """Where the run may not be what the defence's author meant."""
    rebuilds: bool = True
    """Whether the model that is trained answers as one that is rebuilt from its weights."""

    @property
    def notes(self) -> list[str]:
        behaviour = self.identity.behaviour
        if behaviour and behaviour.failure:
            return [
                *self.warnings,
                f"Its miniature ends in a {behaviour.failure}, so it is known by its code.",
            ]
        return list(self.warnings)

    def check_files(self) -> None:
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise BenchError(f"{path} has changed since this command began. Run the same command again.")


class Examiner:
    """Remembers its findings, so that the seeds and cells of one command share a miniature."""

    def __init__(self) -> None:
        self._findings: dict[object, Findings] = {}
        self.files_read: dict[str, set[Path]] = defaultdict(set)
        """By each method, in its real trainings."""

    def examine(self, job: Job, split: Split) -> Findings:
        cls = Registry(job.plugins).defence_class(job.method)
        miniature = miniature_of(job, split)
        key = (cls, json.dumps(job.hyperparameters), miniature.settings.model_dump_json(), split.data.hash)
        if key not in self._findings:
            model_parts = modality_of(job.settings).check_model(job.settings)
            self._findings[key] = _examine(cls, model_parts, miniature)
        return self._findings[key]


def miniature_of(job: Job, split: Split) -> Miniature:
    make_defence = partial(Registry(job.plugins).defence, job.method, job.hyperparameters)
    return Miniature(make_defence, miniature_settings(job.settings), split.train[:1], split.class_names)


def shared_variable(method: str, names: str) -> BenchError:
    return BenchError(
        f"{method} changes {names} as it trains, and its numbers depend on that. All clients would share it, "
        "and a stopped run would lose it. Keep it in server.state or client.state."
    )


def model_hash_of(parts: dict[str, str]) -> str:
    """A Hub model's board goes by its name, as a built-in's does."""
    return "" if parts.keys() <= {HUB_REVISION} else digest(parts)


def _examine(cls: type, model_parts: dict[str, str], miniature: Miniature) -> Findings:
    declared = declared_hash(cls)
    model_hash = model_hash_of(model_parts)
    before = Fingerprint(cls)
    loaded = set(sys.modules)
    unseen = {
        path: _stamp(path) for path in named_files(before.strings, before.folders, _READ_UNSEEN, exact=False)
    }
    notes: list[str] = []
    behaviour: Behaviour | None
    try:
        with watching_files() as watch:
            behaviour = miniature.run()
        if before.is_indirect:  # So that an edit to what it has just imported is loaded by the next command.
            modules_within(before.folders, loaded)
        after = Fingerprint(cls).parts
        # What the code itself writes to, such as a log or a cache, does not say which code it is.
        parts = {name: value for name, value in before.parts.items() if after.get(name) == value}
        rebuilds = bool(declared) or miniature.rebuilds()
        if (not declared or model_hash) and not miniature.run("everywhere").matches(behaviour):
            behaviour = _diagnose(miniature, behaviour, changed_names(before.parts, after), notes)
        if not declared and behaviour and not miniature.run(resumed=True).matches(behaviour):
            raise BenchError(
                f"{miniature.make_defence().name} would give other numbers after a stop and a resume. It keeps "
                "something between rounds on the model, in a hook or in a closure. Keep it in server.state or "
                "client.state, and remove a hook in after_training."
            )
    finally:
        before.undo.restore()
    if not rebuilds:
        notes.append(
            "The defence changes the model outside adapt_model(). That change acts in training only: "
            "the model is evaluated as rebuilt from its weights."
        )

    files = watch.read | {path for path in unseen if _stamp(path) == unseen[path]}
    others = hashes_of_files(files)
    if federation.VERSION > 1:
        others["the core's version"] = str(federation.VERSION)
    defence_parts = {miniature.make_defence().name: declared} if declared else parts
    code = defence_parts | others | {model_label(name): value for name, value in model_parts.items()}
    # Format 1 hashed the first two alone, and its built-in runs keep their names.
    hashed = [declared or digest(parts), model_parts.get(HUB_REVISION, model_hash)]
    return Findings(
        identity=Identity(code=code, behaviour=behaviour, adapts_model=adapts_model(cls)),
        code_hash=digest(*hashed, others) if others else digest(*hashed),
        model_hash=model_hash,
        stamps={path: _stamp(path) for path in files},
        warnings=tuple(notes),
        rebuilds=rebuilds,
    )


def model_label(name: str) -> str:
    return f"the model's {name}"


def _diagnose(miniature: Miniature, first: Behaviour, written: str, notes: list[str]) -> Behaviour | None:
    """A second miniature, in which `self` lasted, gave other numbers than the first. This finds out why."""
    method = miniature.make_defence().name
    if not miniature.run().matches(first):
        if written:
            raise shared_variable(method, written)
        notes.append(
            "Its miniature does not repeat itself, so it is known by its code alone, and a resumed run may "
            "end elsewhere. Draw from torch's global generator."
        )
        return None
    if not miniature.run("on the server").matches(first):
        raise BenchError(
            f"{method} keeps something on `self` from one round to the next, where a stopped run would lose it. "
            "Keep it in server.state."
        )
    notes.append(
        "What the defence puts on `self` while a client trains is dropped when that client is done, and this "
        "changes its numbers. What a client should keep over rounds belongs in client.state."
    )
    return first


def _stamp(path: Path) -> tuple[int, int] | None:
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns
