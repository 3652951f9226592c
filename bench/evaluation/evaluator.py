"""A whole evaluation, shard by shard, so that memory stays flat and a stopped one goes on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from torch import Tensor

from bench._util.files import write_atomically
from bench._util.hashing import digest
from bench._util.progress import Progress
from bench._util.seeding import seeded
from bench.core.attack import AnyAttack, Trial
from bench.core.classifier import Classifier
from bench.core.examples import Examples
from bench.core.losses import margin
from bench.core.modality import modality_of
from bench.errors import BenchError
from bench.evaluation.audit import Audit
from bench.evaluation.flags import find_flags
from bench.evaluation.judge import Judge, judging
from bench.plugins.versions import code_hash
from bench.records.record import Bits, Evaluation, Labels, Verdicts
from bench.records.scores import audit_attacks
from bench.settings import Settings

Keeper = Callable[[str, slice, Tensor], None]
"""Receives an attack's name, some rows of the test set, and the inputs that those were judged on."""
M = TypeVar("M", bound=BaseModel)

# How far rounding moves a margin between machines, as a share of the largest logit.
_ROUNDING = {"fp32": 1e-3, "tf32": 1e-2, "bf16": 5e-2}
_RANDOM_DISAGREEMENT = 0.15


class _Clean(BaseModel):
    right: Bits
    predictions: Labels


