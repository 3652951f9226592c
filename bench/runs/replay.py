"""A record's evaluation, set up again from its checkpoint, and the check of its verdicts against it."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from bench._util.progress import Progress
from bench._util.seeding import seeded
from bench.core.attack import AnyAttack
from bench.core.classifier import Classifier
from bench.core.defence import Defence
from bench.core.modality import load_source, modality_of
from bench.data.split import Split, make_split
from bench.errors import BenchError
from bench.evaluation.evaluator import Evaluator, outstanding
from bench.plugins.fingerprint import Fingerprint
from bench.plugins.registry import Plugin, Registry
from bench.plugins.versions import begin_command, declared_hash
from bench.records.identity import changed_names
from bench.records.record import Paired, Record
from bench.records.scores import audit_attacks, ranked_attacks
from bench.records.weights import find_weights
from bench.runs import format_1
from bench.runs.build import build_model
from bench.runs.environment import environment
from bench.runs.examination import model_hash_of, model_label
from bench.runs.gpus import default_device

_TRIES = 4
_BEYOND_CHANCE = 0.25
# On another machine, luck or rounding gives about this share of verdicts that no new try repeats.
_ELSEWHERE_SHARE = 0.005
_RAN_ELSEWHERE = " ran on"


class UnavailableError(BenchError):
    """This machine lacks a record's data or base model, which says nothing about the record."""


@dataclass(frozen=True)
class Replayed:
    checks: list[str]
    """A sentence on each thing that was checked or skipped."""
    skipped: list[str]
    """The attacks that cannot run here."""


def recorded_split(record: Record, test_size: int | None = None) -> Split:
    """The split that a record was made on, or with `test_size`, more or fewer of its test examples."""
    with _needed_here():
        source = load_source(record.settings)
        split = make_split(source, record.settings, record.seed)
    if split.data != record.data:
        raise BenchError(f"The data '{record.settings.data}' here, or its split, is not the record's.")
    if test_size is None:
        return split
    return make_split(source, record.settings.model_copy(update={"test_size": test_size}), record.seed)


def recorded_model(
    record: Record, checkpoint: Path, split: Split, plugins: Sequence[Plugin] = ()
) -> Classifier:
    """`checkpoint` is a run's folder, a checkpoint's folder or the weights file."""
    _check_model_code(record)
    weights = find_weights(record, checkpoint)
    model = build_model(record.settings, split, record.seed, _adapting_defence(record, plugins))
    if weights.name == model.weights_file:
        model.load(weights.parent)
        return model
    # A downloaded file may have any name, and a model reads only its own.
    with TemporaryDirectory() as folder:
        shutil.copyfile(weights, Path(folder, model.weights_file))
        model.load(Path(folder))
    return model


@contextmanager
def recorded_evaluator(
    record: Record,
    checkpoint: Path,
    plugins: Sequence[Plugin] = (),
    shards: Path | None = None,
    progress: Progress | None = None,
) -> Iterator[Evaluator]:
    """The evaluator that made a record, once its data, weights and clean verdicts prove to be the record's."""
    settings = record.settings
    split = recorded_split(record)
    if not np.array_equal(split.test.labels.numpy(), record.evaluation.labels):
        raise BenchError("The record's labels are not those of the test examples.")
    if split.class_names != record.evaluation.class_names:
        raise BenchError("The record's class names are not those of the data.")
    with Evaluator.open(
        recorded_model(record, checkpoint, split, plugins),
        split.test,
        split.class_names,
        settings,
        seed=record.seed,
        folder=shards,
        progress=progress or Progress(),
        known_from_gpu=not record.environment.get("device", "CPU").startswith("CPU"),
    ) as evaluator:
        if contradicted := evaluator.adopt_clean(record.evaluation.clean):
            raise BenchError(
                f"On clean inputs, the checkpoint contradicts {contradicted} of the record's "
                f"{len(split.test)} verdicts."
            )
        yield evaluator


def environment_after(record: Record, attacks: Sequence[str]) -> dict[str, str]:
    """The record's environment once these attacks were added here. It names this machine if it is another."""
    if _is_same_machine(record):
        return record.environment
    here = environment(record.settings)
    machine = f"{here['device']} with torch {here['torch']}"
    return record.environment | {f"{name}{_RAN_ELSEWHERE}": machine for name in attacks}


