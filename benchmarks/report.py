"""How long `bench report` takes, as a whole command, on 4 records and on 1,000.

Each record is the size of a `paper` run on CIFAR-10: 10,000 examples, four attacks and 150 rounds.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from made_records import make_record, save

EXAMPLES = 10_000


def write_records(folder: Path, methods: int, seeds: int) -> Path:
    rng = np.random.default_rng(0)
    for method, seed in np.ndindex(methods, seeds):
        hardness = rng.random(EXAMPLES)
        attacks = {name: hardness < rng.uniform(0.2, 0.4) for name in ("fgsm", "pgd-20", "cw", "aa")}
        name = "fedcart" if method == 0 else f"method-{method}"
        save(folder, make_record(name, profile="paper", seed=seed, clean=hardness < 0.7, attacks=attacks))
    return folder


def measure(*arguments: object) -> list[str]:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"python {arguments} failed")
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return [f"{wall:.2f}", f"{cpu:.2f}", f"{usage.ru_maxrss / 1024:.0f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        few, many = write_records(Path(scratch, "few"), 4, 1), write_records(Path(scratch, "many"), 200, 5)
        lines = [
            ["`bench --help`", "", *measure("-m", "bench", "--help")],
            ["`bench report`", "4", *measure("-m", "bench", "report", "--runs", few)],
        ]
        for options in ("", "--format json", "--format html", "--table fedcart-main"):
            out = ["--out", Path(scratch, "site")] if "html" in options else []
            command = f"`{f'bench report {options}'.strip()}`"
            lines.append(
                [command, "1,000", *measure("-m", "bench", "report", "--runs", many, *options.split(), *out)]
            )
    headers = ["Command", "Records", "Seconds", "CPU seconds", "Peak MB"]
    print(tabulate(lines, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
