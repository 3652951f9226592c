"""Whole runs on a device. Each test runs on the stand-in and, marked `cuda`, on a real GPU."""

import json
import shutil
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyautoattack
import pytest
import torch
from short_runs import make_run, train_until
from stand_in import on_cpu, on_stand_in
from text_models import TEXTS, save_base, text_settings, trained_model, write_reviews
from torch.nn.functional import cross_entropy

from bench import Attack, BenchError, Defence, EditAttack, Examples
from bench.attacks.square import Square
from bench.core.classifier import untouched
from bench.evaluation.evaluator import Evaluator
from bench.evaluation.judge import Judge
from bench.plugins.files import unload
from bench.plugins.registry import Registry
from bench.runs.plan import plan
from bench.runs.run import Run

FEDBALM = Path(__file__).parents[2] / "examples/fedbalm.py"
METHODS = list(Registry([FEDBALM]).defences)
unload()

# An attack whose name takes an argument needs an example here, or its test fails.
ARGUMENTS = {
    "pgd-K": "pgd-5",
    "torchattacks:NAME": "torchattacks:APGD",
    "textattack:RECIPE": "textattack:deepwordbug:10",
}
# `light` has convolutions and BatchNorm.
SHORT = {"model": "light", "rounds": 2, "train_size": 100, "test_size": 10, "augment": "crop-flip"}
SHORT |= {"train_steps": 2, "track_every": 1, "track_size": 10}
ACCURATE = {"rounds": 6, "batch_size": 16, "partition": "iid", "track_every": "null"}


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def on_device(request, scratch):
    """Inside `with on_device():`, runs happen on the device."""
    return on_stand_in if request.param == "stand-in" else nullcontext


@pytest.fixture(autouse=True)
def _short_searches(monkeypatch):
    """Every stage of AutoAttack and Square still runs, for a few iterations."""
    set_version, propose = pyautoattack.AutoAttack._set_version, Square.propose

    def few_iterations(self, version):
        set_version(self, version)
        self.apgd.n_iter = self.apgd_targeted.n_iter = 10
        self.apgd_targeted.n_target_classes = self.fab.n_target_classes = 2
        self.fab.n_iter = self.square.n_queries = 4

    def few_queries(self, target, batch):
        self.queries = min(self.queries, 10)
        return propose(self, target, batch)

    monkeypatch.setattr(pyautoattack.AutoAttack, "_set_version", few_iterations)
    monkeypatch.setattr(Square, "propose", few_queries)


def attacks_for(*modalities):
    """The registry's attacks that apply to exactly these modalities."""
    classes = Registry().attacks
    return [ARGUMENTS.get(name, name) for name in classes if set(classes[name].modalities) == set(modalities)]


def is_installed(attack):
    library, colon, _ = attack.partition(":")
    return not colon or find_spec(library) is not None


def finish(run):
    return run.finish(run.train())


def interrupt_and_finish(make):
    """The record of a run that was stopped after its first round, and the rounds of that first attempt."""
    before = []
    train_until(make(), 1, before.append)
    run = make()
    record = finish(run)
    assert run.build_model().device.type == "cuda"
    return record, before


@pytest.mark.parametrize("method", METHODS)
def test_every_defence_trains_resumes_and_is_evaluated(method, on_device):
    short = SHORT | {key: 2 for key in Registry([FEDBALM]).fields(method) if key.endswith("ing_steps")}
    with on_device():
        record, before = interrupt_and_finish(lambda: make_run(method, plugins=[FEDBALM], **short))
    first, second = record.history
    assert [first] == before, "the first round was trained again"
    assert second.loss > 0 and second.robust <= second.natural
    assert len(record.evaluation.robust("fgsm")) == 10


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5)])
def test_every_image_attack_runs_and_the_cpu_agrees(norm, eps, on_device):
    attacks = [name for name in attacks_for("image") + attacks_for("image", "text") if is_installed(name)]
    compared = ["fgsm", "pgd-5", "cw", "aa", "aa-fast"]
    settings = ACCURATE | {"norm": norm, "eps": eps, "test_size": 30}
    with on_device():
        run = make_run("fedavg", attacks, **settings)
        device = finish(run).evaluation
    run.store.record_path(run.protocol).unlink()
    with on_cpu():
        cpu = finish(make_run("fedavg", compared, **settings)).evaluation

    assert set(attacks) <= set(device.attacks)
    assert 0 < device.robust("aa").sum() < device.clean.sum(), "some must survive, to meet every stage"
    assert np.array_equal(device.clean, cpu.clean)
    for name in compared:  # A GPU draws other random starts.
        assert (device.robust(name) != cpu.robust(name)).sum() <= (1 if name == "fgsm" else 3), name


