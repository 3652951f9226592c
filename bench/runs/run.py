"""One job, from data to record. Each step first looks for what an earlier attempt saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

from bench._util.hashing import digest
from bench._util.progress import Progress
from bench._util.seeding import seeded
from bench.core.attack import AnyAttack
from bench.core.classifier import Classifier
from bench.core.defence import Defence
from bench.core.modality import load_source
from bench.data.split import Split, make_split
from bench.errors import BenchError
from bench.evaluation.evaluator import Evaluator, outstanding
from bench.plugins.registry import Registry
from bench.plugins.versions import code_hash
from bench.records.record import Checkpoint, Evaluation, Record, Round, protocol_hash
from bench.records.scores import headline
from bench.runs.build import build_model
from bench.runs.examination import Examiner, miniature_of
from bench.runs.folders import Place, find_place, label_of, labelled_siblings
from bench.runs.plan import Job
from bench.runs.store import Store, Trained, Which
from bench.runs.tracking import Measured, Tracker, measure
from bench.runs.training import Training
from bench.runs.watching import Watcher
from bench.training.federation import Federation


class Run:
    """A job with its data, the findings on its code, and its folder.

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
        examiner: Examiner | None = None,
        place: Place | None = None,
    ) -> None:
        settings = job.settings
        self.job = job
        self.runs = runs
        self.progress = progress or Progress()
        self.registry = Registry(job.plugins)
        self.split = split or make_split(load_source(settings), settings, job.seed)
        if settings.checkpoint == "best" and not (
            self.split.tracked and self.split.tracked.kind == "validation"
        ):
            raise BenchError(
                "checkpoint = 'best' needs validation examples, and training leaves too few over. "
                "Set hold_out = true."
            )
        self._examiner = examiner or Examiner()
        self.findings = self._examiner.examine(job, self.split)
        self.place = place or find_place(runs, job, self.split.data, self.findings)
        self.store = Store(self.place.folder, self.progress.warn, wait)
        self.protocol = protocol_hash(
            job.suite, job.profile, settings, self.split.data.hash, self.findings.model_hash
        )
        self.attacks = {name: self.registry.attack(name, settings.attack_fields) for name in job.attacks}

    @property
    def signature(self) -> str:
        """Equal in two processes only if they see the same data and code."""
        attacks = [code_hash(type(attack)) for attack in self.attacks.values()]
        return digest(
            self.findings.code_hash,
            self.protocol,
            self.split.data.split_hash,
            attacks,
            version("fedrobustbench"),
        )

    @property
    def notes(self) -> list[str]:
        """What was left out of the data or the federation, and what the miniature showed."""
        empty = sum(not len(rows) for rows in self.split.clients)
        idle = [f"{empty} of {len(self.split.clients)} clients hold no examples and take no part."]
        return [*self.split.notes, *(idle if empty else []), *self.findings.notes]

    def claim(self) -> None:
        self.place.claim(self.job, self.findings)

    def defence(self) -> Defence:
        return self.registry.defence(self.job.method, self.job.hyperparameters)

    def build_model(self) -> Classifier:
        return build_model(self.job.settings, self.split, self.job.seed, self.defence())

    def train(self, on_round: Callable[[Round], None] | None = None) -> Trained:
        """`on_round` is given every round in order, starting with those of earlier attempts."""
        self.claim()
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
    def evaluator(self, trained: Trained, model: Classifier | None = None) -> Iterator[Evaluator]:
        """Evaluates the checkpoint on disk, in a model that no defence has trained."""
        settings = self.job.settings
        model = self.build_model() if model is None else model
        model.load(self.store.checkpoints[settings.checkpoint])
        with Evaluator.open(
            model,
            self.split.test,
            self.split.class_names,
            settings,
            seed=self.job.seed,
            folder=self.store.shards(self.protocol, trained.weights_hash),
            lock=self.store.shard_lock,
            progress=self.progress,
        ) as evaluator:
            yield evaluator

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
        model = self.build_model()
        checkpoints = known.checkpoints if known else self._compare_checkpoints(trained, model)
        with self.evaluator(trained, model) as evaluator:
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
            code_hash=self.findings.code_hash,
            model_hash=self.findings.model_hash,
            identity=self.place.identity(),
            weights_hash=trained.weights_hash,
            data=self.split.data,
            model=model.facts(evaluator.judge.threat),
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
        defence = self.defence()
        model = build_model(job.settings, self.split, job.seed, defence)
        federation = Federation(model, defence, self.split, job.settings, job.seed)
        tracker = None
        if self.split.tracked:
            tracked_model = model if self.findings.rebuilds else self.build_model()
            tracker = Tracker(tracked_model, self.split, self._track_attack(), job.settings, job.seed)
        read = self._examiner.files_read[job.method]
        watcher = Watcher(self.place, self.findings, miniature_of(job, self.split), read)
        training = Training(federation, tracker, self.store, watcher, self.progress)
        return training.run(self._shorter_runs(), on_round)

    def _shorter_runs(self) -> Iterator[Store]:
        """Finished runs that differ only in having fewer rounds, at the same rates. The longest comes first."""
        settings = self.job.settings
        labels = dict(labelled_siblings(self.runs, self.job))
        stores = [Store(folder, self.progress.warn) for folder in labels]
        for store in sorted(stores, key=Store.rounds_saved, reverse=True):
            rounds = store.rounds_saved()
            shorter = replace(self.job, settings=settings.model_copy(update={"rounds": rounds}))
            if not 0 < rounds < settings.rounds:
                continue
            if any(
                shorter.settings.learning_rate(done) != settings.learning_rate(done) for done in range(rounds)
            ):
                continue
            label = labels[store.folder]
            if label.recipe != label_of(shorter, self.split.data, self.findings).recipe:
                continue
            if label.changed_inputs(store.folder):
                continue
            if label.matches(label_of(shorter, self.split.data, self._examiner.examine(shorter, self.split))):
                self.place.note_inputs({store.folder / name for name in label.inputs}, set())
                yield store

    def _track_attack(self) -> AnyAttack:
        return self.registry.attack(self.job.settings.track_attack)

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

    def _compare_checkpoints(self, trained: Trained, model: Classifier) -> dict[Which, Checkpoint]:
        examples = model.encode(self.split.test)
        names = self.split.class_names
        measured: dict[str, Measured] = {}
        checkpoints = {}
        for which, kept in trained.kept.items():
            if kept.weights_hash not in measured:
                model.load(self.store.checkpoints[which])
                with seeded(self.job.seed, "checkpoints"):
                    measured[kept.weights_hash] = measure(
                        model, examples, names, self._track_attack(), self.job.settings
                    )
            result = measured[kept.weights_hash]
            checkpoints[which] = Checkpoint(**dict(kept), clean=result.clean, robust=result.robust)
        return checkpoints


def _command(job: Job, evaluation: Evaluation, known: Record | None) -> list[str]:
    """The command that gives all of a record, which may have grown over several."""
    command = list(job.command)
    ran = [*evaluation.attacks, *evaluation.paired]
    if set(ran) != set(job.settings.attacks):
        command += [word for name in ran for word in ("--attack", name)]
    for flag, file in pairwise(known.command if known else ()):
        if flag == "--plugin" and file not in command:
            command += [flag, file]
    return command
