"""One job, from data to record. Each step first looks for what an earlier attempt saved."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import torch

from bench._util.files import slug
from bench._util.hashing import digest
from bench._util.progress import Progress
from bench._util.seeding import seeded
from bench.core.attack import AnyAttack, Attack, EditAttack
from bench.core.classifier import Classifier
from bench.data.split import Split, make_split
from bench.errors import BenchError
from bench.evaluation.evaluator import Evaluator, outstanding
from bench.evaluation.judge import Judge, untouched
from bench.plugins.code_hash import code_hash
from bench.plugins.registry import Registry
from bench.records.record import Checkpoint, Evaluation, Record, Round, Verdicts, protocol_hash
from bench.records.scores import headline
from bench.runs.build import build_model, check_model, default_device
from bench.runs.plan import Job
from bench.runs.sources import load_source
from bench.runs.store import Store, Trained, Which
from bench.runs.tracking import Measured, Tracker, measure
from bench.runs.training import Training
from bench.settings import EVALUATION_ONLY, Settings
from bench.training.federation import Federation


@dataclass(kw_only=True)
class _SharedEvaluator(Evaluator):
    """Computes each shard under its lock, so that no two processes compute the same one."""

    store: Store

    def shard(self, name: str, attack: Attack | EditAttack, index: int) -> Verdicts:
        assert self.folder
        with self.store.shard_lock(self.folder, name, code_hash(type(attack)), index):
            return super().shard(name, attack, index)


class Run:
    """Holds a job's data and model once it has used them, so make one for each piece of work.

    It waits for a step that another process is doing or, without `wait`, raises `filelock.Timeout`.
    """

    def __init__(
        self,
        job: Job,
        runs: Path,
        progress: Progress | None = None,
        split: Split | None = None,
        *,
        wait: bool = True,
    ) -> None:
        self.job, self.progress = job, progress or Progress()
        self.registry = Registry(job.plugins)
        self.split = split or make_split(load_source(job.settings), job.settings, job.seed)
        model, (_, in_file, function) = check_model(job.settings), job.settings.model.partition(".py:")
        self.model_hash = digest(model, function) if in_file else ""
        self.protocol = protocol_hash(
            job.suite, job.profile, job.settings, self.split.data.hash, self.model_hash
        )
        self.code_hash = digest(code_hash(self.registry.defence_class(job.method)), model)
        if job.settings.checkpoint == "best" and not (
            self.split.tracked and self.split.tracked.kind == "validation"
        ):
            raise BenchError(
                "checkpoint = 'best' needs validation examples, and training leaves too few over. "
                "Set hold_out = true."
            )
        name = self._folder(job.settings)
        self.store = Store(runs / slug(job.suite) / name, self.progress.warn, wait)
        self.attacks = {name: self.registry.attack(name) for name in job.attacks}
        # Equal in two processes only if they see the same data and code.
        self.identity = digest(
            name,
            self.protocol,
            self.split.data.split_hash,
            [code_hash(type(attack)) for attack in self.attacks.values()],
            version("fedrobustbench"),
        )

    @property
    def notes(self) -> list[str]:
        """What was left out of the data or the federation."""
        empty = sum(not len(rows) for rows in self.split.clients)
        idle = [f"{empty} of {len(self.split.clients)} clients hold no examples and take no part."]
        return [*self.split.notes, *(idle if empty else [])]

    @cached_property
    def model(self) -> Classifier:
        if torch.cuda.is_initialized():
            gc.collect()  # The previous run's model may still fill the card.
        with seeded(self.job.seed, "model"):
            return build_model(self.job.settings, self.split).to(default_device())

    def train(self, on_round: Callable[[Round], None] | None = None) -> Trained:
        """`on_round` is given every round in order, starting with those of earlier attempts."""
        if not on_round and (trained := self.store.load_trained()):
            return self._chosen(trained)
        with self.store.training_lock():
            if not (trained := self.store.load_trained()):
                return self._chosen(self._train(on_round or (lambda entry: None)))
            if on_round:
                for entry in trained.history:
                    on_round(entry)
            return self._chosen(trained)

    def finished(self) -> Record | None:
        """The job's record, if nothing is left to do. It loads no model and takes no lock."""
        trained = self.store.load_trained()
        known = self.store.load_record(self.protocol, self._chosen(trained).weights_hash) if trained else None
        if not known or outstanding(self.attacks, known.evaluation):
            return None
        self.store.prune_shards(known)
        return known

    def outstanding(self, trained: Trained) -> dict[str, AnyAttack]:
        """The job's attacks that its record does not have yet."""
        known = self.store.load_record(self.protocol, trained.weights_hash)
        return outstanding(self.attacks, known.evaluation if known else None)

    @contextmanager
    def evaluator(self, trained: Trained) -> Iterator[Evaluator]:
        """Evaluates the checkpoint on disk, which is what the record's hash names."""
        settings = self.job.settings
        self.model.load(self.store.checkpoints[settings.checkpoint])
        examples = self.model.encode(self.split.test)
        threat = self.model.threat(settings.norm, settings.evaluation_eps, settings.eps_unit)
        folder = self.store.shards(self.protocol, trained.weights_hash)
        with untouched(self.model):
            judge = Judge(self.model, threat, examples, compile=settings.compile)
            yield _SharedEvaluator(
                judge,
                examples,
                self.split.class_names,
                settings,
                self.job.seed,
                folder,
                progress=self.progress,
                store=self.store,
            )

    def finish(self, trained: Trained) -> Record:
        with self.store.record_lock(self.protocol):
            known = self.store.load_record(self.protocol, trained.weights_hash)
            if known and not outstanding(self.attacks, known.evaluation):
                self.store.prune_shards(known)
                return known
            record = self._evaluate(trained, known)
            self.store.save_record(record)
            return record

    def _evaluate(self, trained: Trained, known: Record | None) -> Record:
        job = self.job
        checkpoints = known.checkpoints if known else self._compare_checkpoints(trained)
        with self.evaluator(trained) as evaluator:
            earlier = known.evaluation if known else None
            evaluation = evaluator.evaluate(self.attacks, self.split.train_counts, earlier)
        return Record(
            suite=job.suite,
            profile=job.profile,
            method=job.method,
            seed=job.seed,
            settings=job.settings,
            hyperparameters=job.hyperparameters,
            overrides=job.overrides,
            command=_command(job, evaluation, known),
            code_hash=self.code_hash,
            model_hash=self.model_hash,
            weights_hash=trained.weights_hash,
            data=self.split.data,
            model=self.model.facts(evaluator.judge.threat),
            environment=trained.environment,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            notes=self.notes,
            history=trained.history,
            scores=headline(evaluation),
            evaluation=evaluation,
            checkpoints=checkpoints,
        )

    def _train(self, on_round: Callable[[Round], None]) -> Trained:
        job = self.job
        defence = self.registry.defence(job.method, job.hyperparameters)
        federation = Federation(self.model, defence, self.split, job.settings, job.seed)
        tracker = None
        if self.split.tracked:
            tracker = Tracker(self.model, self.split.tracked, self._track_attack(), job.settings, job.seed)
        return Training(federation, tracker, self.store, self.progress).run(self._shorter_runs(), on_round)

    def _folder(self, settings: Settings) -> str:
        job, data = self.job, self.split.data
        training = settings.without(EVALUATION_ONLY | {"data", "test_data"})
        key = digest(training, job.hyperparameters, self.code_hash, data.hash, data.client_counts)
        return f"{slug(job.method)}-{job.profile}-seed{job.seed}-{key[:10]}"

    def _shorter_runs(self) -> Iterator[Store]:
        """Finished runs that differ only in having fewer rounds, at the same rates. The longest comes first."""
        settings, folder = self.job.settings, self.store.folder
        siblings = folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*")
        stores = [Store(sibling, self.progress.warn) for sibling in siblings]
        for store in sorted(stores, key=Store.rounds_saved, reverse=True):
            shorter = settings.model_copy(update={"rounds": store.rounds_saved()})
            if not 0 < shorter.rounds < settings.rounds or self._folder(shorter) != store.folder.name:
                continue
            if all(
                shorter.learning_rate(done) == settings.learning_rate(done) for done in range(shorter.rounds)
            ):
                yield store

    def _track_attack(self) -> Attack:
        name = self.job.settings.track_attack
        attack = self.registry.attack(name)
        if not isinstance(attack, Attack):
            raise BenchError(f"track_attack must perturb pixels or embeddings, and '{name}' does not.")
        return attack

    def _chosen(self, trained: Trained) -> Trained:
        """`trained`, with the hash of the checkpoint that the job evaluates."""
        if self.job.settings.checkpoint == "last":
            return trained
        if "best" not in trained.kept:
            raise BenchError(
                f"{self.store.folder} was trained by a version that kept no best checkpoint. "
                "To train it again, give another --runs folder."
            )
        return trained.model_copy(update={"weights_hash": trained.kept["best"].weights_hash})

    def _compare_checkpoints(self, trained: Trained) -> dict[Which, Checkpoint]:
        settings, examples = self.job.settings, self.model.encode(self.split.test)
        measured: dict[str, Measured] = {}
        checkpoints = {}
        for which, kept in trained.kept.items():
            if kept.weights_hash not in measured:
                self.model.load(self.store.checkpoints[which])
                with seeded(self.job.seed, "checkpoints"):
                    attack, eps = self._track_attack(), settings.evaluation_eps
                    measured[kept.weights_hash] = measure(self.model, examples, attack, settings, eps)
            result = measured[kept.weights_hash]
            checkpoints[which] = Checkpoint(**dict(kept), clean=result.clean, robust=result.robust)
        return checkpoints


def _command(job: Job, evaluation: Evaluation, known: Record | None) -> list[str]:
    """The command that gives all of a record, which may have grown over several."""
    command, standard = list(job.command), job.settings.attacks
    ran = [*evaluation.attacks, *evaluation.paired]
    if set(ran) != set(standard):
        command += [word for name in ran for word in ("--attack", name)]
    for flag, file in pairwise(known.command if known else ()):
        if flag == "--plugin" and file not in command:
            command += [flag, file]
    return command
