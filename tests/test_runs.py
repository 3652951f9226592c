"""Planning, caching and storing runs, in this process. test_faults.py has what needs other processes."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import numbers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bench import BenchError, Defence
from bench.evaluation.judge import Judge
from bench.federation import Federation
from bench.plugins import unload
from bench.progress import Progress
from bench.runs import cells, cluster, preflight
from bench.runs import launch as launching
from bench.runs.cluster import gpu_variables
from bench.runs.curves import Curves
from bench.runs.plan import plan
from bench.runs.run import Run

SETTINGS = {"rounds": 3, "clients": 2, "batch_size": 64, "train_steps": 1, "test_size": 60, "shard_size": 30}
SETTINGS |= {"track_every": 2, "track_attack": "fgsm"}
OPTIONS = ["run", "--profile", "small", *(f"--set={key}={value}" for key, value in SETTINGS.items())]
COMMAND = [*OPTIONS, "--suite", "digits-lt", "--method", "fedavg", "--attack", "fgsm"]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    unload()


@pytest.fixture
def work(monkeypatch):
    """Counts the rounds trained, the shards attacked and the data sets loaded."""
    counts = SimpleNamespace(rounds=0, shards=0, loads=0)

    def count(owner, name, what):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            # Tracking attacks its own 60 examples at once.
            if what != "shards" or len(arguments[2]) == SETTINGS["shard_size"]:
                setattr(counts, what, getattr(counts, what) + 1)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(Federation, "run_round", "rounds")
    count(Judge, "attack", "shards")
    count(preflight, "load_source", "loads")
    return counts


def launch(method="fedavg", attacks=("fgsm",), plugins=(), runs="runs", tensorboard=False, **overrides):
    outcome = launching.launch(
        suite="digits-lt",
        profile="small",
        methods=[method],
        attacks=attacks,
        plugins=plugins,
        overrides=SETTINGS | overrides,
        runs=Path(runs),
        tensorboard=tensorboard,
    )
    outcome.raise_failures()
    [record] = outcome.records
    return record


def make_run(method="fedavg", attacks=("fgsm",), plugins=(), **overrides):
    options = {"attacks": attacks, "plugins": plugins, "overrides": SETTINGS | overrides}
    return Run(*plan("digits-lt", "small", methods=[method], **options), Path("runs"))


def train_until(run, last_round, on_round=lambda entry: None):
    def stop(entry):
        on_round(entry)
        if entry.round == last_round:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.train(stop)


def write(name, source):
    Path(name).write_text(textwrap.dedent(source))
    return Path(name)


def only(pattern):
    [path] = Path("runs").rglob(pattern)
    return path


def test_the_plan_goes_to_standard_error_and_the_result_to_standard_output(cli):
    result = cli(*COMMAND)
    assert result.returncode == 0
    assert result.stderr.startswith("Plan: 1 run, profile small, on ")
    assert "mlp, 3 rounds, 438 examples on 2 clients; fgsm on 60 test examples" in result.stderr
    assert "Leaderboard" in result.stdout


def test_a_finished_run_is_not_repeated_and_builds_no_model(cli, work, monkeypatch):
    first = cli(*COMMAND)
    monkeypatch.delattr(Run, "model")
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
    shutil.copy(checkpoint / "model.safetensors", only("model.safetensors"))
    assert launch().weights_hash == ours.weights_hash
    assert "model.safetensors is damaged or was replaced" in capsys.readouterr().err
    shutil.copytree(checkpoint, only("checkpoint"), dirs_exist_ok=True)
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
@pytest.mark.parametrize("name", ["round-000003.*", "model.safetensors", "trained.json", "record-*"])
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
    newer = json.dumps({**json.loads(only("record-*").read_text()), "format": 2})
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


def test_a_diverged_loss_is_named(cli):
    result = cli(*COMMAND, "--set", "lr=1e30", "--set", "clip_norm=null")
    assert result.returncode == 1
    assert "Training of fedavg diverged" in result.stderr
    assert "Traceback" in only("error-*.log").read_text()
    assert "Traceback" not in result.stderr


def test_a_plugin_that_exits_fails_alone(cli):
    source = (
        "import sys, bench\nclass Quit(bench.Defence):\n    name = 'quit'\n    def setup(*_): sys.exit(0)"
    )
    result = cli(*OPTIONS, "--method", "quit", *COMMAND[len(OPTIONS) :], "--plugin", write("quit.py", source))
    assert result.returncode == 1
    assert "1 of 2 runs failed" in result.stderr
    assert len(numbers("runs")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "fedcar"], "Did you mean 'fedcart'?"),
        (["--attack", "fgms"], "Did you mean 'fgsm'?"),
        (["--suite", "digit-lt"], "Did you mean 'digits-lt'?"),
        (["--table", "fedcart-mian"], "Did you mean 'fedcart-main'?"),
        (["--table", "fedcart-main"], "Unknown suite of fedcart-main 'digits-lt'"),
        (["--set", "round=3"], "Did you mean 'rounds'?"),
        (["--set", "rounds=0"], "rounds = 0"),
        (["--set", "clients=1000"], "Lower clients"),
        (["--runs", "a-file"], "Cannot create a-file"),
        (["--workers", "0"], "--workers must be between 1 and 256"),
        (["--workers", "1000"], "--workers must be between 1 and 256"),
        (["--workers", "2", "--cluster", "tcp://127.0.0.1:1"], "not both"),
        (["--cluster", ""], "such as tcp://HOST:8786"),
        (["--cluster", "127.0.0.1"], "such as tcp://HOST:8786"),
        (["--cluster", "http://127.0.0.1:8787"], "such as tcp://HOST:8786"),
        (["--cluster", "tcp://127.0.0.1:99999"], "such as tcp://HOST:8786"),
    ],
)
def test_bad_options_are_refused_before_training(cli, work, options, message):
    write("a-file", "")
    result = cli(*COMMAND, *options)
    assert result.returncode == 1
    assert message in result.stderr
    assert not work.rounds


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_a_scheduler_that_is_not_there(cli, monkeypatch, protocol):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{protocol}://127.0.0.1:{closed.getsockname()[1]}"
        assert (
            f"Error: Cannot reach a Dask scheduler at {address}" in cli(*COMMAND, "--cluster", address).stderr
        )


def test_only_the_cluster_options_need_dask(cli, monkeypatch):
    monkeypatch.setattr(launching, "find_spec", lambda name: None)
    for options in (["--workers", "2"], ["--cluster", "tcp://127.0.0.1:1"]):
        assert "pip install '.[cluster]'" in cli(*COMMAND, *options).stderr
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    result = cli(*COMMAND)
    assert result.returncode == 0
    assert "One GPU will be used. Using all 4 needs the [cluster] extra." in result.stderr


def test_a_single_process_imports_no_extra():
    check = (
        "import sys, bench.runs.launch; assert not {'dask', 'distributed', 'tensorboard'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_several_gpus_get_a_worker_each(cli, monkeypatch):
    cli(*COMMAND)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert "on 4 workers" in cli(*COMMAND).stderr


def test_workers_keep_to_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-7a")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in gpu_variables(3, 2)] == ["5", "GPU-7a", "5"]
    assert gpu_variables(2, 0) == [{}, {}]


@given(st.integers(1, 64), st.integers(1, 16))
def test_gpus_are_shared_evenly(workers, gpus):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        cards = [each["CUDA_VISIBLE_DEVICES"] for each in gpu_variables(workers, gpus)]
    loads = [cards.count(str(card)) for card in range(gpus)]
    assert sum(loads) == workers
    assert max(loads) - min(loads) <= 1


def test_workers_refuse_a_class_from_a_script():
    typed = type("Typed", (Defence,), {"name": "typed", "__module__": "__main__"})
    with pytest.raises(BenchError, match="Put it in a file of its own"):
        launching.launch(suite="digits-lt", profile="small", methods=["typed"], plugins=[typed], workers=2)


@pytest.fixture
def table(monkeypatch):
    """Makes `--table` give these cells: (method, overrides, attacks[, suite])."""

    def use(*rows):
        listed = [
            SimpleNamespace(
                method=method, overrides=overrides, attacks=attacks, suite=[*suite, "digits-lt"][0]
            )
            for method, overrides, attacks, *suite in rows
        ]
        monkeypatch.setattr(cells, "load_table", lambda name: SimpleNamespace(cells=lambda profile: listed))

    return use


def run_table(**options):
    return launching.launch(
        table="any", profile="small", overrides=SETTINGS, progress=Progress(True), **options
    )


def test_cells_that_share_a_training_or_a_record_are_merged(table, work, capsys):
    table(
        ("fedavg", {}, ("fgsm",)),
        ("fedavg", {"attack_eps": 0.01}, ("fgsm",)),
        ("fat", {"rho": 10}, ("fgsm",)),
        ("fedavg", {"rho": 20}, ("pgd-2", "fgsm")),
    )
    records = run_table().records
    assert [(each.method, list(each.evaluation.attacks)) for each in records] == [
        ("fedavg", ["fgsm", "pgd-2"]),
        ("fedavg", ["fgsm"]),
        ("fat", ["fgsm"]),
    ]
    assert (work.loads, work.rounds, work.shards) == (1, 2 * 3, 4 * 2)
    assert capsys.readouterr().err.startswith("Plan: 3 runs from 2 trainings")


def test_a_shared_training_fails_once_for_all_its_cells(table, work):
    diverging = {"lr": 1e30, "clip_norm": "null"}
    table(("fedavg", diverging, ("fgsm",)), ("fedavg", {**diverging, "attack_eps": 0.01}, ("fgsm",)))
    failures = run_table().failures
    assert len({failure.log for failure in failures}) == 2
    assert work.rounds == 1


def test_a_table_with_missing_data_says_so_before_training(table, work, tmp_path):
    for name in ("lost", "gone"):
        write(f"{name}.toml", f"extends = 'digits-lt'\ndata = '{tmp_path / name}.npz'")
    table(("fedavg", {}, ("fgsm",)), ("fedavg", {}, (), "lost.toml"), ("fat", {}, (), "gone.toml"))
    with pytest.raises(
        BenchError, match=r"(?s)Nothing was started.*lost\.npz.*gone\.npz.*add --suite digits-lt\."
    ):
        run_table()
    assert not work.rounds
    assert not Path("runs").exists()
    assert len(run_table(suite="digits-lt").records) == 1


def test_options_apply_to_a_tables_cells():
    jobs = cells.plan_table(
        "fedcart-imbalance", "small", seeds=[2, 1], attacks=["cw"], overrides={"iota": 3, "rounds": 7}
    )
    assert [job.seed for job in jobs] == 6 * [2] + 6 * [1]
    assert {(job.attacks, job.settings.rounds) for job in jobs} == {(("cw",), 7)}
    assert {(job.method, job.hyperparameters.get("iota")) for job in jobs} == {
        ("calfat", None),
        ("fedcart", 3),
    }
    with pytest.raises(BenchError, match="Did you mean 'rounds'"):
        cells.plan_table("fedcart-imbalance", "small", overrides={"round": 7})


def test_an_option_beats_a_cells_own_value():
    jobs = cells.plan_table("fedcart-ablation", "small", overrides={"align": True})
    assert {job.hyperparameters["align"] for job in jobs} == {True}


def test_a_method_selects_its_cells_or_joins_the_table():
    jobs = cells.plan_table("fedcart-imbalance", "small", methods=["calfat", "sfat"])
    assert [(job.method, job.settings.rho) for job in jobs] == [
        (method, rho) for method in ("calfat", "sfat") for rho in (10, 50, 100)
    ]
    assert len(cells.plan_table("fedcart-ablation", "small", methods=["sfat"])) == 1


def test_progress_logs_the_time_left_away_from_a_terminal(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("bench.progress.time", SimpleNamespace(monotonic=lambda: clock.now))
    with Progress(visible=True).task("[red]training", 10, completed=4) as advance:
        for clock.now in (20, 40, 60):
            advance(1)
    assert capsys.readouterr().err == "  [red]training: 6/10, 0:01:20 left\n"
