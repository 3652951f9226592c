"""Workers and a scheduler, and their faults, give the numbers of one uninterrupted process."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from processes import (
    CLUSTERED,
    IN_EVALUATION,
    IN_TRAINING,
    PLUGIN,
    QUICK,
    ROUNDS,
    SEEDS,
    SETTINGS,
    SHARDS,
    STEPS,
    WATCHED,
    cluster,
    held,
    journal,
    numbers,
    steps,
    until,
)

from bench._util.progress import Progress
from bench.plugins.files import unload
from bench.runs.cluster import RemoteCluster
from bench.runs.launch import execute
from bench.runs.on_dask import OnDask
from bench.runs.plan import plan
from bench.runs.preflight import Loader, preflight


def test_one_evaluation_spreads_over_the_workers(processes, tmp_path, expected):
    options, workers = cluster(processes)
    with held(tmp_path, ROUNDS + 1) as reached:
        command = processes.bench(*WATCHED, *options)
        reached(ROUNDS + 2)
    command.succeeds()
    assert {pid for _, pid in journal(tmp_path)[ROUNDS:]} == {worker.pid for worker in workers}
    assert len(steps(tmp_path)) == STEPS
    assert numbers(tmp_path / "runs") == expected


def test_runs_that_share_a_training_on_a_cluster(processes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"attacks": ["noise"], "plugins": [Path(PLUGIN[1])]}
    jobs = [
        job
        for eps in (0.01, 0.02, 0.03)
        for job in plan(
            "digits-lt",
            "small",
            methods=["watched", "broken"],
            overrides=SETTINGS | {"attack_eps": eps},
            **options,
        )
    ]
    pool = RemoteCluster(cluster(processes)[0][1], Progress())
    planned = preflight(jobs, Loader(Path("runs"), Progress()), pool.where)
    outcome = OnDask(planned, Path("runs"), Progress(), tensorboard=False).run_on(pool)
    assert [record.settings.attack_eps for record in outcome.records] == [0.01, 0.02, 0.03]
    assert [failure.job for failure in outcome.failures] == jobs[1::2]
    assert len(steps(tmp_path)) == 1 + ROUNDS + 3 * SHARDS
    execute(jobs, Path("alone"), Progress())
    unload()
    assert numbers("runs") == numbers("alone")


def test_a_worker_with_several_threads_runs_one_task_at_a_time(processes, tmp_path, uninterrupted):
    processes.bench(*WATCHED, *SEEDS, *cluster(processes, workers=1, threads=4)[0]).succeeds()
    rounds = [name for name in steps(tmp_path) if name.startswith("round")]
    assert rounds == 3 * [f"round-{number + 1}" for number in range(ROUNDS)]
    assert numbers(tmp_path / "runs") == uninterrupted


@pytest.mark.parametrize("step", [IN_TRAINING, IN_EVALUATION])
def test_a_killed_worker_is_made_up_for_by_the_other(processes, tmp_path, expected, step):
    options, workers = cluster(processes)
    with held(tmp_path, step) as reached:
        command = processes.bench(*WATCHED, *options)
        reached()
        victim = journal(tmp_path)[-1][1]
        next(worker for worker in workers if worker.pid == victim).kill()
    command.succeeds()
    assert numbers(tmp_path / "runs") == expected
    assert len(steps(tmp_path)) <= STEPS + 1


def test_a_training_outlives_more_preemptions_than_dask_allows(processes, tmp_path, expected):
    options, _ = cluster(processes, workers=0)
    command = processes.bench(*WATCHED, *options)
    until(lambda: "waiting for one" in command.output)
    for step in (1, 3, 5, 7):  # Each worker after the first finishes one round.
        with held(tmp_path, step) as reached:
            worker = processes.worker(options[1])
            reached()
            worker.kill()
    processes.worker(options[1])
    command.succeeds()
    assert numbers(tmp_path / "runs") == expected


@pytest.mark.parametrize("step", [IN_TRAINING, IN_EVALUATION])
def test_a_killed_client(processes, tmp_path, expected, step):
    options, _ = cluster(processes)
    with held(tmp_path, step) as reached:
        first = processes.bench(*WATCHED, *options)
        reached()
        first.kill()
        second = processes.bench(*WATCHED, *options)
        until(lambda: "Plan:" in second.output)
    second.succeeds()
    assert numbers(tmp_path / "runs") == expected
    assert len(steps(tmp_path)) == STEPS


def test_workers_stop_training_for_a_client_that_is_gone(processes, tmp_path):
    options, _ = cluster(processes, workers=1)
    with held(tmp_path, 2) as reached:
        command = processes.bench(*WATCHED, *options)
        reached()
        os.kill(command.pid, signal.SIGINT)
        assert command.wait() == 130
        other = processes.bench(*QUICK, "--method", "fedavg", "--attack", "fgsm", *options)
        until(lambda: "Plan:" in other.output)
    other.succeeds()
    assert steps(tmp_path) == ["round-1", "round-2"]


def test_a_killed_scheduler(processes, tmp_path, expected):
    scheduler, address = processes.scheduler()
    processes.worker(address)
    with held(tmp_path, IN_TRAINING) as reached:
        command = processes.bench(*WATCHED, "--cluster", address)
        reached()
        scheduler.kill()
        assert command.wait() == 1
    assert command.output.endswith("Error: Lost the Dask scheduler. The same command goes on from here.\n")
    assert "Traceback" not in command.output
    processes.bench(*WATCHED).succeeds()
    assert numbers(tmp_path / "runs") == expected


@CLUSTERED
def test_a_failing_cell_stops_no_other(processes, tmp_path, expected, on_cluster):
    options = cluster(processes)[0] if on_cluster else []
    command = processes.bench(*QUICK, "--method", "broken", *WATCHED[len(QUICK) :], *options)
    assert command.wait() == 1
    ending = command.output.partition("Error: 1 of 2 runs failed.\n")[2]
    assert ending.startswith("broken on digits-lt (seed 0")
    assert "watched.py, line" in ending
    assert "return 1 / 0" in ending
    assert "ZeroDivisionError" in (tmp_path / ending.rpartition("Log: ")[2].strip()).read_text()
    assert numbers(tmp_path / "runs") == expected


def test_a_failing_shard_fails_its_run_and_keeps_the_training(processes, tmp_path, expected):
    options, _ = cluster(processes)
    command = processes.bench(*WATCHED, "--attack", "misshapen", *options)
    assert command.wait() == 1
    assert "The attack 'misshapen' must return a tensor of shape" in command.output
    processes.bench(*WATCHED, *options).succeeds()
    assert steps(tmp_path).count("round-1") == 1
    assert numbers(tmp_path / "runs") == expected


def test_a_cell_that_kills_its_workers_fails_alone(processes, tmp_path, expected):
    options, _ = cluster(processes, workers=0)
    command = processes.bench(*QUICK, "--method", "fatal", *WATCHED[len(QUICK) :], *options)
    while command.alive:
        worker = processes.worker(options[1])
        until(lambda worker=worker: not (worker.alive and command.alive))
    assert command.wait() == 1
    assert "fatal on digits-lt" in command.output.partition("1 of 2 runs failed.")[2]
    assert "its worker died each time" in command.output
    assert numbers(tmp_path / "runs") == expected


def test_plugins_reach_workers_that_cannot_see_them(processes, tmp_path, expected):
    options, _ = cluster(processes, workers=0)
    shutil.copytree(Path(PLUGIN[1]).parent, tmp_path / "private")
    arguments = [tmp_path / "private" / "watched.py" if each == PLUGIN[1] else each for each in WATCHED]
    command = processes.bench(*arguments, *options)
    until(lambda: "waiting for one" in command.output)
    shutil.rmtree(tmp_path / "private")
    processes.worker(options[1])
    command.succeeds()
    (found,), (wanted,) = numbers(tmp_path / "runs").values(), expected.values()
    assert {**found, "command": ""} == {**wanted, "command": ""}


def test_a_worker_never_takes_one_projects_module_for_anothers(processes, tmp_path):
    options, _ = cluster(processes, workers=1)
    for project in ("first", "second"):
        (tmp_path / project).mkdir()
        (tmp_path / project / "helper.py").write_text(f"WORD = '{project}'")
        (tmp_path / project / "mine.py").write_text(
            "from bench import Defence\nfrom helper import WORD\n"
            "class Mine(Defence):\n    name = 'mine'\n"
            "    def setup(self, model, server):\n        raise ValueError(WORD)\n"
        )
        command = processes.bench(*QUICK, "--plugin", f"{project}/mine.py", "--method", "mine", *options)
        assert command.wait() == 1
        assert f"ValueError: {project}" in command.output


def test_a_worker_that_cannot_see_the_runs_folder_says_so(processes, tmp_path):
    options, _ = cluster(processes, workers=0)
    command = processes.bench(*WATCHED, *options)
    until(lambda: "waiting for one" in command.output)
    shutil.rmtree(tmp_path / "runs")
    processes.worker(options[1])
    assert command.wait() == 1
    assert "A cluster must share the runs folder." in command.output


def test_the_workers_hardware_decides_the_default_profile(processes):
    options, _ = cluster(processes, workers=1)
    arguments = [each for each in QUICK if each not in ("--profile", "small")]
    output = processes.bench(*arguments, "--method", "fedavg", "--attack", "fgsm", *options).succeeds()
    assert f"profile {'paper' if torch.cuda.is_available() else 'small'}, on the cluster" in output


def test_local_workers(processes, tmp_path, uninterrupted):
    """One test for all of it, because each of these workers pays for its own imports."""
    with held(tmp_path, 2) as reached:
        command = processes.bench(*WATCHED, *SEEDS, "--workers", "2", "--tensorboard")
        reached(3)
        family = [psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)]
        hosts = {connection.laddr.ip for each in family for connection in each.net_connections()}
        assert hosts == {"127.0.0.1"}
        os.kill(journal(tmp_path)[-1][1], signal.SIGKILL)
    assert "Traceback" not in command.succeeds()
    assert numbers(tmp_path / "runs") == uninterrupted
    assert len(list(tmp_path.rglob("events.out.tfevents.*"))) == 3

    with held(tmp_path, len(steps(tmp_path)) + 1) as reached:
        command = processes.bench(*WATCHED, "--seed", "3", "--workers", "2")
        reached()
        os.killpg(command.pid, signal.SIGINT)  # As a terminal does.
        assert command.wait() == 130
        assert not psutil.pid_exists(journal(tmp_path)[-1][1])
    assert command.output.splitlines()[4:] == ["Interrupted. The same command goes on from here."]
