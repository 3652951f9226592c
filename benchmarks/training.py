"""A round on CalFAT's CNN against a plain PyTorch loop, and the cost of FedCART's refinement.

Run `python benchmarks/training.py [EXAMPLES]`. It needs CIFAR-10.
"""

import sys
from functools import partial

from baselines import Images, PlainCNN, plain_round
from common import footer, timed
from tabulate import tabulate

from bench.core.modality import load_source
from bench.data.split import make_split
from bench.plugins.registry import Registry
from bench.runs.build import build_model
from bench.runs.gpus import default_device
from bench.suites.suite import load_suite
from bench.training.federation import Federation


def federation(
    method: str, profile: str, fields: dict[str, bool] | None = None, **values: object
) -> Federation:
    settings = load_suite("cifar10-lt", profile).settings(method, values)
    split = make_split(load_source(settings), settings, 0)
    model = build_model(settings, split, 0)
    return Federation(model, Registry().defence(method, fields or {}), split, settings, 0)


def round_seconds(run: Federation) -> float:
    server = run.start()
    return timed(lambda: run.run_round(server))[0]


def main(size: int) -> None:
    round_seconds(federation("fedcart", "smoke"))  # Pays for imports.
    rows, precision = [], "fp32" if default_device().type == "cpu" else "bf16"
    for method in ("fedpgd", "calfat"):
        ours = federation(
            method, "paper", model="calfat-cnn", train_size=size, partition="iid", precision=precision
        )
        clients = [
            Images(ours.examples.inputs[each].cpu(), ours.examples.labels[each]) for each in ours.client_rows
        ]
        plain, _ = timed(
            partial(plain_round, PlainCNN().to(ours.model.device), clients, method, ours.model.device)
        )
        seconds = round_seconds(ours)
        rows.append(
            [
                f"A round of {method}, {size} images",
                f"{plain:.1f} s",
                f"{seconds:.1f} s",
                f"{plain / seconds:.2f}×",
            ]
        )
    print(tabulate(rows, ["Work", "Plain loop", "Ours", "Ratio"], tablefmt="github"))

    without, whole = (
        round_seconds(federation("fedcart", "small", {"refine": refine})) for refine in (False, True)
    )
    print(
        f"\nFedCART's refinement adds {whole / without - 1:.1%} to a whole `small` round of {without:.1f} s."
    )
    print(footer())


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 640)
