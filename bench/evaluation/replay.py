"""Checking a record's verdicts against its checkpoint."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from bench.attack import AnyAttack, Attack, EditAttack, PairedAttack
from bench.data.sampling import Indices
from bench.data.sources import load_source
from bench.data.split import Split, make_split
from bench.errors import BenchError
from bench.evaluation.evaluator import Evaluator, outstanding
from bench.evaluation.judge import Judge, untouched
from bench.hashing import digest_file
from bench.losses import margin
from bench.models.build import build_model, default_device
from bench.models.classifier import Classifier
from bench.progress import Progress
from bench.record import Record
from bench.registry import Plugin, Registry
from bench.runs.environment import environment
from bench.seeding import seeded

_TRIES = 4
_BEYOND_CHANCE = 0.25
_ELSEWHERE_SHARE = 0.03
_ROUNDING = {"fp32": 1e-3, "bf16": 5e-2}


def recorded_split(record: Record, test_size: int | None = None) -> Split:
    """The split that a record was made on, or with `test_size`, more or fewer of its test examples."""
    source = load_source(record.settings)
    split = make_split(source, record.settings, record.seed)
    if split.data != record.data:
        raise BenchError(f"The data '{record.settings.data}' here, or its split, is not the record's.")
    if test_size is None:
        return split
    return make_split(source, record.settings.model_copy(update={"test_size": test_size}), record.seed)


def recorded_model(record: Record, checkpoint: Path, split: Split) -> Classifier:
    """`checkpoint` is a run's folder, its checkpoint folder or the weights in it."""
    with seeded(record.seed, "model"):
        model = build_model(record.settings, split).to(default_device())
    folder = checkpoint.parent if checkpoint.is_file() else checkpoint
    folder = folder / "checkpoint" if (folder / "checkpoint").is_dir() else folder
    weights = folder / model.weights_file
    if not weights.is_file() or (checkpoint.is_file() and not checkpoint.samefile(weights)):
        raise BenchError(f"{checkpoint} is not a checkpoint: the weights must be named {model.weights_file}.")
    if digest_file(weights) != record.weights_hash:
        raise BenchError(f"The hash of {weights} is not the record's: these are other weights.")
    model.load(folder)
    return model


def replay(
    record: Record, checkpoint: Path, sample: int, seed: int, plugins: Sequence[Plugin], progress: Progress
) -> list[str]:
    """Says what was checked, or raises a BenchError at the first contradiction."""
    settings, claimed, registry = record.settings, record.evaluation, Registry(plugins)
    split = recorded_split(record)
    if not np.array_equal(split.test.labels.numpy(), claimed.labels):
        raise BenchError("its labels are not those of the test examples.")
    model = recorded_model(record, checkpoint, split)
    examples = model.encode(split.test)
    with untouched(model):
        judge = Judge(
            model, model.threat(settings.norm, settings.evaluation_eps, settings.eps_unit), examples
        )
        evaluator = Evaluator(judge, examples, split.class_names, settings, record.seed)
        _check_clean(evaluator, record)
        checks = [f"The checkpoint has the record's hash, and gives its {len(examples)} clean verdicts."]
        attacks = {}
        for name in (*claimed.attacks, *claimed.paired):
            try:
                attack = registry.attack(name)
                attack.check(settings)
            except BenchError as error:
                checks.append(f"{name} was not checked. {error}")
                continue
            progress.say(f"Running {name} again")
            attacks[name] = attack
            if isinstance(attack, PairedAttack) and name in claimed.paired:
                checks.append(_check_paired(evaluator, record, name, attack))
            elif isinstance(attack, Attack | EditAttack) and name in claimed.attacks:
                checks.append(_check_attack(evaluator, record, name, attack, sample, seed))
            else:
                raise BenchError(f"its verdicts for {name} are of another kind of attack.")
        return [*checks, _check_audit(evaluator, record, attacks)]


def _is_repeatable(record: Record) -> bool:
    """Whether this process computes what the record's did, bit for bit."""
    return default_device().type == "cpu" and record.environment == environment(record.settings.modality)


