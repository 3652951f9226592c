"""Which task comes next, and what follows from its result: each training, then its shards, then its record."""

import heapq
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench._util.progress import Progress
from bench.records.record import Record
from bench.runs.outcome import Failure, Fault, Outcome
from bench.runs.preflight import Loader, Planned
from bench.runs.tasks import Busy, Performer, Result, Task

_POLL_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 15


class Scheduler(ABC):
    """Takes the runs in order. One that fails stops no other, and one that another command holds is put off."""

    def __init__(self, planned: Sequence[Planned], progress: Progress, tensorboard: bool) -> None:
        self.planned = planned
        self.progress = progress
        self.results: dict[int, Record | Failure] = {}
        self.shards_left: dict[int, int] = {}
        self._queue: list[tuple[float, int, int, Task]] = []
        self._numbers = itertools.count()
        self._awaited: set[int] = set()
        self._followers: dict[Path, list[Task]] = {}
        """The tasks that wait for the training in a folder."""
        for index, each in enumerate(planned):
            if each.record and not tensorboard:
                self.results[index] = each.record
            elif each.folder in self._followers:
                self._followers[each.folder].append(Task(index, each, "train"))
            else:
                self._followers[each.folder] = []
                self._add(Task(index, each, "train", tensorboard=tensorboard))

    @abstractmethod
    def start(self, task: Task) -> None:
        """Has the task carried out, and its result given to `follow`."""

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)

    def run(self) -> Outcome:
        total = len(self.planned)
        finished = len(self.results)
        progress = self.progress if total - finished > 1 else Progress(visible=False)
        with progress.task("all runs", total, finished) as self._advance:
            while len(self.results) < total:
                if not self._queue or self._queue[0][0] > time.monotonic():
                    self.wait(_POLL_SECONDS)
                elif (task := heapq.heappop(self._queue)[-1]).index not in self.results:
                    self.start(task)
        return Outcome.of([self.results[index] for index in range(total)])

    def follow(self, task: Task, result: Result) -> None:
        if isinstance(result, Busy):
            self._put_off(task)
            return
        followers = self._followers.pop(task.planned.folder, [])
        if isinstance(result, Fault):
            for failed in [task, *followers]:
                self._close(failed, Failure.logged(failed.planned, result))
        elif isinstance(result, Record):
            self._close(task, result)
        else:
            for next_task in [*followers, *result]:
                self._add(next_task)
            left = len(result) if task.step == "train" else self.shards_left[task.index] - 1
            self.shards_left[task.index] = left
            if not left:
                self._add(Task(task.index, task.planned, "finish"))

    def _add(self, task: Task, due: float = 0) -> None:
        heapq.heappush(self._queue, (due, task.index, next(self._numbers), task))

    def _put_off(self, task: Task) -> None:
        if task.index not in self._awaited:
            self._awaited.add(task.index)
            title = task.planned.job.title
            self.progress.say(f"{title} is being run by another command; this one will wait for it.")
        delay = min(2 * (task.delay or _POLL_SECONDS), _LONGEST_DELAY_SECONDS)
        self._add(replace(task, delay=delay), due=time.monotonic() + delay)

    def _close(self, task: Task, result: Record | Failure) -> None:
        self.results[task.index] = result
        self._advance(1)
        if len(self.planned) > 1:
            verdict = "done" if isinstance(result, Record) else f"failed: {result.last_line}"
            self.progress.say(f"[{len(self.results)}/{len(self.planned)}] {task.planned.job.title} {verdict}")


class Here(Scheduler):
    """Carries out each task at once, in this process. It waits for the lock of one that was put off."""

    def __init__(self, planned: Sequence[Planned], loader: Loader, tensorboard: bool) -> None:
        super().__init__(planned, loader.progress, tensorboard)
        self._performer = Performer(loader)

    def start(self, task: Task) -> None:
        was_put_off = task.delay > 0
        if task.step == "train" or was_put_off:
            self.progress.say(task.planned.job.title)
        self.follow(task, self._performer.perform(task, wait=was_put_off))
