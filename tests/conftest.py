import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from processes import SEEDS, STEPS, WATCHED, Processes, numbers, steps
from short_runs import SETTINGS

from bench.evaluation.judge import Judge
from bench.images.modality import Images
from bench.plugins.files import unload
from bench.training.federation import Federation
from bench.training.miniature import in_miniature

settings.register_profile("repeatable", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("repeatable")

# Test processes run side by side, and results repeat exactly only with equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if os.environ.get("BENCH_DATA"):
    os.environ["BENCH_DATA"] = str(Path(os.environ["BENCH_DATA"]).resolve())


def pytest_collection_modifyitems(config, items):
    needing_a_gpu = [item for item in items if item.get_closest_marker("cuda")]
    if needing_a_gpu and not torch.cuda.is_available():
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]
        config.hook.pytest_deselected(items=needing_a_gpu)


def pytest_terminal_summary(terminalreporter):
    # It gives no count, since under xdist this process collects nothing.
    if not torch.cuda.is_available():
        terminalreporter.write_line("No GPU: any tests marked `cuda` were deselected.", yellow=True)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.environ["BENCH_CACHE"] = str(folder / "bench")
    os.environ["HF_DATASETS_CACHE"] = str(folder / "datasets")


@pytest.fixture
def real_data():
    """`real_data("cifar10")` skips the test unless BENCH_DATA holds that data set."""

    def require(name):
        folder = Path(os.environ.get("BENCH_DATA", "/nonexistent"), name)
        if not folder.is_dir():
            pytest.skip(f"BENCH_DATA has no {name}")
        return folder

    return require


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs `bench ARGS` in this process, in a scratch folder, and returns a CompletedProcess."""
    from bench.cli.app import main

    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code or 0
        if isinstance(code, str):
            code, err = 1, f"{err}{code}\n"
        return subprocess.CompletedProcess(arguments, code, out, err)

    return call


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty working folder, whose plug-ins are forgotten afterwards."""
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
            if what != "shards" or len(arguments[2].examples) == SETTINGS["shard_size"]:
                setattr(counts, what, getattr(counts, what) + (not in_miniature()))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(Federation, "run_round", "rounds")
    count(Judge, "perturbed", "shards")
    count(Images, "load_source", "loads")
    return counts


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """The records of one process for three seeds."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    with Processes(folder) as processes:
        processes.bench(*WATCHED, *SEEDS).succeeds()
    assert len(steps(folder)) == 3 * STEPS
    records = numbers(folder / "runs")
    assert len({record["weights_hash"] for record in records.values()}) == 3
    return records


@pytest.fixture
def expected(uninterrupted):
    return {name: record for name, record in uninterrupted.items() if record["seed"] == 0}


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes
