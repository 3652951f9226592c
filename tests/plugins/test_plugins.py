"""Plug-ins as a user meets them: a file, a class, and an installed package."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from torch.nn.functional import cross_entropy

import bench

EXAMPLE = Path(__file__).parents[2] / "examples/my_defence.py"
RUN = ("run", "--suite", "digits-lt", "--profile", "smoke", "--attack", "fgsm", "--set", "eps=0.5")
MINE = (*RUN, "--plugin", "mine.py", "--method", "my-defence")


def records():
    paths = sorted(Path("runs").rglob("record-*.json"), key=lambda path: path.stat().st_mtime_ns)
    return [json.loads(path.read_text()) for path in paths]


def test_the_example_runs_takes_fields_and_is_trained_again_only_when_its_code_changes(cli):
    assert len(EXAMPLE.read_text().splitlines()) < 30
    Path("mine.py").write_text(source := EXAMPLE.read_text())
    done = cli(*MINE)
    assert done.returncode == 0 and "my-defence" in done.stdout, done.stderr

    Path("mine.py").write_text(f"# A comment.\n{source}")
    assert cli(*MINE).returncode == 0 and len(records()) == 1
    Path("mine.py").write_text(source.replace("+ self.shift", "- self.shift"))
    assert cli(*MINE).returncode == 0
    Path("mine.py").write_text(source)
    assert cli(*MINE, "--set", "shift=-1").returncode == 0

    first, edited, negated = records()
    assert first["weights_hash"] != edited["weights_hash"] == negated["weights_hash"]
    assert negated["hyperparameters"] == {"smoothing": 0.1, "shift": -1.0}
    assert "Did you mean 'smoothing'" in cli(*MINE, "--set", "smothing=0").stderr
    assert "smoothing = 2" in cli(*MINE, "--set", "smoothing=2").stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("client.log_counts", "client.log_count"),
        ("from torch import", "from torhc import"),
        ("= 1.0", "= (1.0"),
    ],
)
def test_an_error_shows_the_user_s_own_line(cli, old, new):
    Path("mine.py").write_text(source := EXAMPLE.read_text().replace(old, new))
    number, line = next((n, line) for n, line in enumerate(source.splitlines(), 1) if new in line)
    done = cli(*MINE)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"mine.py, line {number}" in done.stderr and line.strip() in done.stderr


def test_classes_go_straight_into_the_python_api(cli):
    @dataclass
    class Scaled(bench.Defence):
        name = "scaled"
        scale: float = 2.0

        def loss(self, model, batch, client):
            return self.scale * cross_entropy(model(batch.x), batch.y)

    class Stay(bench.Attack):
        name = "stay"

        def propose(self, target, batch):
            return batch.x

    overrides = {"scale": 1, "eps": 0}
    ours, fedavg = bench.run(
        "digits-lt", [Scaled, "fedavg"], profile="smoke", attacks=[Stay], overrides=overrides
    )
    assert ours.weights_hash == fedavg.weights_hash and ours.scores["stay"] == ours.scores["natural"]
    for rows in (bench.results([ours, fedavg]), bench.results("runs")):
        assert {row["method"]: row["natural"] for row in rows} == dict.fromkeys(
            ["scaled", "fedavg"], ours.scores["natural"]
        )
    assert "scaled" in bench.render(format="markdown")
    with pytest.raises(bench.BenchError, match="overrides"):
        bench.run("digits-lt", [Scaled(scale=3)], profile="smoke")


PROJECT = """
[project]
name = "lab-plugins"
version = "1"
[project.entry-points]
"fedrobustbench.defences" = { mine = "lab_plugins:MyDefence" }
"fedrobustbench.attacks" = { mine = "lab_plugins" }
"fedrobustbench.models" = { lab-net = "lab_plugins:net" }
"""
MORE = """
import bench, torch

class Darken(bench.Attack):
    name = "darken"

    def propose(self, target, batch):
        return batch.x - 1

def net(num_classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, num_classes))
"""


def test_an_installed_package_registers_a_defence_an_attack_and_a_model(cli, tmp_path):
    Path("package").mkdir()
    Path("package/pyproject.toml").write_text(PROJECT)
    Path("package/lab_plugins.py").write_text(EXAMPLE.read_text() + MORE)
    install = [
        "install",
        "-q",
        "--no-index",
        "--no-build-isolation",
        "--no-deps",
        "--target",
        "site",
        "./package",
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)

    options = ["--method", "my-defence", "--attack", "darken", "--set", "model=lab-net"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-m", "bench", *RUN, *options], env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    (record,) = records()
    assert record["model"]["parameters"] == 650 and "darken" in record["scores"]
