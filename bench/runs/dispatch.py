"""Carrying out a list of jobs on Dask workers: each training, then its shards, then its record."""

import itertools
import os
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client, Future, KilledWorker
from distributed.client import ClosedClientError

from bench._util.progress import Progress
from bench.errors import BenchError
from bench.records.record import Record
from bench.runs.cluster import LocalWorkers, RemoteCluster
from bench.runs.outcome import Fault, Outcome, Tally
from bench.runs.plan import Job
from bench.runs.preflight import Loader, preflight
from bench.runs.shipping import Shipment
from bench.runs.worker import Busy, Command, Result, Shards, Task, perform, release

_MAX_STRIKES = 3
_RETRY_SECONDS = (0.25, 15)
_COUNT_WORKERS_SECONDS = 5


def dispatch(
    jobs: Sequence[Job],
    runs: Path,
    progress: Progress,
    pool: LocalWorkers | RemoteCluster,
    *,
    tensorboard: bool = False,
) -> Outcome:
    """As `execute`, on the pool's workers. None is started if every run is finished."""
    shipment = Shipment.of([plugin for job in jobs for plugin in job.plugins])
    tally = Tally(preflight(jobs, Loader(runs, progress), pool.where), progress, redo=tensorboard)
    return run_on_workers(tally, shipment, runs, pool, tensorboard=tensorboard)


def run_on_workers(
    tally: Tally, shipment: Shipment, runs: Path, pool: LocalWorkers | RemoteCluster, *, tensorboard: bool
) -> Outcome:
    if tally.open:
        name = f"bench-{uuid.uuid4().hex}"
        command = Command(name, runs.absolute(), Path.cwd(), os.environ.get("BENCH_DATA"), shipment)
        with pool.connect() as client, tally.shown():
            try:
                _Dispatcher(client, command, tally).run(tensorboard)
            except (CancelledError, ClosedClientError, OSError) as error:
                raise BenchError("Lost the Dask scheduler. The same command goes on from here.") from error
            if isinstance(pool, RemoteCluster):
                with suppress(OSError):
                    client.run(release, name, on_error="ignore")
    return tally.outcome()


@dataclass(eq=False)
class _Attempt:
    task: Task
    future: "Future[Result] | None" = None
    """None while it is put off."""
    due: float = 0.0
    delay: float = _RETRY_SECONDS[0]
    strikes: int = 0
    """Starts and losses since it last made progress."""


@dataclass
class _Bar:
    description: str
    done: int
    advance: Callable[[int], None]
    shown: ExitStack


