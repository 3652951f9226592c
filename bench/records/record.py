"""The record: one self-describing JSON file per suite, method and seed. Nothing here imports torch."""

import base64
import os
import zlib
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, ValidationError, model_validator

from bench._util.files import write_atomically
from bench._util.hashing import digest
from bench.errors import BenchError, invalid
from bench.records.identity import Identity
from bench.settings import INCIDENTAL, TRACKING, TUNABLE, Settings

FORMAT = 2
MAX_EXAMPLES = 100_000_000


class NewerFormatError(BenchError):
    """A record from a later version, which must be neither read nor overwritten."""


def _unpack_bits(value: object) -> NDArray[np.bool_]:
    if not isinstance(value, str):
        # A copy: a small torch buffer kept from each shard would fragment the heap, and memory would grow.
        return np.asarray(value, dtype=bool).flatten()
    count, _, payload = value.partition(":")
    packed = np.frombuffer(base64.b64decode(payload, validate=True), np.uint8)
    if len(packed) != (int(count) + 7) // 8:
        raise ValueError(f"expected {count} packed bits")
    return np.unpackbits(packed, count=int(count)).astype(bool)


def _pack_bits(bits: NDArray[np.bool_]) -> str:
    return f"{len(bits)}:{base64.b64encode(np.packbits(bits).tobytes()).decode()}"


def _unpack_labels(value: object) -> NDArray[np.int64]:
    if not isinstance(value, str):
        return np.asarray(value, dtype=np.int64).flatten()
    try:
        raw = zlib.decompressobj().decompress(base64.b64decode(value, validate=True), 4 * MAX_EXAMPLES)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    return np.frombuffer(raw, "<u4").astype(np.int64)


def _pack_labels(labels: NDArray[np.int64]) -> str:
    return base64.b64encode(zlib.compress(labels.astype("<u4").tobytes(), 9)).decode()


