"""The text track against a plain transformers and peft loop that pads each batch to its longest text.

Run `python benchmarks/text.py`. It needs the ag_news and imdb data sets, and Linux for peak memory.
"""

import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft import PeftModel
from tabulate import tabulate
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench._util.seeding import seeded
from bench.core.attack import Trial
from bench.core.classifier import untouched
from bench.core.examples import Examples
from bench.core.modality import load_source
from bench.data.split import make_split
from bench.evaluation.judge import Judge
from bench.loading.hub_models import load_network, load_tokenizer
from bench.plugins.registry import Registry
from bench.runs.build import build_model
from bench.suites.suite import load_suite
from bench.training.federation import Federation
from bench.training.local import batches

T = TypeVar("T")
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Plain:
    """What a user would write. It starts from our checkpoint and has no dropout, so its updates are ours."""

    def __init__(self, ours: "Ours") -> None:
        with tempfile.TemporaryDirectory() as folder:
            ours.model.save(Path(folder))
            base, _ = load_network(MODEL, torch.float32, len(ours.split.class_names))
            self.model = PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
        self.settings, self.eps = ours.settings, ours.federation.threat.eps

    def train(self, examples: Examples) -> None:
        trained = [tensor for tensor in self.model.parameters() if tensor.requires_grad]
        optimizer = torch.optim.AdamW(trained, self.settings.lr, weight_decay=self.settings.weight_decay)
        with seeded(0, "train", 0, 0):
            order = batches(len(examples), self.settings.batch_size)
        for rows in order:
            z, mask, y = self.embed(examples[rows])
            z_adv = z + self.eps * self.gradient(z, mask, y).sign()
            optimizer.zero_grad()
            (cross_entropy(self(z, mask), y) / 2 + cross_entropy(self(z_adv, mask), y) / 2).backward()
            optimizer.step()

    def pgd_20(self, examples: Examples) -> float:
        self.model.requires_grad_(False)
        robust = 0
        for rows in torch.arange(len(examples)).split(self.settings.batch_size):
            z, mask, y = self.embed(examples[rows])
            delta = torch.empty_like(z).uniform_(-self.eps, self.eps)
            for _ in range(20):
                delta += self.eps / 4 * self.gradient(z + delta, mask, y).sign()
                delta.clamp_(-self.eps, self.eps)
            robust += int(((self(z, mask).argmax(1) == y) & (self(z + delta, mask).argmax(1) == y)).sum())
        return robust / len(examples)

    def __call__(self, z: Tensor, mask: Tensor) -> Any:
        return self.model(inputs_embeds=z, attention_mask=mask).logits

    def gradient(self, z: Tensor, mask: Tensor, y: Tensor) -> Tensor:
        z = z.detach().requires_grad_()
        return torch.autograd.grad(cross_entropy(self(z, mask), y), z)[0]

    def embed(self, examples: Examples) -> tuple[Tensor, Tensor, Tensor]:
        texts, longest = [text for (text,) in examples.texts or ()], self.settings.max_length
        batch = load_tokenizer(MODEL)(
            texts, padding=True, truncation=True, max_length=longest, return_tensors="pt"
        )
        return self.model.get_input_embeddings()(batch["input_ids"]), batch["attention_mask"], examples.labels


class Ours:
    def __init__(self, suite: str, **changes: Any) -> None:
        changes = {"model": MODEL, "max_length": 256, "clients": 1, "schedule": "constant"} | changes
        self.settings = load_suite(suite, "small").settings("fedeat", changes)
        self.split = make_split(load_source(self.settings), self.settings, 0)
        self.model = build_model(self.settings, self.split, 0)
        self.federation = Federation(
            self.model, Registry().defence("fedeat", {}), self.split, self.settings, 0
        )

    def train(self) -> None:
        self.federation.run_round(self.federation.start())

    def pgd_20(self) -> float:
        examples = self.model.encode(self.split.test)
        with untouched(self.model), seeded("attack"):
            judge = Judge(self.model, self.federation.threat, examples)
            positions = torch.arange(len(examples))
            clean = judge.right(self.model.batch(examples), positions)
            trial = Trial(examples, clean, positions, self.settings, self.split.class_names)
            return float(Registry().attack("pgd-20").judged_by(judge, trial).right.mean())


def measure(work: Callable[[], T]) -> tuple[T, float, float]:
    """The result, the processor's seconds, and the process's peak memory in MB."""
    Path("/proc/self/clear_refs").write_text("5")
    started = time.process_time()
    result = work()
    seconds = time.process_time() - started
    return (
        result,
        seconds,
        int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024,
    )


def compare(
    task: str, fast: tuple[Any, float, float], slow: tuple[Any, float, float], check: str
) -> list[str]:
    times = [f"{slow[1] / fast[1]:.2f}×", f"{slow[1]:.1f} s", f"{fast[1]:.1f} s"]
    return [task, *times, f"{slow[2]:.0f} MB", f"{fast[2]:.0f} MB", check]


def compare_training(task: str, ours: Ours) -> list[str]:
    plain, before = Plain(ours), _values(ours.model)
    fast, slow = measure(ours.train), measure(lambda: plain.train(ours.split.train))
    gap = (_values(ours.model) - _values(plain.model)).norm() / (_values(plain.model) - before).norm()
    return compare(task, fast, slow, f"the updates differ by {gap:.1e} of their length")


def _values(model: torch.nn.Module) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in model.parameters() if tensor.requires_grad])


def main() -> None:
    torch.set_num_threads(1)
    memory = [measure(Ours("agnews", clients=n, partition="iid", train_size=80).train)[2] for n in (2, 10)]
    news = Ours("agnews", train_size=320, test_size=32)
    rows = [compare_training("FGSM fedEAT, 320 AG News texts", news)]
    plain = Plain(news)
    fast, slow = measure(news.pgd_20), measure(lambda: plain.pgd_20(news.split.test))
    rows.append(
        compare("PGD-20, 32 AG News texts", fast, slow, f"robust: {slow[0]:.1%} plain, {fast[0]:.1%} ours")
    )
    rows.append(compare_training("FGSM fedEAT, 48 IMDB texts", Ours("imdb", train_size=48)))
    print(tabulate(rows, ["Task", "Ratio", "Plain", "Ours", "Plain peak", "Our peak", "Check"], "github"))
    print(
        f"\n{MODEL}, one thread. Peak memory with 2 and 10 clients: {memory[0]:.0f} and {memory[1]:.0f} MB."
    )


if __name__ == "__main__":
    main()