def _check_audit(evaluator: Evaluator, record: Record, attacks: dict[str, AnyAttack]) -> str:
    claimed = record.evaluation
    changed = outstanding(attacks, claimed)
    again = evaluator.evaluate(
        {name: each for name, each in attacks.items() if name not in changed}, known=claimed
    )
    found, recorded = ({*each.attacks, *(flag.name for flag in each.flags)} for each in (again, claimed))
    if not (missing := ", ".join(sorted(found - recorded))):
        return "The audit finds nothing that the record lacks."
    if _is_repeatable(record) and not changed:
        raise BenchError(f"the audit calls for {missing}, which the record lacks.")
    return f"Here, the audit also calls for {missing}."


def _check_clean(evaluator: Evaluator, record: Record) -> None:
    """A verdict may differ only where the two best logits are within rounding of each other."""
    judge, wrong, claimed = evaluator.judge, 0, torch.from_numpy(record.evaluation.clean)
    # An image model is evaluated in float32, however it was trained.
    rounding = _ROUNDING[record.settings.precision if record.settings.modality == "text" else "fp32"]
    for rows in torch.arange(len(claimed)).split(record.settings.shard_size):
        batch = judge.model.batch(evaluator.examples[rows])
        logits = judge.logits(batch).float()
        clear = margin(logits, batch.y).abs() > rounding * logits.abs().amax(1)
        wrong += int(((judge.right(batch, rows) != claimed[rows]) & clear.cpu()).sum())
    if wrong > (0.15 * len(claimed) if judge.random else 0):
        raise BenchError(f"the checkpoint contradicts {wrong} of its {len(claimed)} clean verdicts.")


def _check_attack(
    evaluator: Evaluator, record: Record, name: str, attack: Attack | EditAttack, sample: int, seed: int
) -> str:
    """Attacks start at random, so a verdict stands if any fresh try, or the run's own seed, gives it."""
    claimed, rng = record.evaluation.robust(name), np.random.default_rng(seed)
    robust, broken = (
        rng.permutation(np.flatnonzero(record.evaluation.clean & side)) for side in (claimed, ~claimed)
    )
    robust = robust[: max(sample - len(broken), 3 * sample // 4)]
    rows = doubted = np.sort(np.concatenate([robust, broken[: sample - len(robust)]]))
    for attempt in range(_TRIES):
        if len(doubted):
            with seeded(seed, name, attempt):
                doubted = doubted[_attack_again(evaluator, attack, doubted) != claimed[doubted]]

    if len(doubted) <= _BEYOND_CHANCE * len(rows):
        size = record.settings.shard_size
        for index in np.unique(doubted // size).tolist():
            right = evaluator.shard(name, attack, index).right
            agreed = np.flatnonzero(right == claimed[index * size : (index + 1) * size]) + index * size
            doubted = np.setdiff1d(doubted, agreed)
    repeatable = _is_repeatable(record) and not outstanding({name: attack}, record.evaluation)
    if len(doubted) > (0 if repeatable else math.ceil(_ELSEWHERE_SHARE * len(rows))):
        raise BenchError(
            f"the checkpoint contradicts {len(doubted)} of {len(rows)} sampled verdicts of {name} "
            f"(--seed {seed})."
        )
    return f"{name} gives {len(rows) - len(doubted)} of {len(rows)} sampled verdicts again (--seed {seed})."


def _attack_again(evaluator: Evaluator, attack: Attack | EditAttack, rows: Indices) -> Indices:
    judge, examples, positions = evaluator.judge, evaluator.examples[rows], torch.from_numpy(rows)
    clean = torch.ones(len(rows), dtype=torch.bool)
    if isinstance(attack, EditAttack):
        return judge.edit(attack, examples, clean, positions).right.astype(np.int64)
    return judge.attack(attack, judge.model.batch(examples), clean, positions)[0].right.astype(np.int64)


def _check_paired(evaluator: Evaluator, record: Record, name: str, attack: PairedAttack) -> str:
    claimed = record.evaluation.paired[name]
    again = evaluator.judge.paired(attack.load(record.settings, evaluator.class_names))
    if again.data_hash != claimed.data_hash or not np.array_equal(again.has_original, claimed.has_original):
        raise BenchError(f"the {name} examples here are not those of the record.")
    wrong = int(((again.right != claimed.right) | (again.original_right != claimed.original_right)).sum())
    if wrong > (0 if _is_repeatable(record) else _ELSEWHERE_SHARE * len(again.right)):
        raise BenchError(f"the checkpoint contradicts {wrong} of the {len(again.right)} verdicts of {name}.")
    return f"{name} gives {len(again.right) - wrong} of its {len(again.right)} verdicts again."
