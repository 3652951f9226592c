"""Carrying out tasks on Dask workers. Dask decides what runs where."""

import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Future, KilledWorker
from distributed.client import ClosedClientError

from bench._util.progress import Progress
from bench.errors import BenchError
from bench.runs.cluster import LocalWorkers, RemoteCluster
from bench.runs.outcome import Fault, Outcome
from bench.runs.preflight import Planned
from bench.runs.scheduler import Scheduler
from bench.runs.shipping import Shipment
from bench.runs.tasks import Result, Task
from bench.runs.worker import Command, perform, release

_MAX_STRIKES = 3
_COUNT_WORKERS_SECONDS = 5
_LOST_SCHEDULER = (CancelledError, ClosedClientError, OSError)
_WORKER_DIED = (
    "its worker died each time that it was tried. It may need more memory than a worker has. "
    "With --workers 1, it runs alone in the command's own process."
)


@dataclass
class _Attempt:
    task: Task
    future: "Future[Result]"
    strikes: int
    """Starts and losses since it last made progress."""


class OnDask(Scheduler):
    def __init__(self, planned: Sequence[Planned], runs: Path, progress: Progress, tensorboard: bool) -> None:
        super().__init__(planned, progress, tensorboard)
        plugins = [plugin for each in planned for plugin in each.job.plugins]
        self.command = Command(runs.absolute(), Shipment.of(plugins))
        self._inbox: SimpleQueue[Future[Result] | dict[str, Any]] = SimpleQueue()
        self._running: dict[str, _Attempt] = {}
        self._bars: dict[int, tuple[Callable[[int], None], ExitStack]] = {}
        self._workers = -1
        self._counted = -float("inf")

    def run_on(self, pool: LocalWorkers | RemoteCluster) -> Outcome:
        """No worker is started if every run is finished."""
        if len(self.results) == len(self.planned):
            return self.run()
        with pool.connect() as self._client, ExitStack() as self._shown:
            try:
                self._client.subscribe_topic(self.command.name, lambda event: self._inbox.put(event[1]))
                self._count_workers()
                outcome = self.run()
            except _LOST_SCHEDULER as error:
                raise BenchError("Lost the Dask scheduler. The same command goes on from here.") from error
            if isinstance(pool, RemoteCluster):
                with suppress(OSError):
                    self._client.run(release, self.command.name, on_error="ignore")
        return outcome

    def start(self, task: Task, strikes: int = 0) -> None:
        # Records come early and in order, yet some shards are held back to fill the gaps at the end.
        place = task.index + (self._workers + 0.5 if task.step == "shard" else 0)
        key = f"{self.command.name}-{uuid.uuid4().hex}"
        future = self._client.submit(perform, self.command, task, key=key, priority=-place)
        self._running[key] = _Attempt(task, future, strikes)
        future.add_done_callback(self._inbox.put)

    def wait(self, seconds: float) -> None:
        self._count_workers()
        with suppress(Empty):
            item = self._inbox.get(timeout=seconds)
            if isinstance(item, dict):
                self._on_event(item)
            elif item.key in self._running:
                self._on_end(self._running.pop(str(item.key)))

    def _on_end(self, attempt: _Attempt) -> None:
        task = attempt.task
        try:
            result = attempt.future.result()
        except KilledWorker as error:
            # Dask gives up after a few lost workers, even if each was pre-empted after hours of progress.
            if attempt.strikes < _MAX_STRIKES:
                self.start(task, attempt.strikes + 1)
                return
            result = replace(Fault.of(error), message=_WORKER_DIED)
        except _LOST_SCHEDULER:
            raise
        except Exception as error:  # Such as a worker that cannot import this package.
            result = Fault.of(error)
        self.follow(task, result)
        if isinstance(result, Fault):
            keys = [key for key, other in self._running.items() if other.task.index == task.index]
            self._client.cancel([self._running.pop(key).future for key in keys])
        if isinstance(result, Fault) or not self.shards_left.get(task.index):
            self._hide(task)
        elif task.step == "train":
            self._show(task, "attacks", self.shards_left[task.index])
        elif isinstance(result, list):
            self._advance_bar(task, 1)

    def _on_event(self, event: dict[str, Any]) -> None:
        attempt = self._running.get(event["key"])
        if event["kind"] == "warning":
            self.progress.warn(event["message"])
        elif attempt and event["kind"] == "started":
            attempt.strikes += 1
        elif attempt and event["kind"] == "bar":
            self._show(attempt.task, event["description"], event["total"], event["done"])
        elif attempt:
            if event["description"] == "training":
                attempt.strikes = 0
            self._advance_bar(attempt.task, event["amount"])

    def _show(self, task: Task, activity: str, total: int, done: int = 0) -> None:
        self._hide(task)
        shown = self._shown.enter_context(ExitStack())
        bar = self.progress.task(f"{task.planned.job.title}: {activity}", total, done)
        self._bars[task.index] = (shown.enter_context(bar), shown)

    def _advance_bar(self, task: Task, amount: int) -> None:
        if task.index in self._bars:
            advance, _ = self._bars[task.index]
            advance(amount)

    def _hide(self, task: Task) -> None:
        if task.index in self._bars:
            _, shown = self._bars.pop(task.index)
            shown.close()

    def _count_workers(self) -> None:
        if time.monotonic() - self._counted > _COUNT_WORKERS_SECONDS:
            if self._client.status != "running":
                raise ClosedClientError
            workers = len(self._client.nthreads())
            if self._workers and not workers:
                self.progress.say("No worker is connected; waiting for one.")
            self._workers = workers
            self._counted = time.monotonic()
