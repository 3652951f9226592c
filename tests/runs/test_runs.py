"""Caching, storing and resuming runs, in this process. test_faults.py has what needs other processes."""

import json
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from processes import numbers
from short_runs import COMMAND, launch, make_run, only, train_until, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bench
from bench import Defence
from bench._util.progress import Progress
from bench.runs.curves import Curves
from bench.runs.run import Run

pytestmark = pytest.mark.usefixtures("scratch")


def test_the_plan_goes_to_standard_error_and_the_result_to_standard_output(cli):
    result = cli(*COMMAND)
    assert result.returncode == 0
    assert result.stderr.startswith("Plan: 1 run, profile small, on ")
    assert "mlp, 3 rounds, 438 examples on 2 clients; fgsm on 60 test examples" in result.stderr
    assert "Leaderboard" in result.stdout


def test_a_finished_run_is_not_repeated_and_builds_no_model(cli, work, monkeypatch):
    first = cli(*COMMAND)
    monkeypatch.delattr(Run, "build_model")
    again = cli(*COMMAND)
    assert (work.rounds, work.shards) == (3, 2)
    assert (again.returncode, again.stdout) == (0, first.stdout)
    assert "1 finished already" in again.stderr
    assert cli(*COMMAND, "--workers", "2").stdout == first.stdout


def test_a_new_attack_neither_retrains_nor_repeats_the_old_one(work):
    launch()
    launch(attacks=["pgd-2"])
    assert (work.rounds, work.shards) == (3, 4)
    launch(attacks=["fgsm", "pgd-2"], runs="at-once")
    assert numbers("runs") == numbers("at-once")


def test_another_radius_is_never_served_from_an_older_result(work):
    usual, weaker = launch(), launch(attack_eps=0.01)
    assert work.rounds == 3
    assert weaker.scores["fgsm"] > usual.scores["fgsm"]
    assert launch("fat", eps=0.01).weights_hash != launch("fat").weights_hash


def test_an_edited_defence_is_trained_again_but_not_for_a_comment(work):
    source = """
        from bench import Defence
        from factor import FACTOR
        class Mine(Defence):
            name = "mine"
            def loss(self, model, batch, client):
                return FACTOR * super().loss(model, batch, client)
    """
    write("factor.py", "FACTOR = 1")
    first = launch("mine", plugins=[write("mine.py", source)])
    assert launch("mine", plugins=[write("mine.py", source + "    # A comment.")]).created == first.created
    assert work.rounds == 3
    write("factor.py", "FACTOR = 2")
    assert launch("mine", plugins=[Path("mine.py")]).weights_hash != first.weights_hash


SHIFT = """
    from bench import Attack
    class Shift(Attack):
        name = "shift"
        def propose(self, target, batch):
            return {}
"""
HARMLESS, HARMFUL = "batch.x", "target.ascend(batch, __import__('bench').margin, steps=3)"


def test_an_edited_attack_runs_again_even_if_the_edit_came_during_training(work):
    plugins = [write("shift.py", SHIFT.format(HARMLESS))]
    run = make_run(attacks=["shift"], plugins=plugins)
    before = run.finish(run.train(lambda entry: write("shift.py", SHIFT.format(HARMFUL))))
    after = launch(attacks=["shift"], plugins=plugins)
    assert before.scores["shift"] == before.scores["natural"] > after.scores["shift"]
    assert work.rounds == 3


def test_other_weights_at_the_same_path_are_never_served_an_older_result(capsys):
    ours, theirs = launch(), launch(lr=0.2, runs="other")
    [checkpoint] = Path("other").rglob("checkpoint")
    shutil.copy(checkpoint / "model.safetensors", only("checkpoint/model.safetensors"))
    assert launch().weights_hash == ours.weights_hash
    assert "model.safetensors is damaged or was replaced" in capsys.readouterr().err
    for name in ("checkpoint", "best"):
        shutil.copytree(checkpoint.with_name(name), only(name), dirs_exist_ok=True)
    again = launch()
    assert again.weights_hash == theirs.weights_hash
    assert again.scores == theirs.scores != ours.scores


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": flip_last_byte,
    "pickle": lambda path: path.write_bytes(pickle.dumps(Payload())),
    "torch-pickle": lambda path: torch.save(Payload(), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name",
    ["round-000003.*", "checkpoint/model.safetensors", "best/model.safetensors", "trained.json", "record-*"],
)
def test_a_damaged_file_is_named_made_again_and_never_executed(name, damage, capsys):
    launch()
    expected, path = numbers("runs"), only(name)
    if name.startswith("round"):
        shutil.rmtree(only("checkpoint"))
    DAMAGE[damage](path)
    launch()
    assert capsys.readouterr().err.count(path.name) == 1
    assert numbers("runs") == expected
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("old", "new"), [(b"history", b"hist0ry"), (b"loss", b"l0ss"), (b'[\\"weights', b'[\\"we1ghts')]
)
def test_a_damaged_header_of_a_state_is_named(old, new, capsys, work):
    train_until(make_run(), 2)
    path = only("round-000002.*")
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    launch()
    assert f"{path.name} is damaged" in capsys.readouterr().err
    assert work.rounds == 4


