import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("repeatable")

# Test processes run side by side, and results repeat exactly only with equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if os.environ.get("BENCH_DATA"):
    os.environ["BENCH_DATA"] = str(Path(os.environ["BENCH_DATA"]).resolve())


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
    from bench.cli import main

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
