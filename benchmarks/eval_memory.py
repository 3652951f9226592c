"""Peak memory of `bench eval` at the usual test size and at ten times that."""

import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

SIZES = (10_000, 100_000)
MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
"""


def write_data(path: Path, n: int) -> None:
    """Written in pieces: a child's peak memory starts from that of the process that made it."""
    rng = np.random.default_rng(0)
    header = {"descr": "|u1", "fortran_order": False, "shape": (n, 3, 32, 32)}
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("x.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(n // 1000):
                file.write(rng.bytes(1000 * 3 * 32 * 32))
        with archive.open("y.npy", "w") as file:
            np.save(file, rng.integers(10, size=n))


def measure(folder: Path) -> tuple[float, float]:
    """Seconds, and the peak resident memory in MB."""
    options = [
        "--model",
        "model.py:build",
        "--data",
        "test.npz",
        "--eps",
        "8/255",
        "--save",
        "adversarial.npz",
    ]
    command = [sys.executable, "-m", "bench", "eval", *options, "--attack", "pgd-20"]
    started = time.perf_counter()
    child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("bench eval failed")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("model.py").write_text(MODEL)
        for n in SIZES:
            write_data(folder / "test.npz", n)
            seconds, peak = measure(folder)
            saved = (folder / "adversarial.npz").stat().st_size / 1e6
            rows.append(
                [f"{n:,}", n * 3072 / 1e6, saved, seconds, peak, peak / (rows[0][4] if rows else peak)]
            )
    headers = ["32×32 images", "Data (MB)", "Saved examples (MB)", "Time (s)", "Peak memory (MB)", "Ratio"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".0f", ".0f", ".1f", ".0f", ".2f")))


if __name__ == "__main__":
    main()
