"""How benchmarks/gpu.py goes on from call to call, and from machine to machine. Its steps are made up here."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest

MIB = 2**20


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.chdir(tmp_path)
    return import_module("gpu")


@pytest.fixture
def call(gpu, monkeypatch):
    def call(steps, *arguments):
        monkeypatch.setattr(gpu, "make_steps", lambda work, rehearse: steps)
        monkeypatch.setattr(sys, "argv", ["gpu.py", "--rehearse", *arguments])
        return gpu.main()

    return call


def step(gpu, name, code="", **options):
    """A step that adds its name to the file `ran` in the work folder, and then runs `code`."""
    return gpu.Step(
        name, {name: ["-S", "-c", f"print({name!r}, file=open('ran', 'a'), flush=True)\n{code}"]}, **options
    )


def trained(work, method, size):
    folder = Path(work, "runs/cifar10-lt", method, "checkpoint")
    folder.mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(os.urandom(size))
    (folder / "trained.json").write_text('{"weights_file": "model.safetensors"}')
    return folder.relative_to(work) / "model.safetensors"


def statuses(folder):
    return json.loads(Path(folder, "report.json").read_text())["status"]


def test_a_failed_step_stops_no_other_and_runs_again_only_by_name(gpu, call):
    steps = [step(gpu, "first", "exit(1)", limit=60), step(gpu, "second")]
    options = ("--work=work", "--out=out")
    assert call(steps, *options) == call(steps, *options) == call(steps, "first", *options) == 1
    assert Path("work/ran").read_text().split() == ["first", "second", "first"]
    assert statuses("out") == {"first": "failed", "second": "done"}


def test_a_step_that_outlasts_the_call_goes_on_in_the_next(gpu, call):
    options = ("--work=work", "--out=out")
    endless = step(gpu, "train", "import time; time.sleep(600)")
    assert call([endless, step(gpu, "aa")], *options, "--seconds=0.5") == gpu.RUN_AGAIN
    assert statuses("out") == {"train": "unfinished"}
    assert call([step(gpu, "train"), step(gpu, "aa")], *options) == 0
    assert statuses("out") == {"train": "done", "aa": "done"}


def test_weights_come_back_over_several_calls_and_a_fresh_machine_goes_on(gpu, call):
    weights = [trained("old", method, 17 * MIB) for method in ("calfat", "fedcart")]
    steps = [step(gpu, "train")]
    options = ("--work=old", "--out=out", "--max-mib=20")
    assert call(steps, *options) == gpu.RUN_AGAIN
    sizes = [path.stat().st_size for path in Path("out").iterdir()]
    assert max(sizes) <= 16 * MIB < sum(sizes) <= 20 * MIB

    more = [*steps, step(gpu, "aa", needs_weights=True)]
    call(more, "--restore=out", "--work=early", "--out=early-out")
    assert statuses("early-out")["aa"] == "without weights"
    assert not Path("early/ran").exists()

    assert call(steps, *options) == 0
    assert call(more, "--restore=out", "--work=new", "--out=new-out") == 0
    assert Path("new/ran").read_text().split() == ["aa"]
    for path in weights:
        assert ("new" / path).read_bytes() == ("old" / path).read_bytes()
    assert not list(Path("new-out").glob("weights-*")), "they were handed back before"

    Path("out/weights-001.001").unlink()
    with pytest.raises(SystemExit, match="missing or damaged"):
        call(more, "--restore=out", "--work=third")