def replay(
    record: Record, checkpoint: Path, sample: int, seed: int, plugins: Sequence[Plugin], progress: Progress
) -> Replayed:
    """Says what was checked, or raises a BenchError at the first contradiction."""
    begin_command()
    settings = record.settings
    claimed = record.evaluation
    registry = Registry(plugins)
    with recorded_evaluator(record, checkpoint, plugins) as evaluator:
        checks = [f"The checkpoint has the record's hash, and gives its {len(claimed.clean)} clean verdicts."]
        skipped = []
        attacks = {}
        for name in (*claimed.attacks, *claimed.paired):
            try:
                attack = registry.attack(name, settings.attack_fields)
                attack.check(settings)
            except BenchError as error:
                checks.append(f"{name} was not checked. {error}")
                skipped.append(name)
                continue
            progress.say(f"Running {name} again")
            attacks[name] = attack
            if attack.brings_examples and name in claimed.paired:
                checks.append(_check_paired(evaluator, record, name, attack))
            elif _claimed_threat(record, name) == _threat_of(attack):
                checks.append(_check_attack(evaluator, record, name, attack, sample, seed))
            else:
                raise BenchError(f"its verdicts for {name} are of another kind of attack.")
        checks.append(_check_audit(evaluator, record, attacks))
        return Replayed(checks, skipped)


@contextmanager
def _needed_here() -> Iterator[None]:
    try:
        yield
    except BenchError as error:
        raise UnavailableError(str(error)) from error


def _claimed_threat(record: Record, name: str) -> str | None:
    verdicts = record.evaluation.attacks.get(name)
    return verdicts.threat if verdicts else None


def _threat_of(attack: AnyAttack) -> str:
    return "fixed" if attack.brings_examples else "norm" if attack.has_radius else "text"


def _check_model_code(record: Record) -> None:
    settings = record.settings
    with _needed_here():
        parts = modality_of(settings).check_model(settings)
    if record.identity is None:
        changed = "its code" if record.model_hash != format_1.model_hash(settings) else ""
    elif record.model_hash != model_hash_of(parts):
        recorded = {
            name: value for name, value in record.identity.code.items() if name.startswith(model_label(""))
        }
        changed = changed_names(recorded, {model_label(name): value for name, value in parts.items()})
        changed = changed or "its hash"
    else:
        changed = ""
    if changed:
        raise BenchError(f"The model {settings.model} has changed since the record was made, in {changed}.")


def _adapting_defence(record: Record, plugins: Sequence[Plugin]) -> Defence | None:
    """The record's defence, if the model cannot be rebuilt without it."""
    if record.identity is None or not record.identity.adapts_model:
        return None
    registry = Registry(plugins)
    if record.method not in registry.defences:
        raise UnavailableError(f"{record.method} changes the model, so give its file with --plugin.")
    cls = registry.defence_class(record.method)
    if not declared_hash(cls):
        # The record lacks what the defence writes to, and also names files and the model.
        parts = Fingerprint(cls).parts
        recorded = {
            name: value for name, value in record.identity.code.items() if not name.startswith("the ")
        }
        if changed := changed_names(recorded, {name: parts.get(name, "") for name in recorded}):
            raise BenchError(
                f"The defence {record.method} has changed since the record was made, in {changed}."
            )
    return registry.defence(record.method, record.hyperparameters)


def _is_same_machine(record: Record) -> bool:
    recorded = {key: value for key, value in record.environment.items() if not key.endswith(_RAN_ELSEWHERE)}
    return recorded == environment(record.settings)


def _is_repeatable(record: Record, *attacks: str) -> bool:
    """Whether this process computes what the record's did for these attacks, bit for bit."""
    added_elsewhere = any(f"{name}{_RAN_ELSEWHERE}" in record.environment for name in attacks)
    return default_device().type == "cpu" and _is_same_machine(record) and not added_elsewhere


