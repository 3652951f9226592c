"""The order of tasks, and what a run costs in this process."""

from pathlib import Path

import pytest
from short_runs import SETTINGS

from bench._util.progress import Progress
from bench.runs.launch import execute
from bench.runs.outcome import Fault
from bench.runs.plan import plan
from bench.runs.preflight import Loader, preflight
from bench.runs.scheduler import Scheduler
from bench.runs.tasks import Busy, Task

pytestmark = pytest.mark.usefixtures("scratch")
FAULT = Fault("stopped", "")


def two_trainings_at_two_radii():
    """Runs 0 and 2 share a training, and so do 1 and 3."""
    jobs = []
    for eps in (0.01, 0.02):
        overrides = SETTINGS | {"attack_eps": eps}
        jobs += plan("digits-lt", "small", methods=["fedavg", "fat"], attacks=["fgsm"], overrides=overrides)
    return jobs


def order_of(script):
    """`script` gives a task's first result. Otherwise a training leaves no shards, and any other task fails."""
    started = []

    class Scripted(Scheduler):
        def start(self, task):
            started.append(f"{task.step} {task.index}")
            result = script.pop(started[-1], [] if task.step == "train" else FAULT)
            if isinstance(result, int):
                result = [Task(task.index, task.planned, "shard", "fgsm", shard) for shard in range(result)]
            self.follow(task, result)

    planned = preflight(two_trainings_at_two_radii(), Loader(Path("runs"), Progress()), "")
    assert len(Scripted(planned, Progress(), tensorboard=False).run().failures) == 4
    return ", ".join(started)


@pytest.mark.parametrize(
    ("script", "order"),
    [
        ({}, "train 0, finish 0, train 1, finish 1, train 2, finish 2, train 3, finish 3"),
        ({"train 0": FAULT}, "train 0, train 1, finish 1, train 3, finish 3"),
        ({"train 0": Busy(), "train 1": FAULT}, "train 0, train 1, train 0, finish 0, train 2, finish 2"),
        ({"finish 0": Busy(), "train 1": FAULT}, "train 0, finish 0, train 1, train 2, finish 2, finish 0"),
        ({"train 0": 3, "train 1": FAULT}, "train 0, shard 0, train 1, train 2, finish 2"),
    ],
)
def test_runs_go_in_order_and_a_held_one_goes_last(script, order):
    assert order_of(script) == order


def test_this_process_opens_each_run_once_after_planning_it(monkeypatch, work):
    opened = []
    original = Loader.run

    def counted(loader, job, **options):
        opened.append(job)
        return original(loader, job, **options)

    monkeypatch.setattr(Loader, "run", counted)
    jobs = two_trainings_at_two_radii()
    assert len(execute(jobs, Path("runs"), Progress()).records) == 4
    assert opened == 2 * jobs
    assert work.loads == 1
