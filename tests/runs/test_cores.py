"""Without --workers or a GPU, long image runs get one process for each core."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from processes import QUICK, SEEDS, WATCHED, held, journal, numbers
from short_runs import COMMAND, with_options, write

import bench
from bench import in_miniature
from bench._util.progress import Progress
from bench.runs import cluster, cores
from bench.runs.cores import Layout, choose_layout
from bench.runs.plan import plan
from bench.runs.preflight import Loader, preflight

pytestmark = pytest.mark.usefixtures("scratch")
GB = 1 << 30
LONG = {"rounds": 5000}
TWO_SEEDS = [*COMMAND, "--seed", "0", "--seed", "1"]


@pytest.fixture
def machine(monkeypatch):
    """`threads` is torch's number, which follows OMP_NUM_THREADS, and `allowed` a container's cores."""

    def set_up(threads=2, allowed=64, total=64 * GB, free=64 * GB):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        monkeypatch.setattr(cores, "_allowed_cores", lambda: allowed)
        monkeypatch.setattr(cores, "_memory", lambda: (total, free))

    return set_up


def layout_of(profile="small", **options):
    """Of digits-lt, which has four methods unless `options` names others."""
    loader = Loader(Path("runs"), Progress())
    planned = preflight(plan("digits-lt", profile, **options), loader, "")
    return choose_layout(planned, loader)


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        ({"threads": 2}, Layout(2, 1)),
        ({"threads": 4}, Layout(4, 1)),
        ({"threads": 16}, Layout(4, 4)),
        ({"threads": 1}, Layout(1, 1)),
        ({"threads": 16, "allowed": 3}, Layout(3, 1)),
        ({"threads": 4, "total": 5 * GB}, Layout(2, 2)),
        ({"threads": 4, "total": 3 * GB}, Layout(1, 4)),
        ({"threads": 4, "free": 4 * GB}, Layout(2, 1)),
        ({"threads": 4, "free": GB}, Layout(1, 1)),
    ],
)
def test_four_long_trainings_are_bounded_by_cores_and_memory(machine, hardware, expected):
    machine(**hardware)
    assert layout_of(overrides=LONG) == expected


def test_short_runs_smoke_runs_and_a_lone_training_keep_all_threads_in_one_process(machine):
    machine(threads=4)
    assert layout_of() == Layout(1, 4)
    assert layout_of("smoke", overrides=LONG) == Layout(1, 4)
    assert layout_of(methods=["fat"], overrides=LONG) == Layout(1, 4)


def test_language_models_keep_to_one_process(machine):
    machine(threads=4)
    loader = Loader(Path("runs"), Progress())
    planned = preflight(plan("digits-lt", "small", overrides=LONG), loader, "")
    texts = [replace(each, job=job) for each, job in zip(planned, plan("agnews", "small"), strict=False)]
    assert len(texts) > 1
    assert choose_layout(texts, loader) == Layout(1, 4)


def test_the_real_machine_is_read():
    total, free = cores._memory()
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert 0 < total <= physical and 0 < free <= physical
    assert 1 <= cores._allowed_cores() <= os.cpu_count()


@pytest.fixture
def all_is_long(machine, monkeypatch):
    """Two cores, and no run too short for workers. Returns the numbers of threads that were set."""
    machine()
    monkeypatch.setattr(cores, "_SECONDS_WORTH_WORKERS", 1e-9)
    threads = []
    monkeypatch.setattr(torch, "set_num_threads", lambda count: in_miniature() or threads.append(count))
    return threads


@pytest.fixture
def no_ports(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr(cluster, "SpecCluster", refuse)


def test_the_last_run_of_a_command_keeps_its_one_thread_without_a_worker(cli, all_is_long, no_ports):
    assert cli(*with_options(COMMAND, "--set", "shard_size=60")).returncode == 0
    assert all_is_long == []
    assert "worker" not in cli(*with_options(TWO_SEEDS, "--set", "shard_size=60")).stderr
    assert all_is_long == [1, 2]
    assert len(numbers("runs")) == 2
    assert "(2 finished already)" in cli(*with_options(TWO_SEEDS, "--set", "shard_size=60")).stderr
    assert all_is_long == [1, 2]


def test_workers_that_cannot_start_leave_the_work_to_this_process(cli, all_is_long, no_ports):
    asked_for = cli(*TWO_SEEDS, "--workers", "2")
    assert asked_for.returncode == 1
    assert "Error: Cannot start workers on this machine: Operation not permitted" in asked_for.stderr
    by_default = cli(*TWO_SEEDS)
    assert by_default.returncode == 0
    assert "Warning: Cannot start workers on this machine: Operation not permitted" in by_default.stderr
    assert len(numbers("runs")) == 2


def test_python_and_one_worker_keep_to_this_process(cli, all_is_long, no_ports, capsys):
    assert "worker" not in cli(*TWO_SEEDS, "--workers", "1").stderr
    bench.run(
        "digits-lt", ["fedavg"], profile="small", attacks=["fgsm"], seeds=[0, 1], overrides={"rounds": 1}
    )
    assert "worker" not in capsys.readouterr().err
    assert all_is_long == []


FORKING = """
    import os, torch
    from bench import Defence

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return open("beside.txt").read()

    class Forking(Defence):
        name = "forking"

        def setup(self, model, server):
            [[word]] = torch.utils.data.DataLoader(Rows(), num_workers=1)
            raise ValueError(f"{word}, {torch.get_num_threads()} thread")
"""


def test_default_workers_do_what_one_process_does(processes, tmp_path, uninterrupted):
    """One test for all of it, because each worker pays for its own imports."""
    write("forking.py", FORKING)
    write("beside.txt", "read in a child")
    command = [*WATCHED, *SEEDS]
    with held(tmp_path, 1) as reached:
        first = processes.bench(*command, cores=2)
        reached(2)
        workers = {pid for _, pid in journal(tmp_path)}
        assert len(workers) == 2 and first.pid not in workers
        os.killpg(first.pid, signal.SIGINT)  # As a terminal does.
        assert first.wait() == 130
    assert first.output.endswith(
        "2 workers of 1 thread each.\nInterrupted. The same command goes on from here.\n"
    )
    processes.bench(*command, cores=2).succeeds()
    assert numbers(tmp_path / "runs") == uninterrupted

    failing = processes.bench(*QUICK, "--plugin", "forking.py", "--method", "forking", *SEEDS, cores=2)
    assert failing.wait() == 1
    assert "2 workers" in failing.output and "Traceback" not in failing.output
    assert "forking.py, line 17" in failing.output
    assert "ValueError: read in a child, 1 thread" in failing.output
