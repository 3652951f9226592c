"""Every command and the Python API, from start-up to exit, on a small input and a large one.

Run `python benchmarks/commands.py`. It needs CIFAR-10. `report.py` times the reports on 1,000 records.
"""

import tempfile
from pathlib import Path

from report import measure
from tabulate import tabulate

EVALUATE = """
import bench
from safetensors.torch import load_file
from bench.images.data_sets import load_image_set
from bench.images.networks import light

test, model = load_image_set("cifar10").test[:{n}], light((3, 32, 32), 10)
model.load_state_dict(load_file("{weights}"))
bench.evaluate(model.eval(), test.inputs, test.labels, eps="8/255", attacks=["pgd-20"])
"""


def main() -> None:
    lines = []

    def command(work: str, size: str, *arguments: object) -> None:
        lines.append([f"`bench {work}`", size, *measure("-m", "bench", *work.split(), *arguments)])

    def program(work: str, size: str, code: str) -> None:
        lines.append([f"`{work}`", size, *measure("-c", code)])

    with tempfile.TemporaryDirectory() as scratch:
        runs = Path(scratch, "runs")
        program("import torch", "", "import torch")
        command("list", "")
        digits = ["--suite", "digits-lt", "--method", "fedavg", "--profile", "small", "--runs", runs]
        command("run", "FedAvg on `digits-lt`", *digits)
        command("run", "The same, finished", *digits)
        call = f"import bench; bench.run('digits-lt', ['fedavg'], profile='small', runs='{runs}-2', verbose=False)"
        program("bench.run", "FedAvg on `digits-lt`", call)
        cifar = ["--suite", "cifar10-lt", "--method", "fat", "--profile", "small", "--attack", "pgd-20"]
        command("run", "Two rounds of FAT on `cifar10-lt`", *cifar, "--set", "rounds=2", "--runs", runs)
        (small,), (large,) = runs.glob("digits-lt/*/"), runs.glob("cifar10-lt/*/")
        for n in (100, 10_000):
            command("eval", f"PGD-20, {n:,} images", "--model", large, "--attack", "pgd-20", "--limit", n)
            weights = large / "checkpoint" / "model.safetensors"
            program("bench.evaluate", f"PGD-20, {n:,} images", EVALUATE.format(n=n, weights=weights))
        command("submit", "One run", small, "--to", Path(scratch, "board"))
        command("verify", "One record", *Path(scratch, "board").rglob("*.json"))
        command("verify", "With its checkpoint", large)
        program("bench.results", "Two runs", f"import bench; bench.results('{runs}')")
    print(
        tabulate(
            lines, ["Work", "Input", "Seconds", "CPU seconds", "Peak MB"], "github", disable_numparse=True
        )
    )


if __name__ == "__main__":
    main()
