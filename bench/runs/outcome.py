"""What became of a command's jobs."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bench._util.files import write_atomically
from bench.errors import BenchError
from bench.plugins.files import describe
from bench.records.record import Record
from bench.runs.plan import Job
from bench.runs.preflight import Planned


@dataclass(frozen=True)
class Fault:
    """An exception as text, which can travel from a worker whatever its class."""

    message: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        return cls(describe(error), "".join(traceback.format_exception(error)))


@dataclass(frozen=True)
class Failure:
    job: Job
    message: str
    log: Path | None
    """None if the log could not be written."""

    @classmethod
    def logged(cls, planned: Planned, fault: Fault) -> Self:
        try:
            write_atomically(planned.log, f"{planned.job.title}\n{fault.trace}".encode())
        except BenchError:
            return cls(planned.job, fault.message, None)
        return cls(planned.job, fault.message, planned.log)

    @property
    def last_line(self) -> str:
        return self.message.strip().rpartition("\n")[2]

    def __str__(self) -> str:
        return f"{self.job.title} failed: {self.message}" + (f"\n  Log: {self.log}" if self.log else "")


@dataclass
class Outcome:
    """In the order of the jobs. Jobs that share a record appear once."""

    records: list[Record]
    failures: list[Failure]

    @classmethod
    def of(cls, results: Sequence[Record | Failure]) -> Self:
        records = [each for each in results if isinstance(each, Record)]
        failures = [each for each in results if isinstance(each, Failure)]
        return cls(records, failures)

    def raise_failures(self) -> None:
        if self.failures:
            total = len(self.records) + len(self.failures)
            head = [f"{len(self.failures)} of {total} runs failed."] if total > 1 else []
            raise BenchError("\n".join([*head, *map(str, self.failures)]))
