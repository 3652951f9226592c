"""Carrying out a list of jobs in this process."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

from filelock import Timeout

from bench._util.progress import Progress
from bench.runs.curves import Curves
from bench.runs.environment import device_name
from bench.runs.outcome import Fault, Outcome, Tally
from bench.runs.plan import Job
from bench.runs.preflight import Loader, preflight


def execute(jobs: Sequence[Job], runs: Path, progress: Progress, *, tensorboard: bool = False) -> Outcome:
    loader = Loader(runs, progress)
    tally = Tally(preflight(jobs, loader, device_name()), progress, redo=tensorboard)
    return run_here(tally, loader, tensorboard=tensorboard)


def run_here(tally: Tally, loader: Loader, *, tensorboard: bool) -> Outcome:
    """A failing job does not stop the others. One that another command holds is put off, then waited for."""
    waiting = deque((index, False) for index in tally.open)
    with tally.shown():
        while waiting:
            index, put_off = waiting.popleft()
            if index not in tally.open:
                continue
            planned, run, trained = tally.planned[index], None, None
            try:
                tally.progress.say(planned.job.title)
                run = loader.run(planned.job, wait=put_off)
                trained = run.train(Curves(run.store.folder) if tensorboard else None)
                tally.done(index, run.finish(trained))
            except Timeout:
                tally.busy(index)
                waiting.append((index, True))
            except (Exception, SystemExit) as error:  # A plug-in may call sys.exit.
                tally.failed(index, Fault.of(error), in_training=trained is None)
    return tally.outcome()