Bits = Annotated[NDArray[np.bool_], PlainValidator(_unpack_bits), PlainSerializer(_pack_bits)]
Labels = Annotated[NDArray[np.int64], PlainValidator(_unpack_labels), PlainSerializer(_pack_labels)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Verdicts(_Part):
    """What one attack did to each test example."""

    threat: Literal["norm", "text"] = "norm"
    """`norm` perturbs pixels or embeddings within ε. `text` edits the text, and is ranked apart."""
    right: Bits
    """Whether the model is right on the attacked input. Robust means right here and on the clean input."""
    misclassified_attacked: bool = False
    """Whether examples that are wrong when clean were attacked too; only then is `right` the paper's measure."""
    seconds: float = 0.0
    forward_passes: int = 0
    gradient_passes: int = 0
    notes: list[str] = []
    code_hash: str = ""
    idle: bool = False
    """Whether it gave back every text as it was."""

    @classmethod
    def joined(cls, shards: Sequence[Self]) -> Self:
        return cls(
            threat=shards[0].threat,
            right=np.concatenate([shard.right for shard in shards]),
            misclassified_attacked=shards[0].misclassified_attacked,
            seconds=round(sum(shard.seconds for shard in shards), 3),
            forward_passes=sum(shard.forward_passes for shard in shards),
            gradient_passes=sum(shard.gradient_passes for shard in shards),
            idle=all(shard.idle for shard in shards),
            notes=list(dict.fromkeys(note for shard in shards for note in shard.notes)),
        )

    def add_to(self, evaluation: "Evaluation", name: str) -> None:
        evaluation.attacks[name] = self


class Paired(_Part):
    """A fixed adversarial test set, such as AdvGLUE, some of whose rows have a clean original."""

    data_hash: str
    right: Bits
    has_original: Bits
    original_right: Bits
    kinds: list[str]
    """The type of each row's perturbation."""
    sources: Labels
    """For each row, the first row that was made from the same original. Such rows are not independent."""
    code_hash: str = ""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        columns: tuple[Sized, ...] = (
            self.right,
            self.has_original,
            self.original_right,
            self.kinds,
            self.sources,
        )
        if len(set(map(len, columns))) > 1 or not self.kinds:
            raise ValueError("the paired verdicts differ in length")
        if self.sources.max() >= len(self.sources):
            raise ValueError("a paired row's source is not a row")
        return self

    def add_to(self, evaluation: "Evaluation", name: str) -> None:
        evaluation.paired[name] = self


class Flag(_Part):
    """A finding of the audit."""

    name: str
    detail: str


class Evaluation(_Part):
    """Per-example verdicts on one model. Every reported number follows from these."""

    class_names: list[str]
    train_counts: list[int] | None = None
    labels: Labels
    clean: Bits
    attacks: dict[str, Verdicts] = {}
    paired: dict[str, Paired] = {}
    flags: list[Flag] = []
    called_for: list[str] | None = None
    """The attacks that the audit asked for, whoever ran them. Format 1 does not say."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        lengths = {len(self.labels), len(self.clean), *(len(each.right) for each in self.attacks.values())}
        if len(lengths) > 1 or not len(self.labels):
            raise ValueError("the verdicts and the labels differ in length")
        classes = len(self.class_names)
        if self.labels.max() >= classes or (self.train_counts and len(self.train_counts) != classes):
            raise ValueError("the labels or training counts do not match the class names")
        return self

    def robust(self, attack: str) -> NDArray[np.bool_]:
        return self.clean & self.attacks[attack].right

    def norm_attacks(self) -> list[str]:
        return [name for name, verdicts in self.attacks.items() if verdicts.threat == "norm"]

    def worst_case(self) -> NDArray[np.bool_] | None:
        """Which examples survive every norm-bounded attack; None if none was run."""
        survivors = [self.robust(name) for name in self.norm_attacks()]
        return np.logical_and.reduce(survivors) if survivors else None


class Round(_Part):
    """One round of training. The accuracies are there on tracked rounds."""

    round: int
    loss: float
    seconds: float
    bytes_sent: int
    """From all of the round's clients to the server."""
    passes: float | None = None
    """Through the model, for each training example of those clients. Format 1 did not count them."""
    natural: float | None = None
    robust: float | None = None
    attacked: float | None = None
    tracked_on: Literal["validation", "training"] | None = None
    """The examples behind the accuracies. Format 1 has no such field, and used the evaluation's examples."""
    tracked_size: int | None = None


class Checkpoint(_Part):
    """The last or the best round's weights on the evaluation's examples, under the suite's `track_attack`."""

    round: int
    weights_hash: str
    clean: Bits
    robust: Bits


class Data(_Part):
    hash: str
    """Of the source's content, whatever its order or file format."""
    size: int
    split_hash: str
    """Of each client's examples and of the test examples."""
    client_counts: list[list[int]]
    """Training examples per client and class."""


class Credit(_Part):
    author: str | None = None
    paper: str | None = None
    code: str | None = None


class Record(_Part):
    """One method and seed under one protocol. docs/reports.md lists the fields.

    `scores` has the headline numbers, `history` the training curves, and `evaluation` the verdicts.
    """

    format: Literal[1, 2] = 2
    """Format 2 only adds fields, so a record of format 1 is read as it is."""
    suite: str
    profile: str
    method: str
    seed: int
    settings: Settings
    hyperparameters: dict[str, Any]
    overrides: dict[str, Any]
    """Where this run differs from the suite. A method's field is keyed `METHOD.FIELD`."""
    command: list[str]
    code_hash: str
    """Names the defence, the model and the core: by their versions if built in, and otherwise by their code."""
    model_hash: str = ""
    """Names a model that is more than its name says: a user's code, a local folder, or a later version."""
    identity: Identity | None = None
    """What `code_hash` stands for, and how that code behaved. Format 1 has none."""
    weights_hash: str
    """The SHA-256 of the weights file that was evaluated."""
    weights_url: str | None = None
    """Where a leaderboard entry's weights are, if they are too large to lie beside it."""
    data: Data
    model: dict[str, Any]
    """Facts about the model, such as its size and, for text, ε as a share of the embedding RMS."""
    environment: dict[str, str]
    created: str
    notes: list[str] = []
    credit: Credit = Credit()
    history: list[Round]
    scores: dict[str, float]
    """The headline numbers, for readers of the file. Reports compute them again from the verdicts."""
    evaluation: Evaluation
    checkpoints: dict[Literal["last", "best"], Checkpoint] = {}
    """Both, if the run kept a best one. `settings.checkpoint` says which of them `evaluation` is of."""

    @model_validator(mode="after")
    def _check_checkpoints(self) -> Self:
        if len(self.checkpoints) == 1:
            raise ValueError("checkpoints must hold both the last and the best")
        for each in self.checkpoints.values():
            if not len(each.clean) == len(each.robust) == len(self.evaluation.labels):
                raise ValueError("a checkpoint's verdicts and the labels differ in length")
        return self

    @property
    def protocol(self) -> str:
        """Records are ranked together only when this is equal."""
        return protocol_hash(self.suite, self.profile, self.settings, self.data.hash, self.model_hash)

    @property
    def file_name(self) -> str:
        return record_file_name(self.protocol)

    def save(self, path: Path) -> None:
        current = self.model_copy(update={"format": FORMAT})
        write_atomically(path, current.model_dump_json(indent=1).encode() + b"\n")


def record_file_name(protocol: str) -> str:
    return f"record-{protocol[:8]}.json"


def protocol_hash(suite: str, profile: str, settings: Settings, data_hash: str, model_hash: str = "") -> str:
    """Data, and a model that a file defines, count by their content and not by where they lie."""
    # Tracking is part of the protocol once it chooses the checkpoint.
    incidental = INCIDENTAL - TRACKING if settings.checkpoint == "best" else INCIDENTAL
    values = settings.without(TUNABLE | incidental | {"data", "test_data"})
    return digest(suite, profile, values | ({"model": model_hash} if model_hash else {}), data_hash)


def load_record(path: Path) -> Record:
    try:
        return Record.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise BenchError(f"Cannot read the record {path}: {error}") from None
    except ValidationError as error:
        for problem in error.errors():
            if problem["loc"] == ("format",):
                raise NewerFormatError(
                    f"{path} has format {problem['input']!r}, and this version reads up to format {FORMAT}. "
                    "Upgrade fedrobustbench."
                ) from None
        raise invalid(f"The record {path} is damaged", error) from None


def record_paths(folder: Path) -> list[Path]:
    """The records under a runs folder or a leaderboard, or in one run."""
    found = []
    # os.walk passes over a folder that a running command removes; Path.rglob raises.
    for parent, folders, files in os.walk(folder):
        # An entry's weights lie in a folder of its name, and an adapter has JSON files of its own.
        skipped = {"checkpoint", "best", "shards", *(name.removesuffix(".json") for name in files)}
        files = [name for name in files if name != "identity.json"]
        folders[:] = [name for name in folders if not name.startswith(".") and name not in skipped]
        found += [Path(parent, name) for name in files if name.endswith(".json") and not name.startswith(".")]
    return sorted(found)
