"""`aa-fast` against standard AutoAttack, example by example, on models that it was not tuned on.

Run `python benchmarks/aa_fast.py [IMAGES [WORD]]`, where WORD picks models by name.
It needs CIFAR-10, CIFAR-100 and Fashion-MNIST.
"""

import sys
from collections.abc import Iterator
from statistics import geometric_mean

import pyautoattack
import torch
from common import footer, timed, trained
from tabulate import tabulate
from torch import Tensor, nn

import bench

SHORT = {"rho": 1, "clients": 1, "train_size": 6000, "rounds": 2, "train_steps": 2, "train_step_size": 0.75}


class Plain(nn.Module):
    """A trained model as its user would write it: the usual layout, with weights that ask for gradients."""

    def __init__(self, model: bench.Classifier, levels: int | None = None) -> None:
        super().__init__()
        self.layers = nn.Sequential(*model.body.children(), model.head).to(
            memory_format=torch.contiguous_format
        )  # type: ignore
        self.levels = levels

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x if self.levels is None else (x * self.levels).round() / self.levels)  # type: ignore


def cases() -> Iterator[tuple[str, nn.Module, bench.Examples, str, float]]:
    def case(
        name: str, suite: str, method: str, norm: str, eps: float, levels: int | None = None, **values: object
    ):  # type: ignore
        model, test = trained(suite, method, **values)  # type: ignore
        return name, Plain(model, levels).eval(), test, norm, eps

    yield case("CIFAR10-LT, FedCART", "cifar10-lt", "fedcart", "linf", 8 / 255)
    yield case("CIFAR10-LT, FedCART", "cifar10-lt", "fedcart", "l2", 0.5)
    yield case("CIFAR10-LT, CalFAT (scaled logits)", "cifar10-lt", "calfat", "linf", 8 / 255)
    yield case("CIFAR10-LT, FAT", "cifar10-lt", "fat", "linf", 8 / 255)
    yield case("CIFAR10-LT, FedAvg (undefended)", "cifar10-lt", "fedavg", "linf", 2 / 255)
    yield case("The same behind input rounding (masked)", "cifar10-lt", "fedavg", "linf", 8 / 255, 255)
    yield case(
        "CIFAR-100, FAT", "cifar100-lt", "fat", "linf", 8 / 255, **SHORT | {"rho": 50, "train_size": "null"}
    )
    yield case("Fashion-MNIST, FedTRADES", "fmnist-lt", "fedtrades", "l2", 1.5, **SHORT)


def main(n: int, word: str = "") -> None:
    rows, ratios = [], []
    for name, model, test, norm, eps in cases():
        if word not in name:
            continue
        device = next(model.parameters()).device
        x, y = (test.inputs[:n] / 255).to(device), test.labels[:n].to(device)
        bench.evaluate(model, x[:2], y[:2], eps=eps, norm=norm, attacks=["fgsm"])  # type: ignore
        adversary = pyautoattack.AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0, device=device)
        theirs, (_, predictions) = timed(lambda: adversary.run_standard_evaluation(x, y))  # noqa: B023
        ours, result = timed(lambda: bench.evaluate(model, x, y, eps=eps, norm=norm, attacks=["aa-fast"]))  # type: ignore  # noqa: B023
        standard, fast = (predictions == y).cpu().numpy(), result.evaluation.worst_case()
        assert fast is not None
        ratios.append(theirs / ours)
        missed, extra = int((fast & ~standard).sum()), int((standard & ~fast).sum())
        rows.append(
            [
                name,
                f"{norm} {eps:.3g}",
                f"{standard.mean():.1%}",
                f"{fast.mean():.1%}",
                missed,
                extra,
                f"{theirs:.0f} s",
                f"{ratios[-1]:.0f}×",
            ]
        )
        print(*rows[-1], sep=", ", file=sys.stderr)
    headers = ["Model", "Threat", "AutoAttack", "`aa-fast`", "Missed", "Extra", "Their time", "Ratio"]
    print(tabulate(rows, headers, tablefmt="github"))
    print(f"\nAt most {n} images each. Geometric mean: {geometric_mean(ratios):.0f}×. {footer()}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000, *sys.argv[2:3])
