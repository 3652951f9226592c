"""Every example in the released documentation still works, with no network and no data set."""

import importlib.util
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import typer.main

from bench.cli.app import app
from bench.runs import launch
from bench.tables import table

ROOT = Path(__file__).parents[2]
RELEASED = (Path(__file__).parent / "examples/0.1.0.txt").read_text(encoding="utf-8")
SMOKE = ("--profile", "smoke")


def blocks(language, page=""):
    text = RELEASED.partition(f"## {page}\n")[2].partition("\n## ")[0] if page else RELEASED
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(*subcommands):
    lines = "".join(blocks("sh")).splitlines()
    distinct = dict.fromkeys(tuple(shlex.split(line, comments=True)[1:]) for line in lines)
    return [words for words in distinct if not subcommands or words[0] in subcommands]


def succeeds(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def _user_s_folder(scratch, monkeypatch):
    def refuse(*arguments, **_):
        raise AssertionError(f"An example reached for the network: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.delenv("BENCH_DATA", raising=False)
    Path("examples").mkdir()
    shutil.copy(ROOT / "examples/fedbalm.py", "examples")
    for name in ("mine.py", "my_defence.py", "examples/my_defence.py"):
        Path(name).write_text(blocks("python", "docs/plugins.md")[0])
    Path("model.py").write_text(blocks("python", "docs/own-data.md")[0])
    Path("clinic.toml").write_text(blocks("toml", "docs/own-data.md")[0])
    x = np.random.default_rng(0).random((30, 3, 5, 5))
    np.savez("scans.npz", x=x, y=np.arange(30) % 2, site=np.arange(30) % 3)


@pytest.fixture
def plan_of(cli, monkeypatch):
    """The jobs of a `bench run`, which stops before it loads data or reaches a worker."""

    class PlannedError(Exception):
        pass

    def stop(jobs, *_):
        raise PlannedError(jobs)

    def jobs_of(*words):
        with pytest.raises(PlannedError) as planned:
            pytest.fail(cli(*words).stderr)
        return planned.value.args[0]

    monkeypatch.setattr(launch, "preflight", stop)
    return jobs_of


@pytest.mark.parametrize("words", commands(), ids=" ".join)
def test_every_command_s_options_are_accepted(words):
    typer.main.get_command(app).commands[words[0]].make_context(words[0], list(words[1:]))


@pytest.mark.parametrize("words", commands("run"), ids=" ".join)
def test_every_run_is_planned(cli, plan_of, words):
    if "textattack:deepwordbug" in words and not importlib.util.find_spec("textattack"):
        assert "[textattack]" in cli(*words).stderr
        return
    # Without a profile, the command would ask the cluster for its hardware.
    jobs = plan_of(*words, *(("--profile", "paper") if "--cluster" in words else ()))
    assert jobs
    if "--method" in words:
        assert {job.method for job in jobs} == {words[words.index("--method") + 1]}


def test_the_slurm_script_s_command_is_planned(plan_of):
    (script,) = blocks("python", "docs/cluster.md")
    options = re.findall(r'"(.*?)"', re.search(r" options = \[(.*)\]", script)[1])
    assert plan_of("run", *options, "tls://127.0.0.1:8786")


def test_the_runs_that_need_no_download_and_then_every_report(cli):
    for words in commands("run"):
        if {"digits-lt", "clinic.toml"} & set(words):
            assert "Worst case" in succeeds(cli(*words, *SMOKE, "--attack", "fgsm"))
    assert list(Path("runs").rglob("events.out.tfevents.*"))
    shutil.copy(ROOT / "leaderboards/cifar10-lt/fat-small-seed0.json", "runs")
    for words in commands("report", "list"):
        assert succeeds(cli(*words))
    assert Path("site/index.html").exists()
    assert Path("figures/fedcart-imbalance.png").exists()


def test_the_python_api(capsys):
    names = {"__name__": "__main__"}
    for block in blocks("python", "docs/api.md"):
        exec(block, names)
    result = names["result"]
    assert 0.8 < result.natural > result.curve[0.05] > result.worst_case
    assert names["records"][0].hyperparameters == {"weight": 0.8}
    assert re.search(r"^mixed 0\.\d+ 0\.\d+$", capsys.readouterr().out, re.MULTILINE)


def test_eval_on_two_images_in_place_of_cifar(cli):
    (source,) = blocks("python", "docs/eval.md")
    Path("model.py").write_text(source)
    names = {}
    exec(source, names)
    model = names["build"]()
    # It is wrong on every image, which leaves the attacks little to do.
    model[1].fc.bias.data[0] = 100
    torch.save(model.state_dict(), "final.pt")
    np.savez("two.npz", x=np.random.default_rng(0).random((2, 3, 32, 32)), y=[1, 9])
    for words in commands("eval"):
        assert "8/255" in succeeds(cli(*["two.npz" if word == "cifar10" else word for word in words]))


def test_the_suite_file(plan_of):
    Path("twenty.toml").write_text(blocks("toml", "docs/suites.md")[0])
    jobs = plan_of("run", "--suite", "twenty.toml", "--profile", "small")
    assert len(jobs) == 6
    assert {(job.settings.clients, job.settings.rounds) for job in jobs} == {(20, 60)}
    assert {job.settings.lr for job in jobs if job.method == "calfat"} == {0.01}


def test_the_table_file(cli, monkeypatch):
    shutil.copytree(table._FOLDER, "tables")
    Path("tables/fedcart-released.toml").write_text(blocks("toml", "docs/tables.md")[0], encoding="utf-8")
    monkeypatch.setattr(table, "_FOLDER", Path("tables"))
    assert "30.58" in succeeds(cli("report", "--table", "fedcart-released"))


def test_the_entry_points_and_the_attack():
    defence, attack = blocks("python", "docs/plugins.md")
    Path("my_package").mkdir()
    Path("my_package/defences.py").write_text(defence)
    Path("my_package/attacks.py").write_text(attack)
    shutil.copy("model.py", "my_package/models.py")
    lines = []
    for group, points in tomllib.loads(blocks("toml", "docs/plugins.md")[0])["project"][
        "entry-points"
    ].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    Path("my_package-1.dist-info").mkdir()
    Path("my_package-1.dist-info/METADATA").write_text("Name: my-package\nVersion: 1\n")
    Path("my_package-1.dist-info/entry_points.txt").write_text("\n".join(lines))
    options = ["--method", "my-defence", "--attack", "bim-3", "--set", "model=my-net", *SMOKE]
    # A process reads the entry points once.
    command = [sys.executable, "-m", "bench", "run", "--suite", "clinic.toml", *options]
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", env=os.environ | {"PYTHONPATH": "."}
    )
    assert "bim-3" in succeeds(done)


def test_peft_loads_a_checkpoint(cli):
    from text_models import make_network, make_tokenizer

    base = "sentence-transformers/all-MiniLM-L6-v2"  # A folder of this name stands in for the Hub.
    make_network("bert").base_model.save_pretrained(base)
    make_tokenizer(ends=True).save_pretrained(base)
    words = ("good", "bad", "film", "plot")
    rows = [f"{words[i % 4]}{' the' * (i // 4)},{words[i % 4]}" for i in range(48)]
    Path("news.csv").write_text("\n".join(["text,label", *rows]))
    changes = [f"model={base}", "data=news.csv", "clients=2", "rounds=1", "test_size=4"]
    options = [word for change in changes for word in ("--set", change)]
    succeeds(cli("run", "--suite", "agnews", "--method", "fedavg", "--attack", "fgsm", *SMOKE, *options))
    (run,) = Path("runs/agnews").iterdir()
    run.rename("runs/agnews/RUN")
    names = {}
    exec(blocks("python", "docs/text.md")[0], names)
    assert names["model"](input_ids=torch.tensor([[0, 4, 2]])).logits.shape == (1, 4)
