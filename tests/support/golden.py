"""The numbers of each built-in defence, attack and model, and of the core, on small fixed inputs.

`make golden` writes them to golden.json. It refuses to change those whose version has not been raised.
Once they all hold, it also notes in versions.json the code that they were checked on.
"""

import json
import sys
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from text_models import save_base, write_reviews
from torch import nn

import bench
from bench._util.hashing import digest
from bench._util.seeding import seeded
from bench.images import models
from bench.images.networks import IMAGE_MODELS
from bench.plugins.registry import Registry
from bench.plugins.versions import VERSIONS, built_in_key, parts_of
from bench.training import federation

FILE = Path(__file__).with_name("golden.json")
# Processors round differently. An attack's passes may differ by whole examples.
TOLERANCE = {"defence": 2e-3, "core": 2e-3, "model": 1e-3, "attack": 2e-2}
# The KL attack starts where its gradient is nearly zero, so rounding decides some of its signs.
TOLERANCE |= {"defence/calfat": 3e-2, "defence/fedtrades": 1e-2, "defence/trades-fedcart": 1e-2}

DIGITS = {"model": "mlp", "rounds": 3, "clients": 3, "train_size": 150, "batch_size": 32, "test_size": 20}
DIGITS |= {"train_steps": 2, "lr": 0.05, "track_every": "null"}
CORE = {
    "l2": {"norm": "l2", "eps": 0.5},
    "adamw": {"optimizer": "adamw", "lr": 0.002, "schedule": "cosine", "local_epochs": 2},
    "sampling": {"partition": "dirichlet", "clients": 6, "participation": 0.5, "averaging": "uniform"},
    "recipe": {"augment": "crop-flip", "schedule": "step", "warmup_rounds": 2, "clip_norm": 0.5},
}
# `advglue` is a fixed set of texts, and the numbers of `textattack` are that library's.
WITHOUT_NUMBERS = ("advglue", "textattack:RECIPE")
ARGUMENTS = {"pgd-K": "pgd-7", "torchattacks:NAME": "torchattacks:MIFGSM"}


def summary(tensors):
    """The length of some tensors, and the length of a fixed ramp of them, which also tells their order."""
    values = torch.cat([each.double().flatten() for each in tensors])
    return [float(values.norm()), float((values * torch.linspace(-1, 3, len(values))).norm())]


def trained(method, suite="digits-lt", **overrides):
    with TemporaryDirectory() as folder:
        options = {"profile": "small", "attacks": ["fgsm"], "runs": folder, "verbose": False}
        [record] = bench.run(suite, [method], overrides=overrides, **options)
        [file] = Path(folder).glob("*/*/checkpoint/*.safetensors")
        weights = load_file(file)
    return [entry.loss for entry in record.history] + summary(weights[name] for name in sorted(weights))


def trained_on_text(architecture):
    with TemporaryDirectory() as folder:
        suite = Path(folder, "reviews.toml")
        suite.write_text('modality = "text"\ndata = "reviews.csv"\nmodel = "base"\neps = 0.05\n')
        write_reviews(Path(folder, "reviews.csv"), 60)
        save_base(Path(folder, "base"), architecture)
        return trained("fedeat", suite, rounds=2, clients=2, max_length=16, optimizer="sgd", lr=0.02)


@cache
def victim():
    digits = load_digits()
    x = torch.tensor(digits.images[:, None] / 16)
    y = torch.tensor(digits.target)
    with seeded("victim"):
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10)).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.float(), x[:60].float(), y[:60]


def attacked(name):
    model, x, y = victim()
    with TemporaryDirectory() as folder:
        result = bench.evaluate(model, x, y, eps=0.12, attacks=[name], save=Path(folder, "found.npz"))
        with np.load(Path(folder, "found.npz")) as saved:
            found = torch.from_numpy(saved["x"])
    verdicts = result.evaluation.attacks[name]
    loss = float(nn.functional.cross_entropy(model(found), y).detach())
    return [result.attacks[name], loss, verdicts.forward_passes, verdicts.gradient_passes]


def built(name):
    with seeded("golden"):
        model = IMAGE_MODELS[name]((3, 32, 32), 10)
        x = torch.rand(4, 3, 32, 32)
    logits = model(x)
    gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
    return summary([logits.detach()]) + summary(gradients)


def cases():
    """For each `KIND/NAME`, the function that gives its numbers."""
    registry = Registry()
    found = {f"defence/{name}": partial(trained, name, **DIGITS) for name in registry.defences}
    for name in registry.attacks.keys() - set(WITHOUT_NUMBERS):
        found[f"attack/{name}"] = partial(attacked, ARGUMENTS.get(name, name))
    for name in IMAGE_MODELS:
        found[f"model/{name}"] = partial(built, name)
    for name, overrides in CORE.items():
        found[f"core/{name}"] = partial(trained, "fedpgd", **DIGITS | overrides)
    for architecture in ("bert", "llama"):
        found[f"core/{architecture}"] = partial(trained_on_text, architecture)
    return dict(sorted(found.items()))


def built_ins():
    registry = Registry()
    return {built_in_key(cls): cls for cls in (*registry.defences.values(), *registry.attacks.values())}


def version_of(case):
    kind, _, name = case.partition("/")
    if kind == "core":
        return federation.VERSION
    own = models.VERSIONS.get(name, 1) if kind == "model" else vars(built_ins()[case])["version"]
    # The core trains every defence, so a new version of it may move them all.
    return [own, federation.VERSION] if kind == "defence" and federation.VERSION > 1 else own


def declarations():
    """What versions.json must hold. A version keeps the hash that it was first given."""
    earlier = json.loads(VERSIONS.read_text())
    declared = {}
    for key, cls in built_ins().items():
        version = vars(cls)["version"]
        is_known = key in earlier and earlier[key]["version"] == version
        name = earlier[key]["hash"] if is_known else digest(key, version)
        declared[key] = {"version": version, "hash": name, "code": digest(parts_of(cls))}
    return declared


def write(path, entries):
    lines = [f" {json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def agree(case, numbers, pinned):
    tolerance = TOLERANCE.get(case) or TOLERANCE[case.partition("/")[0]]
    return len(numbers) == len(pinned) and np.allclose(numbers, pinned, rtol=tolerance, atol=0)


def main():
    pinned = json.loads(FILE.read_text()) if FILE.exists() else {}
    written = {}
    for case, compute in cases().items():
        numbers = [float(f"{number:.7g}") for number in compute()]
        written[case] = {"version": version_of(case), "numbers": numbers}
        if case in pinned and pinned[case]["version"] == version_of(case):
            if not agree(case, numbers, pinned[case]["numbers"]):
                sys.exit(f"The numbers of {case} have moved. Raise its version, or undo the change.")
            written[case] = pinned[case]
    write(FILE, written)
    write(VERSIONS, declarations())


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