def test_a_resumed_run_ends_where_an_uninterrupted_one_does(on_device):
    def make():
        return make_run("fedcart", rounds=2, matching_steps=2, retraining_steps=2, track_every="null")

    def weights(run):
        run.train()
        model = run.build_model()
        model.load(run.store.checkpoint)
        return {name: tensor.cpu() for name, tensor in model.shared().items()}

    with on_device():
        expected = weights(make())
        shutil.rmtree("runs")
        train_until(make(), 1)
        torch.testing.assert_close(weights(make()), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("method", ["fedcart", "calfat"])
def test_mixed_precision_learns_as_well_as_float32(method, on_device):
    settings = ACCURATE | {"rounds": 2, "batch_size": 32, "lr": 0.1 if method == "fedcart" else 0.01}
    losses = {}
    with on_device():
        for precision in ("fp32", "bf16"):
            history = make_run(method, precision=precision, **settings).train().history
            losses[precision] = [entry.loss for entry in history]
    assert losses["bf16"] != losses["fp32"]
    assert losses["bf16"] == pytest.approx(losses["fp32"], rel=0.05)
    assert losses["bf16"][-1] < 0.9 * losses["bf16"][0]


def test_a_devices_record_is_verified_on_it_and_on_the_cpu(on_device, cli):
    with on_device():
        run = make_run("fedavg", ["fgsm", "pgd-5"], **ACCURATE, model="light")
        finish(run)
    for place in (on_device, on_cpu):
        with place():
            done = cli("verify", run.store.folder, "--sample", 16, "--seed", 0)
        assert done.returncode == 0, done.stderr
        assert "pgd-5 gives" in done.stdout


@pytest.mark.parametrize(("method", "precision"), [("fedeat", "bf16"), ("freelb", "fp32")])
def test_a_language_model_trains_resumes_and_meets_every_attack(method, precision, on_device, tmp_path):
    attacks = attacks_for("image", "text") if precision == "fp32" else ["fgsm"]
    settings = {
        "data": write_reviews(tmp_path / "reviews.csv", 40),
        "model": save_base(tmp_path / "base", "llama"),
    }
    settings |= {"clients": 2, "beta": 100, "train_size": 16, "test_size": 8, "precision": precision}
    (job,) = plan("agnews", "smoke", methods=[method], attacks=attacks, overrides=settings)
    with on_device():
        record, before = interrupt_and_finish(lambda: Run(job, Path("runs")))
    assert record.history[:1] == before
    assert set(attacks) <= set(record.evaluation.attacks)


class Shorten(EditAttack):
    name = "shorten"

    def propose(self, predict, examples, notes):
        texts = [(text.split()[-1],) for (text,) in examples.texts]
        assert predict(texts).numpy().shape == (len(texts), 2)
        return texts


@pytest.mark.parametrize("name", [*attacks_for("text"), "shorten"])
def test_an_attack_on_the_text_itself_gives_the_cpus_verdicts(name, on_device, tmp_path, monkeypatch):
    if not is_installed(name):
        pytest.skip(f"{name} needs its extra")
    monkeypatch.setenv("BENCH_DATA", str(tmp_path))
    row = {"label": 1, "original_sentence": "good", "method": "T3", "data_construction": "sentence"}
    (tmp_path / "advglue").mkdir()
    rows = [row | {"sentence": text} for (text,) in TEXTS]
    (tmp_path / "advglue/dev_ann.json").write_text(json.dumps({"sst2": rows}))
    base, classes = save_base(tmp_path / "base", "llama"), ["negative", "positive"]

    def verdicts(device):
        model = trained_model(base, classes).to(device)
        examples = model.encode(Examples.from_texts(TEXTS * 2, [0] * len(TEXTS) + [1] * len(TEXTS)))
        with untouched(model):
            judge = Judge(model, model.threat("linf", 0.0), examples)
            evaluator = Evaluator(judge, examples, classes, text_settings(base, data="glue_sst2"))
            evaluation = evaluator.evaluate({name: Registry([Shorten]).attack(name)})
        return (evaluation.attacks | evaluation.paired)[name].right.tolist()

    with on_device():
        actual = verdicts("cuda")
    assert actual == verdicts("cpu")


class PriorOnTheCpu(Defence):
    name = "prior-on-the-cpu"

    def loss(self, model, batch, client):
        return cross_entropy(model(batch.x) + torch.zeros(len(client.counts)), batch.y)


class NoiseOnTheCpu(Attack):
    name = "noise-on-the-cpu"

    def propose(self, target, batch):
        return batch.x + torch.randn(batch.x.shape)


@pytest.mark.parametrize(("method", "attack"), [("prior-on-the-cpu", "fgsm"), ("fedavg", "noise-on-the-cpu")])
def test_a_planted_mistake_passes_on_the_cpu_and_fails_on_the_device(method, attack, on_device):
    def run():
        shutil.rmtree("runs", ignore_errors=True)
        return finish(make_run(method, [attack], [PriorOnTheCpu, NoiseOnTheCpu], rounds=1, test_size=20))

    with on_cpu():
        assert attack in run().evaluation.attacks
    with on_device(), pytest.raises((RuntimeError, BenchError), match="same device"):
        run()


def test_a_state_that_is_resumed_onto_the_cpu_fails_on_the_device(on_device, monkeypatch):
    with on_device():
        train_until(make_run("fedcart", matching_steps=2), 1)
        run = make_run("fedcart", matching_steps=2)
        load_state = run.store.load_state
        monkeypatch.setattr(run.store, "load_state", lambda device: load_state(torch.device("cpu")))
        with pytest.raises(RuntimeError, match="device"):
            run.train()


# On a GPU, these check the stand-in's rules against the real ones.
ALLOWED = {
    "a 0-dim CPU tensor": lambda gpu, cpu: gpu * cpu[1],
    "CPU indices": lambda gpu, cpu: gpu[cpu],
    "a copy": lambda gpu, cpu: torch.empty_like(gpu).copy_(cpu),
    "a move": lambda gpu, cpu: cpu.to(gpu),
    "a new tensor": lambda gpu, cpu: gpu + torch.zeros(3, dtype=gpu.dtype, device=gpu.device),
}
REFUSED = {
    "a sum": lambda gpu, cpu: gpu + cpu,
    "a view in a sum": lambda gpu, cpu: gpu[1:] + cpu[1:],
    "a join": lambda gpu, cpu: torch.cat([gpu, cpu]),
    "device indices": lambda gpu, cpu: cpu[gpu],
    "a gather": lambda gpu, cpu: gpu.gather(0, cpu),
    "an assignment by indices": lambda gpu, cpu: gpu.__setitem__(cpu, cpu),
    "a sum into a 0-dim CPU tensor": lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
    "numpy": lambda gpu, cpu: gpu.numpy(),
    "an array": lambda gpu, cpu: np.asarray(gpu),
    "a CPU generator": lambda gpu, cpu: torch.rand(3, device=gpu.device, generator=torch.Generator()),
}


@pytest.mark.parametrize("case", ALLOWED)
def test_what_cuda_allows_gives_real_values_on_the_device(case, on_device):
    with on_device():
        cpu = torch.arange(3)
        result = ALLOWED[case](cpu.to("cuda"), cpu)
        assert result.is_cuda and cpu.is_cpu
        assert result.cpu().numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize("case", REFUSED)
def test_what_cuda_refuses(case, on_device):
    with on_device():
        cpu = torch.arange(3)
        gpu = cpu.to("cuda")
        with pytest.raises((RuntimeError, TypeError), match="device"):
            REFUSED[case](gpu, cpu)
