"""After any fault, the same command ends with the numbers of an uninterrupted run."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress

import pytest
from processes import (
    CLUSTERED,
    IN_EVALUATION,
    IN_TRAINING,
    SEEDS,
    STEPS,
    WATCHED,
    cluster,
    held,
    leftovers,
    numbers,
    steps,
    until,
)


@pytest.mark.parametrize("step", [IN_TRAINING, IN_EVALUATION])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_command_repeats_only_the_step_it_was_in(processes, tmp_path, expected, step, how):
    with held(tmp_path, step) as reached:
        command = processes.bench(*WATCHED)
        reached()
        os.kill(command.pid, how)
        status = command.wait()
    if how == signal.SIGINT:
        assert status == 130
        assert command.output.endswith("\nInterrupted. The same command goes on from here.\n")
        assert "Traceback" not in command.output
    processes.bench(*WATCHED).succeeds()
    assert numbers(tmp_path / "runs") == expected
    assert len(steps(tmp_path)) == STEPS + 1
    assert not leftovers(tmp_path / "runs")


def test_kills_at_random_moments(processes, tmp_path, expected):
    """Set BENCH_KILLS for more of them, and pass -s to see where they fell."""
    rng, runs, landed = random.Random(0), tmp_path / "runs", Counter()
    started = time.monotonic()
    processes.bench(*WATCHED).succeeds()
    duration = time.monotonic() - started
    while landed.total() < int(os.environ.get("BENCH_KILLS", 4)):
        shutil.rmtree(runs)
        command = processes.bench(*WATCHED)
        time.sleep(rng.uniform(0, duration))
        if command.kill() == -signal.SIGKILL:
            marks = {"record-*": "recorded", "trained.json": "evaluating", "round-*": "training"}
            landed[next((phase for mark, phase in marks.items() if any(runs.rglob(mark))), "starting")] += 1
        assert "Warning" not in processes.bench(*WATCHED).succeeds()
        assert numbers(runs) == expected
        assert not leftovers(runs)
    print(dict(landed))


@CLUSTERED
def test_a_truncated_checkpoint_is_named_and_costs_one_round(processes, tmp_path, expected, on_cluster):
    with held(tmp_path, IN_TRAINING) as reached:
        command = processes.bench(*WATCHED)
        reached()
        command.kill()
    newest = max(tmp_path.rglob("round-*"))
    os.truncate(newest, newest.stat().st_size // 2)
    output = processes.bench(*WATCHED, *(cluster(processes)[0] if on_cluster else [])).succeeds()
    assert f"{newest.name} is damaged" in output
    assert steps(tmp_path)[:6] == [f"round-{number}" for number in (1, 2, 3, 2, 3, 4)]
    assert numbers(tmp_path / "runs") == expected


@pytest.fixture
def small_disk(tmp_path):
    runs = tmp_path / "runs"
    runs.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", runs]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not permitted")
    yield runs
    subprocess.run(["umount", "--lazy", runs], check=True)


@CLUSTERED
@pytest.mark.parametrize("step", [IN_TRAINING, IN_EVALUATION])
def test_a_full_disk(small_disk, processes, tmp_path, expected, step, on_cluster):
    options = cluster(processes)[0] if on_cluster else []
    with held(tmp_path, step) as reached:
        command = processes.bench(*WATCHED, *options)
        reached()
        with suppress(OSError):
            (small_disk / "filler").write_bytes(bytes(2 << 20))
    assert command.wait() == 1
    assert "No space left on device" in command.output
    assert "Traceback" not in command.output
    (small_disk / "filler").unlink()
    processes.bench(*WATCHED, *options).succeeds()
    assert numbers(small_disk) == expected
    assert steps(tmp_path).count("round-2") == 1


def test_a_quota_on_file_size(processes, tmp_path, expected):
    command = processes.bench(*WATCHED, file_limit=10_000)
    assert command.wait() == 1
    assert "round-000001.safetensors: File too large" in command.output
    processes.bench(*WATCHED).succeeds()
    assert numbers(tmp_path / "runs") == expected
    assert not leftovers(tmp_path / "runs")


@pytest.mark.parametrize("clusters", [0, 1, 2])
def test_two_commands_share_the_work(processes, tmp_path, uninterrupted, clusters):
    options = [cluster(processes, workers=1)[0] if index < clusters else [] for index in range(2)]
    with held(tmp_path, 1) as reached:
        commands = [processes.bench(*WATCHED, *SEEDS, *each) for each in options]
        reached(2)
    outputs = [command.succeeds() for command in commands]
    assert any("is being run by another command" in output for output in outputs)
    assert numbers(tmp_path / "runs") == uninterrupted
    assert len(steps(tmp_path)) == 3 * STEPS
    assert not leftovers(tmp_path / "runs")


def test_a_waiting_command_takes_over_from_a_killed_one(processes, tmp_path, expected):
    with held(tmp_path, IN_TRAINING) as reached:
        first = processes.bench(*WATCHED)
        reached()
        second = processes.bench(*WATCHED)
        until(lambda: "will wait" in second.output)
        first.kill()
    second.succeeds()
    assert numbers(tmp_path / "runs") == expected


def test_reports_during_a_run(processes, tmp_path, cli):
    with held(tmp_path, STEPS + IN_EVALUATION) as reached:
        processes.bench(*WATCHED, *SEEDS)
        reached()
        report = cli("report", "--format", "json")
    assert report.returncode == 0
    assert [row["seeds"] for row in json.loads(report.stdout)] == [[0]]
