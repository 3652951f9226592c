"""What became of a command's jobs."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from bench._util.files import write_atomically
from bench._util.progress import Progress
from bench.errors import BenchError
from bench.plugins.files import describe
from bench.records.record import Record
from bench.runs.plan import Job
from bench.runs.preflight import Planned


@dataclass(frozen=True)
class Failure:
    job: Job
    message: str
    log: Path | None
    """None if the log could not be written."""

    def __str__(self) -> str:
        return f"{self.job.title} failed: {self.message}" + (f"\n  Log: {self.log}" if self.log else "")


@dataclass
class Outcome:
    """In the order of the jobs. Jobs that share a record appear once."""

    records: list[Record] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def raise_failures(self) -> None:
        if self.failures:
            total = len(self.records) + len(self.failures)
            head = [f"{len(self.failures)} of {total} runs failed."] if total > 1 else []
            raise BenchError("\n".join([*head, *map(str, self.failures)]))


@dataclass(frozen=True)
class Fault:
    """An exception as text, which can travel from a worker whatever its class."""

    message: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        return cls(describe(error), "".join(traceback.format_exception(error)))


class Tally:
    """Collects the results of the planned runs, by their index, and shows how many are done."""

    def __init__(self, planned: Sequence[Planned], progress: Progress, *, redo: bool = False) -> None:
        """With `redo`, finished runs count as open too."""
        self.planned, self.progress = planned, progress
        self._results: dict[int, Record | Failure] = {
            index: each.record for index, each in enumerate(planned) if each.record and not redo
        }
        self._awaited: set[int] = set()
        self._advance: Callable[[int], None] = lambda amount: None

    @property
    def open(self) -> list[int]:
        return [index for index in range(len(self.planned)) if index not in self._results]

    def sharing_training(self, index: int) -> list[int]:
        return [other for other in self.open if self.planned[other].folder == self.planned[index].folder]

    @contextmanager
    def shown(self) -> Iterator[None]:
        if len(self.open) < 2:
            yield
            return
        with self.progress.task("all runs", len(self.planned), len(self._results)) as self._advance:
            yield

    def busy(self, index: int) -> None:
        if index not in self._awaited:
            self._awaited.add(index)
            title = self.planned[index].job.title
            self.progress.say(f"{title} is being run by another command; this one will wait for it.")

    def done(self, index: int, record: Record) -> None:
        self._close(index, record, "done")

    def failed(self, index: int, fault: Fault, *, in_training: bool) -> None:
        """A failed training fails all the runs that share it."""
        for each in self.sharing_training(index) if in_training else [index]:
            job = self.planned[each].job
            try:
                write_atomically(self.planned[each].log, f"{job.title}\n{fault.trace}".encode())
                failure = Failure(job, fault.message, self.planned[each].log)
            except BenchError:
                failure = Failure(job, fault.message, None)
            self._close(each, failure, f"failed: {fault.message.strip().rpartition(chr(10))[2]}")

    def outcome(self) -> Outcome:
        results = [self._results[index] for index in sorted(self._results)]
        return Outcome(
            [each for each in results if isinstance(each, Record)],
            [each for each in results if isinstance(each, Failure)],
        )

    def _close(self, index: int, result: Record | Failure, verdict: str) -> None:
        self._results[index] = result
        self._advance(1)
        if len(self.planned) > 1:
            title = self.planned[index].job.title
            self.progress.say(f"[{len(self._results)}/{len(self.planned)}] {title} {verdict}")
