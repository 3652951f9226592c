"""Our attacks against torchattacks and pyautoattack, on trained models as a user would bring them.

Run `python benchmarks/attacks.py pgd|aa|aa-resnet`. It needs CIFAR-10 and the [torchattacks] extra.
"""

import argparse
import time
from typing import Any

import pyautoattack
import torch
from baselines import EPS, STEP, PlainCNN, margin_attack
from common import footer, timed, trained
from tabulate import tabulate
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import bench

# Short, centralised adversarial training: enough for many examples to survive, as on a leaderboard's models.
QUICK = {
    "rho": 1,
    "clients": 1,
    "train_steps": 1,
    "train_step_size": 1.25,
    "optimizer": "adamw",
    "augment": "none",
}


def plain_cnn() -> tuple[nn.Module, Tensor, Tensor]:
    ours, test = trained("cifar10-lt", "fat", model="calfat-cnn", train_size=6000, rounds=3, lr=1e-3, **QUICK)
    model = PlainCNN().to(ours.device)
    model.load_state_dict(dict(zip(model.state_dict(), ours.state_dict().values(), strict=True)))
    return model.eval(), (test.inputs / 255).to(ours.device), test.labels.to(ours.device)


def plain_resnet() -> tuple[nn.Module, Tensor, Tensor]:
    ours, test = trained(
        "cifar10-lt", "fat", model="resnet18-cifar", train_size=1000, rounds=1, lr=1e-3, **QUICK
    )
    model = nn.Sequential(*ours.body.children(), ours.head).to(memory_format=torch.contiguous_format)  # type: ignore
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.__class__ = nn.Conv2d
    return model.eval(), (test.inputs / 255).to(ours.device), test.labels.to(ours.device)


def robust(model: nn.Module, attack: Any, x: Tensor, y: Tensor, size: int = 250) -> float:
    right = 0
    for images, labels in zip(x.split(size), y.split(size), strict=True):
        adversarial = attack(images, labels)
        with torch.no_grad():
            right += int(
                ((model(images).argmax(1) == labels) & (model(adversarial).argmax(1) == labels)).sum()
            )
    return right / len(y)


def line(work: str, theirs: tuple[float, list[float]], ours: tuple[float, list[float]]) -> list[str]:
    accuracies = [" / ".join(f"{each:.1%}" for each in side[1]) for side in (theirs, ours)]
    return [work, f"{theirs[0]:.1f} s", f"{ours[0]:.1f} s", f"{theirs[0] / ours[0]:.2f}×", *accuracies]


def ours(model: nn.Module, x: Tensor, y: Tensor, *attacks: str) -> tuple[float, list[float]]:
    """Through the public API, so the time includes the probes and the audit."""
    seconds, result = timed(lambda: bench.evaluate(model, x, y, eps=EPS, attacks=attacks))
    return seconds, [float(result.evaluation.robust(name).mean()) for name in attacks]


def gradient_attacks(n: int) -> list[list[str]]:
    import torchattacks

    model, x, y = plain_cnn()
    x, y = x[:n], y[:n]
    ours(model, x[:2], y[:2], "fgsm")  # Pays for imports.
    attacks = [
        torchattacks.FGSM(model, EPS),
        torchattacks.PGD(model, EPS, STEP, 20),
        lambda *batch: margin_attack(model, *batch),
    ]
    times, accuracies = zip(
        *(timed(lambda attack=attack: robust(model, attack, x, y)) for attack in attacks), strict=True
    )  # type: ignore
    return [
        line(f"PGD-20, {n} images", (times[1], [accuracies[1]]), ours(model, x, y, "pgd-20")),
        line(
            "FGSM, PGD-20 and CW", (sum(times), list(accuracies)), ours(model, x, y, "fgsm", "pgd-20", "cw")
        ),
    ]


def shorten_autoattack(share: float) -> None:
    """Cuts every iteration count alike, on both sides, for machines that cannot afford the whole."""
    set_version = pyautoattack.AutoAttack._set_version

    def shortened(self: Any, version: str) -> None:
        set_version(self, version)
        for attack in (self.apgd, self.apgd_targeted, self.fab):
            attack.n_iter = round(attack.n_iter * share)
        self.square.n_queries = round(self.square.n_queries * share)

    pyautoattack.AutoAttack._set_version = shortened


def autoattack(model: nn.Module, x: Tensor, y: Tensor, sizes: list[int]) -> list[list[str]]:
    ours(model, x[:2], y[:2], "fgsm")
    seconds, result = timed(lambda: bench.evaluate(model, x, y, eps=EPS, attacks=["aa"]))
    verdicts = result.evaluation.attacks["aa"]
    with FlopCounterMode(display=False) as counter:
        model(x[:1])
    rate = (
        counter.get_total_flops()
        * (verdicts.forward_passes + 2 * verdicts.gradient_passes)
        / verdicts.seconds
    )
    print(
        f"Counted as direct convolutions, ours ran at {rate / 1e9:.0f} GFLOPS, "
        f"{rate / matrix_product_rate():.0%} of the matrix-product rate.\n"
    )
    print(
        f"The probes and the audit, which --share does not shorten, add {seconds - verdicts.seconds:.1f} s.\n"
    )
    rows = []
    for size in sizes:
        adversary = pyautoattack.AutoAttack(model, eps=EPS, seed=0, device=x.device)
        theirs, (_, predictions) = timed(lambda: adversary.run_standard_evaluation(x, y, batch_size=size))  # noqa: B023
        accuracy = [float((predictions == y).float().mean())]
        rows.append(
            line(
                f"`aa`, {len(y)} images, batch {size}",
                (theirs, accuracy),
                (verdicts.seconds, [result.evaluation.robust("aa").mean()]),
            )
        )
    return rows


def matrix_product_rate() -> float:
    matrix, best = torch.rand(2048, 2048), float("inf")
    for _ in range(5):
        started = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - started)
    return 2 * 2048**3 / best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["pgd", "aa", "aa-resnet"])
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument(
        "--share", type=float, default=1.0, help="Share of AutoAttack's iterations, on both sides."
    )
    parser.add_argument("--batch", type=int, nargs="+", default=[250, 16], help="pyautoattack's batch sizes.")
    options = parser.parse_args()
    if options.work == "pgd":
        rows = gradient_attacks(options.images)
    else:
        shorten_autoattack(options.share)
        model, x, y = plain_cnn() if options.work == "aa" else plain_resnet()
        rows = autoattack(model, x[: options.images], y[: options.images], options.batch)
    print(
        tabulate(
            rows, ["Work", "Theirs", "Ours", "Ratio", "Their accuracy", "Our accuracy"], tablefmt="github"
        )
    )
    print(f"\n{footer()}")


if __name__ == "__main__":
    main()
