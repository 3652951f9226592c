"""What a Dask worker does. Results go to the shared runs folder, so a task may be repeated at any time."""

import gc
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from distributed import Reschedule, get_worker
from filelock import Timeout

from bench._util.progress import Progress
from bench.core.attack import Attack, EditAttack
from bench.errors import BenchError
from bench.evaluation.evaluator import Evaluator, shard_range
from bench.plugins.code_hash import code_hash
from bench.plugins.files import unload
from bench.records.record import Record
from bench.runs.curves import Curves
from bench.runs.outcome import Fault
from bench.runs.preflight import Loader, Planned
from bench.runs.run import Run
from bench.runs.shipping import Shipment
from bench.runs.store import Trained

_TURN_SECONDS = 2


@dataclass(frozen=True)
class Command:
    """What all the tasks of one `bench run` share."""

    name: str
    """Unique, and the topic of its events."""
    runs: Path
    """Absolute."""
    directory: Path
    """The client's working directory."""
    data: str | None
    """The client's BENCH_DATA."""
    shipment: Shipment


@dataclass(frozen=True)
class Task:
    index: int
    planned: Planned
    step: Literal["train", "shard", "finish"]
    attack: str = ""
    shard: int = 0
    tensorboard: bool = False


@dataclass(frozen=True)
class Shards:
    """What a trained run has left to evaluate."""

    attacks: list[str]
    indices: range


class Busy:
    """Another process holds the task's lock."""


Result = Shards | Record | Busy | Fault | None


class _AbandonedError(Exception):
    """The client is gone, or no longer wants the task."""


class _Reporter(Progress):
    """Sends the running task's progress and warnings to the client."""

    def __init__(self, topic: str) -> None:
        super().__init__()
        self.topic = topic

    def send(self, **event: object) -> None:
        worker = get_worker()
        key = worker.get_current_task()
        if key not in worker.state.tasks or worker.state.tasks[key].state == "cancelled":
            raise _AbandonedError
        worker.log_event(self.topic, {"key": key, **event})

    def warn(self, message: str) -> None:
        self.send(kind="warning", message=message)

    @contextmanager
    def task(self, description: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
        def advance(amount: int) -> None:
            nonlocal completed
            completed += amount
            self.send(kind="bar", description=description, total=total, done=completed, step=amount)

        advance(0)
        yield advance


class _Session:
    """One command's state on this worker. It keeps the last data set and model for the next task."""

    def __init__(self, command: Command) -> None:
        self.command, self.reporter = command, _Reporter(command.name)
        self._loader = Loader(command.runs, self.reporter)
        self._files: dict[Path, Path] | None = None
        self._index: int | None = None
        self._run: Run | None = None
        self._trained: Trained | None = None
        self._evaluator: Evaluator | None = None
        self._evaluating = ExitStack()

    def perform(self, task: Task) -> Result:
        if task.step != "shard" or task.index != self._index:
            self.forget()
        run = self._run = self._run or self._open(task.planned)
        self._index = task.index
        if task.step == "shard":
            self._shard(run, task.attack, task.shard)
            return None
        trained = run.train(Curves(run.store.folder) if task.tensorboard else None)
        self.forget()
        if task.step == "finish":
            return run.finish(trained)
        sharded = [
            name for name, each in run.outstanding(trained).items() if isinstance(each, Attack | EditAttack)
        ]
        return Shards(sharded, shard_range(len(run.split.test), run.job.settings))

    def forget(self) -> None:
        self._evaluating.close()
        self._index = self._run = self._trained = self._evaluator = None

    def _open(self, planned: Planned) -> Run:
        here = f"The worker {get_worker().address}"
        if not (self.command.runs / planned.folder.parent.name / planned.folder.name).is_dir():
            raise BenchError(f"{here} cannot see {self.command.runs}. A cluster must share the runs folder.")
        files = self.command.shipment.unpack(Path(get_worker().local_directory, "bench-plugins"))
        if files != self._files:
            unload()
            self._files = files
        plugins = tuple(files[each] if isinstance(each, Path) else each for each in planned.job.plugins)
        run = self._loader.run(replace(planned.job, plugins=plugins))
        if run.identity != planned.identity:
            raise BenchError(f"{here} has other data, or other code, than the machine that started the run.")
        return run

    def _shard(self, run: Run, name: str, index: int) -> None:
        attack = run.attacks[name]
        trained = self._trained = self._trained or run.train()
        assert isinstance(attack, Attack | EditAttack)
        shards = run.store.shards(run.protocol, trained.weights_hash)
        # In this order, because a shard's file is removed only once the record holds its verdicts.
        if run.store.has_shard(shards, name, code_hash(type(attack)), index) or name not in run.outstanding(
            trained
        ):
            return
        self._evaluator = self._evaluator or self._evaluating.enter_context(run.evaluator(trained))
        self._evaluator.shard(name, attack, index)


_turn = threading.Lock()
_session: _Session | None = None


def perform(command: Command, task: Task) -> Result:
    """Runs one task at a time in this process, since runs seed the global random generators."""
    global _session
    if not _turn.acquire(timeout=_TURN_SECONDS):
        raise Reschedule
    try:
        if _session is None or _session.command.name != command.name:
            # Dask's way of starting processes is inherited, and would keep a plug-in's DataLoader from forking.
            multiprocessing.set_start_method(None, force=True)
            _session = _Session(command)
        try:
            _session.reporter.send(kind="started")
            with _as_on_client(command):
                return _session.perform(task)
        except Timeout:
            return Busy()
        except (Exception, SystemExit) as error:
            _session.forget()
            return Fault.of(error)
    finally:
        _turn.release()


def release(name: str) -> None:
    """Frees a finished command's data and model, since a cluster outlives it."""
    global _session
    if _turn.acquire(blocking=False):
        try:
            if _session and _session.command.name == name:
                _session = None
                gc.collect()
                torch.cuda.empty_cache()
        finally:
            _turn.release()


@contextmanager
def _as_on_client(command: Command) -> Iterator[None]:
    """Relative paths and BENCH_DATA mean what they did to the client, where this machine has them."""
    with ExitStack() as stack:
        if command.directory.is_dir():
            stack.enter_context(chdir(command.directory))
        if command.data and Path(command.data).is_dir() and "BENCH_DATA" not in os.environ:
            os.environ["BENCH_DATA"] = command.data
            stack.callback(os.environ.pop, "BENCH_DATA")
        yield
