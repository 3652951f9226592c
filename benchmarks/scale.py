"""How runs scale: python benchmarks/scale.py [clients] [data] [disk] [workers]"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tabulate import tabulate

Row = tuple[str, str, str, float, str]

SUITE = """
data = "images.npz"
model = "{model}"
eps = "8/255"
rounds = 2
partition = "iid"
lr = 0.01
batch_size = 32
train_steps = 1
attacks = ["pgd-5"]
"""
WIDE = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, 512), nn.ReLU(), nn.Linear(512, 10))
"""
TABLE = [
    "--suite",
    "digits-lt",
    "--profile",
    "small",
    "--seed",
    "0",
    "--seed",
    "1",
    "--seed",
    "2",
    "--seed",
    "3",
]


def write_suite(folder: Path, examples: int, model: str) -> str:
    """Noisy patterns of CIFAR's shape. `wide.py` has 6 MB of weights, so a copy per client would show."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    patterns, labels = 192 * rng.integers(2, size=(10, 3, 32, 32), dtype=np.uint8), np.arange(examples) % 10
    images = patterns[labels] + rng.integers(64, size=(examples, 3, 32, 32), dtype=np.uint8)
    np.savez(folder / "images.npz", x=images, y=labels)
    (folder / "wide.py").write_text(WIDE)
    (folder / "scale.toml").write_text(SUITE.format(model=model))
    return str(folder / "scale.toml")


def command(*options: object) -> tuple[float, float]:
    """The seconds that `bench run` takes, and its peak resident memory in MB."""
    started = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        arguments = [sys.executable, "-m", "bench", "run", *map(str, options)]
        _, status, usage = os.wait4(subprocess.Popen(arguments, stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def clients(folder: Path) -> Iterator[Row]:
    suite = write_suite(folder, 5000, "wide.py:build")
    for method in ("fat", "fedcart"):
        options = ["--suite", suite, "--profile", "small", "--method", method, "--runs", folder / "runs"]
        few = command(*options, "--set", "clients=5")[1]
        many = command(*options, "--set", "clients=1000", "--set", "participation=0.1")[1]
        yield (
            f"Peak memory, {method}: 5 clients, 1,000 at 10%",
            f"{few:.0f} MB",
            f"{many:.0f} MB",
            many / few,
            "≤ 1.2",
        )


def data(folder: Path) -> Iterator[Row]:
    """From reading the file to writing the record. The first run only pays for the imports."""
    from bench.runs.launch import launch

    folder.mkdir()
    seconds, attacks = [], []
    for examples in (100, 2000, 20_000):
        suite = write_suite(folder / str(examples), examples, "light")
        started = time.process_time()
        outcome = launch(suite=suite, profile="small", methods=["fat"], runs=folder / "runs")
        seconds.append(time.process_time() - started)
        outcome.raise_failures()
        attacks.append(list(outcome.records[0].evaluation.attacks))
    if attacks[1] != attacks[2]:
        sys.exit(f"The audit added an attack at one size only, so the times do not compare: {attacks[1:]}")
    _, small, large = seconds
    yield (
        "CPU time: 2,000 examples, 20,000",
        f"{small:.1f} s",
        f"{large:.1f} s",
        large / small,
        "about 10 or less",
    )


def disk(folder: Path) -> Iterator[Row]:
    from bench.runs.plan import plan
    from bench.runs.run import Run

    suite = write_suite(folder, 100, "mlp")
    [job] = plan(suite, "small", methods=["fedavg"], overrides={"rounds": 100})
    run, sizes = Run(job, folder / "runs"), []
    run.train(lambda _: sizes.append(sum(path.stat().st_size for path in run.store.folder.rglob("*")) / 1e6))
    yield (
        "Disk use: round 10, round 100",
        f"{sizes[9]:.2f} MB",
        f"{sizes[99]:.2f} MB",
        sizes[99] / sizes[9],
        "flat",
    )


def workers(folder: Path) -> Iterator[Row]:
    """Whole commands, with the workers' start-up."""
    from bench.records.record import load_record, record_paths

    one, two = (command(*TABLE, "--workers", count, "--runs", folder / str(count))[0] for count in (1, 2))
    alone, shared = (
        [(each.weights_hash, each.scores) for each in map(load_record, record_paths(folder / str(count)))]
        for count in (1, 2)
    )
    if alone != shared:
        sys.exit("The two workers' records differ from the single process's.")
    yield (
        f"Speed on {len(alone)} digits-lt runs: 1 worker, 2",
        f"{one:.0f} s",
        f"{two:.0f} s",
        one / two,
        "≥ 1.7",
    )


def main() -> None:
    # A child's peak memory starts from its parent's, so `clients` comes before anything imports torch.
    parts = [
        part for part in (clients, data, disk, workers) if part.__name__ in (sys.argv[1:] or [part.__name__])
    ]
    if not parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", BENCH_CACHE=f"{name}/cache")
        rows = [row for part in parts for row in part(Path(name, part.__name__))]
    print(tabulate(rows, ["Measure", "First", "Second", "Ratio", "Goal"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