def _allowance(checked: int) -> int:
    """Three standard deviations above the usual count. It is narrow, as a record may claim to be from anywhere."""
    usual = _ELSEWHERE_SHARE * checked
    return math.ceil(usual + 3 * math.sqrt(usual))


def _check_audit(evaluator: Evaluator, record: Record, attacks: dict[str, AnyAttack]) -> str:
    claimed = record.evaluation
    changed = outstanding(attacks, claimed)
    again = evaluator.evaluate(
        {name: each for name, each in attacks.items() if name not in changed}, known=claimed
    )
    found = {*(again.called_for or ()), *(flag.name for flag in again.flags)}
    recorded = {*audit_attacks(claimed, record.settings), *(flag.name for flag in claimed.flags)}
    if not (missing := ", ".join(sorted(found - recorded))):
        return "The audit finds nothing that the record lacks."
    lost = _robust_count(record) - _robust_count(record.model_copy(update={"evaluation": again}))
    is_certain = _is_repeatable(record, *claimed.attacks, *claimed.paired) and not changed
    # Format 1 was audited by other rules, so only a loss counts against it.
    if (is_certain and claimed.called_for is not None) or lost > _allowance(len(claimed.clean)):
        raise BenchError(f"the audit calls for {missing}, which the record lacks.")
    return f"Here, the audit also calls for {missing}."


def _robust_count(record: Record) -> int:
    verdicts = [record.evaluation.robust(name) for name in ranked_attacks(record)]
    return int(np.logical_and.reduce([record.evaluation.clean, *verdicts]).sum())


def _check_attack(
    evaluator: Evaluator, record: Record, name: str, attack: AnyAttack, sample: int, seed: int
) -> str:
    """Attacks start at random, so a verdict stands if any fresh try, or the run's own seed, gives it."""
    claimed = record.evaluation.robust(name)
    rng = np.random.default_rng(seed)
    robust, broken = (
        rng.permutation(np.flatnonzero(record.evaluation.clean & side)) for side in (claimed, ~claimed)
    )
    robust = robust[: max(sample - len(broken), 3 * sample // 4)]
    rows = doubted = np.sort(np.concatenate([robust, broken[: sample - len(robust)]]))
    trial = evaluator.whole(record.evaluation.clean)
    for attempt in range(_TRIES):
        if len(doubted):
            with seeded(seed, name, attempt):
                doubted = doubted[
                    attack.judged_by(evaluator.judge, trial[torch.from_numpy(doubted)]).right
                    != claimed[doubted]
                ]

    if len(doubted) <= _BEYOND_CHANCE * len(rows):
        size = record.settings.shard_size
        for index in np.unique(doubted // size).tolist():
            right = evaluator.shard(name, attack, index).right
            agreed = np.flatnonzero(right == claimed[index * size : (index + 1) * size]) + index * size
            doubted = np.setdiff1d(doubted, agreed)
    repeatable = _is_repeatable(record, name) and not outstanding({name: attack}, record.evaluation)
    if len(doubted) > (0 if repeatable else _allowance(len(rows))):
        raise BenchError(
            f"the checkpoint contradicts {len(doubted)} of {len(rows)} sampled verdicts of {name} "
            f"(--seed {seed})."
        )
    return f"{name} gives {len(rows) - len(doubted)} of {len(rows)} sampled verdicts again (--seed {seed})."


def _check_paired(evaluator: Evaluator, record: Record, name: str, attack: AnyAttack) -> str:
    claimed = record.evaluation.paired[name]
    again = Paired.model_validate(attack.judged_by(evaluator.judge, evaluator.whole(record.evaluation.clean)))
    of_the_set = {"data_hash", "has_original", "kinds", "sources"}
    if again.model_dump(include=of_the_set) != claimed.model_dump(include=of_the_set):
        raise BenchError(f"the {name} examples here are not those of the record.")
    wrong = int(((again.right != claimed.right) | (again.original_right != claimed.original_right)).sum())
    if wrong > (0 if _is_repeatable(record, name) else _allowance(len(again.right))):
        raise BenchError(f"the checkpoint contradicts {wrong} of the {len(again.right)} verdicts of {name}.")
    return f"{name} gives {len(again.right) - wrong} of its {len(again.right)} verdicts again."