class _Dispatcher:
    """Submits each task when its inputs exist, and follows the results. Dask decides what runs where."""

    def __init__(self, client: Client, command: Command, tally: Tally) -> None:
        self.client, self.command, self.tally, self.progress = client, command, tally, tally.progress
        self._inbox: SimpleQueue[Future[Result] | dict[str, Any]] = SimpleQueue()
        self._numbers = itertools.count()
        self._running: dict[str, _Attempt] = {}
        self._put_off: list[_Attempt] = []
        self._shards: dict[int, list[int]] = {}
        """How many of a run's shards are done, and how many it has."""
        self._bars: dict[int, _Bar] = {}
        self._workers, self._counted = -1, -float("inf")

    def run(self, tensorboard: bool) -> None:
        self.client.subscribe_topic(self.command.name, lambda event: self._inbox.put(event[1]))
        self._count_workers()
        for index in self.tally.open:
            if index == self.tally.sharing_training(index)[0]:
                self._submit(
                    _Attempt(Task(index, self.tally.planned[index], "train", tensorboard=tensorboard))
                )
        try:
            while self._running or self._put_off:
                with suppress(Empty):
                    item = self._inbox.get(timeout=_RETRY_SECONDS[0])
                    if isinstance(item, dict):
                        self._on_event(item)
                    else:
                        self._on_future(item)
                for attempt in [each for each in self._put_off if each.due <= time.monotonic()]:
                    self._put_off.remove(attempt)
                    self._submit(attempt)
                self._count_workers()
        finally:
            for index in list(self._bars):
                self._hide(index)

    def _submit(self, attempt: _Attempt) -> None:
        task = attempt.task
        # Records come early and in order, yet some shards are held back to fill the gaps at the end.
        place = task.index + (self._workers + 0.5 if task.step == "shard" else 0)
        key = f"{self.command.name}-{next(self._numbers)}"
        attempt.future = self.client.submit(perform, self.command, task, key=key, priority=-place)
        self._running[key] = attempt
        attempt.future.add_done_callback(self._inbox.put)

    def _on_future(self, future: "Future[Result]") -> None:
        if not (attempt := self._running.pop(str(future.key), None)):
            return
        task = attempt.task
        try:
            result: Result = future.result()
        except KilledWorker as error:
            # Dask gives up after a few lost workers, even if each was pre-empted after hours of progress.
            attempt.strikes += 1
            if attempt.strikes <= _MAX_STRIKES:
                self._submit(attempt)
                return
            message = (
                "its worker died each time that it was tried. It may need more memory than a worker has. "
                "With --workers 1, it runs alone in the command's own process."
            )
            result = replace(Fault.of(error), message=message)
        except (CancelledError, ClosedClientError, OSError):
            raise
        except Exception as error:  # Such as a worker that cannot import this package.
            result = Fault.of(error)
        if task.step != "shard":
            self._hide(task.index)
        self._on_result(attempt, result)

    def _on_result(self, attempt: _Attempt, result: Result) -> None:
        task, index = attempt.task, attempt.task.index
        if isinstance(result, Busy):
            self.tally.busy(index)
            delay = min(2 * attempt.delay, _RETRY_SECONDS[1])
            self._put_off.append(_Attempt(task, due=time.monotonic() + delay, delay=delay))
        elif isinstance(result, Fault):
            self._drop(index)
            self.tally.failed(index, result, in_training=self._trains(index))
        elif isinstance(result, Record):
            self.tally.done(index, result)
        elif isinstance(result, Shards):
            others = self.tally.sharing_training(index)[1:] if self._trains(index) else []
            self._shards[index] = [0, len(result.attacks) * len(result.indices)]
            for other in others:
                self._submit(_Attempt(Task(other, self.tally.planned[other], "train")))
            for attack, shard in itertools.product(result.attacks, result.indices):
                self._submit(_Attempt(Task(index, task.planned, "shard", attack, shard)))
            self._finish_if_ready(index)
        else:
            self._shards[index][0] += 1
            self._show(index, "attacks", *self._shards[index])
            self._finish_if_ready(index)

    def _trains(self, index: int) -> bool:
        """Whether the run's training, which others may share, is still to come."""
        folder = self.tally.planned[index].folder
        return all(self.tally.planned[other].folder != folder for other in self._shards)

    def _finish_if_ready(self, index: int) -> None:
        done, total = self._shards[index]
        if done == total:
            self._hide(index)
            self._submit(_Attempt(Task(index, self.tally.planned[index], "finish")))

    def _drop(self, index: int) -> None:
        self._hide(index)
        self._put_off = [each for each in self._put_off if each.task.index != index]
        keys = [key for key, each in self._running.items() if each.task.index == index]
        self.client.cancel([self._running.pop(key).future for key in keys])

    def _on_event(self, event: dict[str, Any]) -> None:
        if event["kind"] == "warning":
            self.progress.warn(event["message"])
        elif attempt := self._running.get(event["key"]):
            index = attempt.task.index
            if event["kind"] == "started":
                attempt.strikes += 1
                if attempt.task.step == "shard":
                    self._show(index, "attacks", *self._shards[index])
            else:
                if event["step"] and event["description"] == "training":
                    attempt.strikes = 0
                self._show(index, event["description"], event["done"], event["total"])

    def _show(self, index: int, step: str, done: int, total: int) -> None:
        description = f"{self.tally.planned[index].job.title}: {step}"
        if index not in self._bars or self._bars[index].description != description:
            self._hide(index)
            shown = ExitStack()
            advance = shown.enter_context(self.progress.task(description, total, done))
            self._bars[index] = _Bar(description, done, advance, shown)
        bar = self._bars[index]
        bar.advance(done - bar.done)
        bar.done = done

    def _hide(self, index: int) -> None:
        if bar := self._bars.pop(index, None):
            bar.shown.close()

    def _count_workers(self) -> None:
        if time.monotonic() - self._counted > _COUNT_WORKERS_SECONDS:
            if self.client.status != "running":
                raise ClosedClientError
            workers, self._counted = len(self.client.nthreads()), time.monotonic()
            if self._workers and not workers:
                self.progress.say("No worker is connected; waiting for one.")
            self._workers = workers
