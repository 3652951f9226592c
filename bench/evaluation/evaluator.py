"""A whole evaluation, shard by shard, so that memory stays flat and a stopped one goes on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from bench._util.files import write_atomically
from bench._util.hashing import digest
from bench._util.progress import Progress
from bench._util.seeding import seeded
from bench.core.attack import AnyAttack, Attack, EditAttack, PairedAttack
from bench.core.examples import Examples
from bench.core.losses import margin
from bench.errors import BenchError
from bench.evaluation.audit import audit_model, audit_verdicts
from bench.evaluation.judge import Judge, Keeper
from bench.plugins.code_hash import code_hash
from bench.plugins.registry import Registry
from bench.records.record import Bits, Evaluation, Labels, Verdicts
from bench.settings import Settings

M = TypeVar("M", bound=BaseModel)

# How far rounding moves a margin between machines, as a share of the largest logit.
# Earlier versions let a GPU give its verdicts in TF32, and their records still open.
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
    keep: Keeper | None = None
    progress: Progress = field(default_factory=Progress)
    known_from_gpu: bool = False
    """Whether earlier verdicts on these weights were given on a GPU."""
    _clean: dict[int, _Clean] = field(default_factory=dict)

    def __post_init__(self) -> None:
        least, most = int(self.examples.labels.min()), int(self.examples.labels.max())
        if least < 0 or most >= self.judge.classes:
            raise BenchError(
                f"The labels span {least} to {most}, but the model has {self.judge.classes} outputs."
            )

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
        )
        for name, attack in outstanding(attacks, known).items():
            self._add(evaluation, name, attack)

        predictions = np.concatenate([shard.predictions for shard in clean])
        white_box = [name for name in evaluation.attacks if _is_white_box(name, attacks)]
        with seeded(self.seed, "audit"):
            symptoms, suspect = audit_model(self.judge, self.examples, evaluation, white_box)
        if suspect and evaluation.norm_attacks():
            # A language model with one answer is suspect for that alone, and random search on it takes hours.
            is_constant_text = self.settings.modality == "text" and len(np.unique(predictions)) == 1
            name = (
                "bpda" if is_constant_text or evaluation.attacks.keys() & {"aa", "square"} else "bpda-square"
            )
            if not evaluation.attacks.keys() & {name, "bpda-square"}:
                self._add(evaluation, name, Registry().attack(name))
        evaluation.flags = audit_verdicts(evaluation, predictions, symptoms, random=self.judge.random)
        return evaluation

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

    def shard(self, name: str, attack: Attack | EditAttack, index: int) -> Verdicts:
        """One attack on one shard. The result does not depend on what else has run, or where."""

        def compute() -> Verdicts:
            rows, positions = self._rows(index)
            clean = torch.from_numpy(self._clean_shard(index).right)
            with seeded(self.seed, "attack", name, index):
                if isinstance(attack, EditAttack):
                    return self.judge.edit(attack, self.examples[rows], clean, positions)
                batch, everything = (
                    self.judge.model.batch(self.examples[rows]),
                    self.settings.attack_misclassified,
                )
                verdicts, x = self.judge.attack(attack, batch, clean, positions, misclassified=everything)
            if self.keep:
                self.keep(name, rows, x)
            return verdicts

        return self._saved(f"{digest(name, code_hash(type(attack)))}-{index}", Verdicts, compute)

    def _add(self, evaluation: Evaluation, name: str, attack: AnyAttack) -> None:
        version = code_hash(type(attack))
        if isinstance(attack, PairedAttack):
            with seeded(self.seed, "attack", name):
                paired = self.judge.paired(attack.load(self.settings, self.class_names))
            evaluation.paired[name] = paired.model_copy(update={"code_hash": version})
            return
        assert isinstance(attack, Attack | EditAttack)
        parts = []
        with self.progress.task(name, len(self.examples)) as advance:
            for index in self.shards:
                parts.append(self.shard(name, attack, index))
                advance(len(parts[-1].right))
        evaluation.attacks[name] = Verdicts(
            threat=parts[0].threat,
            right=np.concatenate([part.right for part in parts]),
            misclassified_attacked=parts[0].misclassified_attacked,
            seconds=round(sum(part.seconds for part in parts), 3),
            forward_passes=sum(part.forward_passes for part in parts),
            gradient_passes=sum(part.gradient_passes for part in parts),
            notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
            code_hash=version,
        )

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
        if self.settings.modality == "text":
            return _ROUNDING[self.settings.precision]
        # An image model is evaluated in float32, however it was trained.
        uses_gpu = self.known_from_gpu or self.judge.model.device.type != "cpu"
        return _ROUNDING["tf32" if uses_gpu else "fp32"]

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


def _is_white_box(name: str, attacks: Mapping[str, AnyAttack]) -> bool:
    try:
        attack = attacks.get(name) or Registry().attack(name)
    except BenchError:  # It came from a plug-in that this command lacks.
        return False
    return isinstance(attack, Attack) and attack.gradients_only


def shard_range(examples: int, settings: Settings) -> range:
    return range(-(-examples // settings.shard_size))


def outstanding(attacks: Mapping[str, AnyAttack], known: Evaluation | None) -> dict[str, AnyAttack]:
    """The attacks that `known` lacks, or has from other code."""
    done = (
        {name: result.code_hash for name, result in (known.attacks | known.paired).items()} if known else {}
    )
    return {name: attack for name, attack in attacks.items() if done.get(name) != code_hash(type(attack))}
