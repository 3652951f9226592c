"""The steps of a run, and how a process does one. Results go to the runs folder, so a step may be repeated."""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from filelock import Timeout

from bench.evaluation.evaluator import Evaluator, shard_key, shard_range
from bench.records.record import Record
from bench.runs.curves import Curves
from bench.runs.outcome import Fault
from bench.runs.preflight import Loader, Planned
from bench.runs.run import Run
from bench.runs.store import Trained


@dataclass(frozen=True)
class Task:
    index: int
    planned: Planned
    step: Literal["train", "shard", "finish"]
    """`finish` makes the record, and computes any shards that are still missing."""
    attack: str = ""
    shard: int = 0
    tensorboard: bool = False
    delay: float = 0
    """The seconds for which it was last put off."""


class Busy:
    """Another process holds the task's lock."""


Result = list[Task] | Record | Busy | Fault
"""A list holds the shards that the task leaves to others."""


class Performer:
    """Does tasks in this process. It keeps the last data set and model for the next task."""

    shares_shards = False

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._index: int | None = None
        self._run: Run | None = None
        self._trained: Trained | None = None
        self._evaluator: Evaluator | None = None
        self._evaluating = ExitStack()

    def perform(self, task: Task, *, wait: bool = False) -> Result:
        """With `wait`, it waits for a lock that another process holds."""
        try:
            return self.attempt(task, wait)
        except (Exception, SystemExit) as error:  # A plug-in may call sys.exit.
            self.forget()
            return Busy() if isinstance(error, Timeout) else Fault.of(error)

    def open(self, planned: Planned, wait: bool) -> Run:
        return self.loader.run(planned.job, wait=wait, place=planned.place)

    def forget(self) -> None:
        self._evaluating.close()
        self._index = self._run = self._trained = self._evaluator = None

    def attempt(self, task: Task, wait: bool) -> Result:
        if task.index != self._index or (self.shares_shards and task.step != "shard"):
            self.forget()
        self._index = task.index
        run = self._run = self._run or self.open(task.planned, wait)
        curves = Curves(run.store.folder) if task.tensorboard else None
        trained = self._trained = self._trained or run.train(curves)
        if task.step == "finish":
            self.forget()
            return run.finish(trained)
        if task.step == "shard":
            self._shard(run, trained, task.attack, task.shard)
        elif self.shares_shards:
            self.forget()  # So that a shard meets the same model on every worker.
            left = run.outstanding(trained)
            attacks = [name for name in left if not left[name].brings_examples]
            shards = itertools.product(attacks, shard_range(len(run.split.test), run.job.settings))
            return [Task(task.index, task.planned, "shard", attack, shard) for attack, shard in shards]
        return []

    def _shard(self, run: Run, trained: Trained, name: str, index: int) -> None:
        attack = run.attacks[name]
        shards = run.store.shards(run.protocol, trained.weights_hash)
        # In this order, because a shard's file is removed only once the record holds its verdicts.
        saved = run.store.has_shard(shards, shard_key(name, attack, index))
        if saved or name not in run.outstanding(trained):
            return
        self._evaluator = self._evaluator or self._evaluating.enter_context(run.evaluator(trained))
        self._evaluator.shard(name, attack, index)
