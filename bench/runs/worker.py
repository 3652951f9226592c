"""What a Dask worker does around a task."""

import gc
import multiprocessing
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from distributed import Reschedule, get_worker

from bench._util.progress import Progress
from bench.errors import BenchError
from bench.plugins.files import unload
from bench.plugins.versions import begin_command
from bench.runs.preflight import Loader, Planned
from bench.runs.run import Run
from bench.runs.shipping import Shipment
from bench.runs.tasks import Performer, Result, Task

_TURN_SECONDS = 2


@dataclass(frozen=True)
class Command:
    """What all the tasks of one `bench run` share. It is made on the client."""

    runs: Path
    """Absolute."""
    shipment: Shipment
    directory: Path = field(default_factory=Path.cwd)
    data: str | None = field(default_factory=lambda: os.environ.get("BENCH_DATA"))
    name: str = field(default_factory=lambda: f"bench-{uuid.uuid4().hex}")
    """Unique, and the topic of its events."""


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
        self.send(kind="bar", description=description, total=total, done=completed)
        yield lambda amount: self.send(kind="step", description=description, amount=amount)


class _Session(Performer):
    """One command's state on this worker."""

    shares_shards = True

    def __init__(self, command: Command) -> None:
        begin_command()
        self.command = command
        self._reporter = _Reporter(command.name)
        self._files: dict[Path, Path] | None = None
        super().__init__(Loader(command.runs, self._reporter))

    def attempt(self, task: Task, wait: bool) -> Result:
        self._reporter.send(kind="started")
        with _as_on_client(self.command):
            return super().attempt(task, wait)

    def open(self, planned: Planned, wait: bool) -> Run:
        here = f"The worker {get_worker().address}"
        folder = self.command.runs / planned.folder.parent.name / planned.folder.name
        if not folder.is_dir():
            raise BenchError(f"{here} cannot see {self.command.runs}. A cluster must share the runs folder.")
        files = self.command.shipment.unpack(Path(get_worker().local_directory, "bench-plugins"))
        if files != self._files:
            unload()
            self._files = files
        plugins = tuple(files[each] if isinstance(each, Path) else each for each in planned.job.plugins)
        job = replace(planned.job, plugins=plugins)
        run = super().open(replace(planned, job=job, place=replace(planned.place, folder=folder)), wait)
        changes = run.findings.identity.changes_since(planned.place.label.identity)
        if changes or run.signature != planned.signature:
            raise BenchError(
                f"{here} has other data, or other code, than the machine that started the run"
                f"{f': {changes}' if changes else ''}."
            )
        return run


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
        return _session.perform(task)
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
