"""Carrying out a list of jobs in this process."""

import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from bench.data.sources import load_source
from bench.data.split import make_split
from bench.errors import BenchError
from bench.plugins import describe
from bench.progress import Progress
from bench.record import Record
from bench.runs.environment import device_name
from bench.runs.plan import Job
from bench.runs.run import Run


@dataclass(frozen=True)
class Failure:
    job: Job
    message: str
    log: Path


@dataclass
class Outcome:
    records: list[Record] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def raise_failures(self) -> None:
        if self.failures:
            lines = [f"{each.job.title} failed: {each.message}\n  Log: {each.log}" for each in self.failures]
            raise BenchError("\n".join(lines))


def preflight(jobs: Sequence[Job], runs: Path, progress: Progress) -> list[Path]:
    """Loads each job's data and checks its model before any of them trains, and prints the plan.

    Returns each job's folder.
    """
    folders, lines, source, loaded_for = [], [], None, None
    for job in jobs:
        if source is None or job.settings != loaded_for:
            source, loaded_for = load_source(job.settings), job.settings
        run = Run(job, runs, split=make_split(source, job.settings, job.seed))
        folders.append(run.store.folder)
        lines.append(
            f"  {job.title}: {job.settings.model}, {job.settings.rounds} rounds, {len(run.split.train)} examples on "
            f"{len(run.split.clients)} clients; {', '.join(job.attacks)} on {len(run.split.test)} "
            f"{job.settings.split} examples\n    in {run.store.folder}"
        )
    try:
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BenchError(f"Cannot create {error.filename}: {error.strerror}.") from error
    progress.say(
        "\n".join([f"Plan: {len(jobs)} runs, profile {jobs[0].profile}, on {device_name()}", *lines])
    )
    return folders


def execute(jobs: Sequence[Job], runs: Path, progress: Progress) -> Outcome:
    """A failing job does not stop the others. One that another command holds is put off, then waited for."""
    outcome = Outcome()
    waiting = deque(
        (job, folder, False) for job, folder in zip(jobs, preflight(jobs, runs, progress), strict=True)
    )
    while waiting:
        job, folder, put_off = waiting.popleft()
        try:
            with FileLock(folder / ".lock", timeout=-1 if put_off else 0):
                progress.say(job.title)
                run = Run(job, runs, progress)
                outcome.records.append(run.finish(run.train()))
        except Timeout:
            progress.say(f"{job.title} is being run by another command; this one will wait for it.")
            waiting.append((job, folder, True))
        except Exception as error:
            outcome.failures.append(Failure(job, describe(error), folder / "error.log"))
            with suppress(OSError):
                outcome.failures[-1].log.write_text(traceback.format_exc(), encoding="utf-8")
    return outcome