def test_a_record_of_a_newer_version_is_left_alone(cli):
    cli(*COMMAND)
    newer = json.dumps({**json.loads(only("record-*").read_text()), "format": 3})
    only("record-*").write_text(newer)
    assert "Upgrade fedrobustbench" in cli(*COMMAND).stderr
    assert only("record-*").read_text() == newer


def test_old_states_are_pruned():
    run, kept = make_run(rounds=6), []
    run.train(lambda entry: kept.append(len(list(run.store.folder.glob("round-*")))))
    assert kept == [1, 2, 2, 2, 2, 2]
    assert only("round-*").name == "round-000006.safetensors"


def test_a_record_spares_the_shards_of_an_attack_that_is_under_way(work):
    run = make_run(attacks=["pgd-2"])
    with run.evaluator(run.train()) as evaluator:
        evaluator.shard("pgd-2", run.attacks["pgd-2"], 0)
    launch(attacks=["fgsm"])
    launch(attacks=["pgd-2"])
    assert work.shards == 4
    assert not list(only("shards").iterdir())


class Entangled(Defence):
    """Its server's tensors share memory and are transposed, which a saved state does not keep."""

    name = "entangled"

    def aggregate(self, updates, server):
        if server.state:
            server.state["first"].mul_(2)
        super().aggregate(updates, server)
        if server.state:
            server.weights["head.bias"] += server.state["second"].sum()
        values = torch.randn(300, 200).T / 100
        server.state = {"first": values, "second": values}

    def deploy(self, server):
        return {name: each + torch.randn_like(each) / 100 for name, each in server.weights.items()}


@pytest.mark.parametrize("last_round", [1, 2, 3])
def test_a_resumed_run_is_exact_whatever_the_server_keeps(last_round):
    launch("entangled", plugins=[Entangled], runs="whole")
    train_until(make_run("entangled", plugins=[Entangled]), last_round)
    launch("entangled", plugins=[Entangled])
    assert numbers("runs") == numbers("whole")


def curves():
    events = EventAccumulator(str(only("tensorboard"))).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


@pytest.mark.parametrize("before", ["nothing", "streamed", "unstreamed", "finished"])
def test_tensorboard_has_each_round_once(before):
    run = make_run()
    if before == "streamed":
        train_until(run, 2, Curves(run.store.folder))
        assert [step for step, _ in curves()["train/loss"]] == [1, 2]
    elif before == "unstreamed":
        train_until(run, 2)
    elif before == "finished":
        launch()
    history = launch(tensorboard=True).history
    assert curves()["train/loss"] == [(each.round, pytest.approx(each.loss)) for each in history]
    assert curves()["accuracy/robust"] == [(each.round, pytest.approx(each.robust)) for each in history[1:]]


def test_progress_logs_the_time_left_away_from_a_terminal(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("bench._util.progress.time", SimpleNamespace(monotonic=lambda: clock.now))
    with Progress(visible=True).task("[red]training", 10, completed=4) as advance:
        for clock.now in (20, 40, 60):
            advance(1)
    assert capsys.readouterr().err == "  [red]training: 6/10, 0:01:20 left\n"


def test_python_has_the_commands_curves_and_refuses_records_for_a_folder():
    records = bench.run("digits-lt", "fedavg", attacks="fgsm", profile="smoke", tensorboard=True)
    assert len(curves()["train/loss"]) == 2
    assert "fedavg" in bench.render(shipped=False)
    with pytest.raises(bench.BenchError, match="takes the folder"):
        bench.render(records)