@dataclass
class Evaluator:
    judge: Judge
    examples: Examples
    """Encoded for the judge's model."""
    class_names: list[str]
    settings: Settings
    seed: int = 0
    folder: Path | None = None
    """Where shards are saved. It must be particular to these weights, examples and settings."""
    lock: Callable[[Path], AbstractContextManager[Any]] = nullcontext
    """Is held while a shard is computed, so that no two processes compute the same one."""
    keep: Keeper | None = None
    progress: Progress = field(default_factory=Progress)
    known_from_gpu: bool = False
    """Whether earlier verdicts on these weights were given on a GPU."""
    _clean: dict[int, _Clean] = field(default_factory=dict)

    def __post_init__(self) -> None:
        least = int(self.examples.labels.min())
        most = int(self.examples.labels.max())
        if least < 0 or most >= self.judge.classes:
            raise BenchError(
                f"The labels span {least} to {most}, but the model has {self.judge.classes} outputs."
            )

    @classmethod
    @contextmanager
    def open(
        cls, model: Classifier, examples: Examples, class_names: list[str], settings: Settings, **fields: Any
    ) -> Iterator[Self]:
        """An evaluator of the model on `examples`, which it encodes. The model comes back as it was."""
        encoded = model.encode(examples)
        with judging(model, encoded, settings) as judge:
            yield cls(judge, encoded, class_names, settings, **fields)

    @property
    def shards(self) -> range:
        return shard_range(len(self.examples), self.settings)

    def evaluate(
        self,
        attacks: Mapping[str, AnyAttack],
        train_counts: list[int] | None = None,
        known: Evaluation | None = None,
    ) -> Evaluation:
        """Runs `attacks` and the audit. `known` holds earlier results for the same weights, which are kept."""
        contradicted = self.adopt_clean(known.clean) if known else 0
        if contradicted:
            self.progress.warn(
                "The model's clean verdicts are no longer those on record, so its attacks are dropped."
            )
            known = None
        clean = [self._clean_shard(index) for index in self.shards]
        right = np.concatenate([shard.right for shard in clean])
        evaluation = Evaluation(
            class_names=self.class_names,
            train_counts=train_counts,
            labels=self.examples.labels.numpy(),
            clean=right,
            attacks=dict(known.attacks) if known else {},
            paired=dict(known.paired) if known else {},
            called_for=audit_attacks(known, self.settings) if known else [],
        )
        for name, attack in outstanding(attacks, known).items():
            self.add(evaluation, name, attack)

        predictions = np.concatenate([shard.predictions for shard in clean])
        audit = Audit(self.judge, self.whole(right), evaluation, predictions, attacks)
        with seeded(self.seed, "audit"):
            remedy = audit.probe()
        if remedy:
            evaluation.called_for = list(dict.fromkeys([*(evaluation.called_for or ()), remedy.name]))
            if remedy.name not in evaluation.attacks:
                self.add(evaluation, remedy.name, remedy)
        evaluation.flags = find_flags(evaluation, predictions, audit.symptoms, random=self.judge.random)
        return evaluation

    def whole(self, clean: NDArray[np.bool_]) -> Trial:
        positions = torch.arange(len(self.examples))
        return Trial(self.examples, torch.from_numpy(clean), positions, self.settings, self.class_names)

    def adopt_clean(self, recorded: NDArray[np.bool_]) -> int:
        """Makes recorded clean verdicts its own, unless the model contradicts some. It returns how many.

        Machines round differently, so a verdict may differ where the two best logits are nearly equal.
        """
        if len(recorded) != len(self.examples):
            return len(recorded)
        contradicted = sum(self._contradictions(index, recorded) for index in self.shards)
        tolerated = _RANDOM_DISAGREEMENT * len(recorded) if self.judge.random else 0
        if contradicted > tolerated:
            return contradicted
        for index in self.shards:
            rows, _ = self._rows(index)
            self._clean[index] = _Clean(right=recorded[rows], predictions=self._clean[index].predictions)
        return 0

    def shard(self, name: str, attack: AnyAttack, index: int) -> Verdicts:
        """One attack on one shard. The result does not depend on what else has run, or where."""

        def compute() -> Verdicts:
            rows, positions = self._rows(index)
            clean = torch.from_numpy(self._clean_shard(index).right)
            keep = partial(self.keep, name, rows) if self.keep else None
            trial = Trial(self.examples[rows], clean, positions, self.settings, self.class_names, keep)
            with seeded(self.seed, "attack", name, index):
                return Verdicts.model_validate(attack.judged_by(self.judge, trial))

        key = shard_key(name, attack, index)
        with self.lock(self.folder / f"{key}.lock") if self.folder else nullcontext():
            return self._saved(key, Verdicts, compute)

    def add(self, evaluation: Evaluation, name: str, attack: AnyAttack) -> None:
        if attack.brings_examples:
            with seeded(self.seed, "attack", name):
                result = attack.judged_by(self.judge, self.whole(evaluation.clean))
        else:
            parts = []
            with self.progress.task(name, len(self.examples)) as advance:
                for index in self.shards:
                    parts.append(self.shard(name, attack, index))
                    advance(len(parts[-1].right))
            result = Verdicts.joined(parts)
            for key, value in self.settings.attack_fields.get(name, {}).items():
                result.notes.append(f"Its {key} is set to {value}.")
        result.code_hash = code_hash(type(attack))
        result.add_to(evaluation, name)

    def _clean_shard(self, index: int) -> _Clean:
        def compute() -> _Clean:
            rows, positions = self._rows(index)
            batch = self.judge.model.batch(self.examples[rows])
            with seeded(self.seed, "clean", index):
                predictions = self.judge.logits(batch).argmax(1).cpu()
                right = (
                    self.judge.right(batch, positions) if self.judge.random else predictions == batch.y.cpu()
                )
            return _Clean(right=right.numpy(), predictions=predictions.numpy())

        if index not in self._clean:
            self._clean[index] = self._saved(f"clean-{index}", _Clean, compute)
        return self._clean[index]

    def _contradictions(self, index: int, recorded: NDArray[np.bool_]) -> int:
        rows, _ = self._rows(index)
        differs = self._clean_shard(index).right != recorded[rows]
        if not differs.any():
            return 0
        batch = self.judge.model.batch(self.examples[rows])
        with seeded(self.seed, "clean", index):
            logits = self.judge.logits(batch).float()
        is_clear = margin(logits, batch.y).abs() > self._rounding() * logits.abs().amax(1)
        return int((differs & is_clear.cpu().numpy()).sum())

    def _rounding(self) -> float:
        on_gpu = self.known_from_gpu or self.judge.model.device.type != "cpu"
        return _ROUNDING[modality_of(self.settings).verdict_precision(self.settings, on_gpu=on_gpu)]

    def _rows(self, index: int) -> tuple[slice, torch.Tensor]:
        start = index * self.settings.shard_size
        stop = min(start + self.settings.shard_size, len(self.examples))
        return slice(start, stop), torch.arange(start, stop)

    def _saved(self, key: str, kind: type[M], compute: Callable[[], M]) -> M:
        if self.folder is None:
            return compute()
        path = self.folder / f"{key}-of-{self.settings.shard_size}.json"
        if path.exists():
            try:
                return kind.model_validate_json(path.read_bytes())
            except ValidationError:
                self.progress.warn(f"The shard {path} is damaged, and is computed again.")
        result = compute()
        write_atomically(path, result.model_dump_json().encode())
        return result


def shard_key(name: str, attack: AnyAttack, index: int) -> str:
    return f"{digest(name, code_hash(type(attack)))}-{index}"


def shard_range(examples: int, settings: Settings) -> range:
    return range(-(-examples // settings.shard_size))


def outstanding(attacks: Mapping[str, AnyAttack], known: Evaluation | None) -> dict[str, AnyAttack]:
    """The attacks that `known` lacks, or has from other code."""
    results = known.attacks | known.paired if known else {}
    return {
        name: attack
        for name, attack in attacks.items()
        if name not in results or results[name].code_hash != code_hash(type(attack))
    }
