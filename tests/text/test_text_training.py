import gc
import json

import pytest
import torch
from peft import PeftModel
from text_models import CLASSES, TEXTS, batch_of, save_base, text_settings, trained_model, write_reviews
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from bench import Batch, Client, Defence, Server, Update
from bench._util.seeding import seeded
from bench.core.modality import load_source
from bench.data.split import make_split
from bench.images.networks import mlp
from bench.plugins.registry import Registry
from bench.records.record import load_record, record_paths
from bench.settings import Settings
from bench.training.federation import Federation

EPS = 0.02


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def suite(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    values = {"extends": "agnews", "data": write_reviews(folder / "reviews.csv"), "model": base}
    values |= {"clients": 2, "beta": 100, "lr": 0.02, "track_every": "null"}
    values |= {"profiles.smoke.rounds": 4, "profiles.smoke.test_size": 40}
    (folder / "reviews.toml").write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
    )
    return folder / "reviews.toml"


def gradients_of(method, model, batch, settings, **fields):
    client = Client(0, None, torch.ones(3), 0, model.threat(settings.norm, settings.eps), settings)
    with seeded("step"):
        loss = Registry().defence(method, fields).loss(model.train(), batch, client)
    if loss.requires_grad:
        loss.backward()
    return loss.detach(), [tensor.grad for tensor in model.parameters() if tensor.requires_grad]


class Reference:
    """The papers' algorithms on a plain peft model, one example at a time."""

    def __init__(self, model, base, folder):
        model.save(folder)
        network = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
        self.network = PeftModel.from_pretrained(network, folder, is_trainable=True).eval()
        batch = batch_of(model)
        self.examples = [(x[mask != 0], y) for x, mask, y in zip(batch.x, batch.mask, batch.y, strict=True)]

    def loss(self, z, y):
        return cross_entropy(self.network(inputs_embeds=z[None]).logits[0], y)

    def step(self, z, delta, y, alpha):
        delta = delta.detach().requires_grad_()
        return (
            (delta + alpha * torch.autograd.grad(self.loss(z + delta, y), delta)[0].sign())
            .clamp(-EPS, EPS)
            .detach()
        )

    def adversarial_loss(self, z, y, steps, alpha):
        delta = torch.zeros_like(z)
        for _ in range(steps):
            delta = self.step(z, delta, y, alpha)
        return self.loss(z + delta, y)

    def result(self, losses):
        loss = torch.stack(losses).mean()
        return loss, list(
            torch.autograd.grad(loss, [p for p in self.network.parameters() if p.requires_grad])
        )


@pytest.mark.parametrize(("lam", "steps", "share"), [(0.5, 1, 1), (0.3, 3, 0.5), (1.0, 2, 0.75), (0.0, 1, 1)])
def test_fedeat_is_algorithm_1(lam, steps, share, base, tmp_path):
    model = trained_model(base)
    reference = Reference(model, base, tmp_path)
    expected = reference.result(
        [
            (1 - lam) * reference.loss(z, y) + lam * reference.adversarial_loss(z, y, steps, share * EPS)
            for z, y in reference.examples
        ]
    )
    settings = text_settings(base, eps=EPS, train_steps=steps, train_step_size=None if steps == 1 else share)
    assert_close(
        gradients_of("fedeat", model, batch_of(model), settings, lam=lam), expected, atol=1e-4, rtol=1e-3
    )


def test_fat_is_algorithm_2(base, tmp_path):
    model = trained_model(base)
    reference = Reference(model, base, tmp_path)
    attacked = [reference.adversarial_loss(z, y, 1, EPS) for z, y in reference.examples[:2]]
    expected = reference.result(attacked + [reference.loss(z, y) for z, y in reference.examples[2:4]])
    actual = gradients_of("fat", model, batch_of(model, TEXTS[:4]), text_settings(base, eps=EPS))
    assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_freelb_averages_the_gradients_along_its_ascent(base, tmp_path):
    model = trained_model(base)
    reference, batch, losses = Reference(model, base, tmp_path), batch_of(model), []
    with seeded("step"):
        starts = torch.empty_like(batch.x).uniform_(-EPS, EPS)
    for (z, y), start in zip(reference.examples, starts, strict=True):
        delta = start[: len(z)]
        for _ in range(3):
            losses.append(reference.loss(z + delta, y))
            delta = reference.step(z, delta, y, EPS / 2)
    actual = gradients_of("freelb", model, batch, text_settings(base, eps=EPS))
    assert_close(actual, reference.result(losses), atol=1e-4, rtol=1e-3)


def test_fgsm_fedeat_takes_two_passes_on_text(base):
    model, calls = trained_model(base), []
    model.register_forward_hook(lambda *_: calls.append(1))
    gradients_of("fedeat", model, batch_of(model), text_settings(base))
    assert len(calls) == 2


def test_on_images_fedeat_attacks_in_evaluation_mode():
    model, modes = mlp((1, 4, 4), 3), []
    model.register_forward_hook(lambda module, *_: modes.append(module.training))
    batch = Batch(torch.rand(4, 1, 4, 4), torch.tensor([0, 1, 2, 0]))
    gradients_of("fedeat", model, batch, Settings(data="digits", model="mlp", eps=0.1, train_steps=1))
    assert modes == [True, False, True]


def test_lora_factors_are_averaged_as_the_record_says(base):
    """Factors (1, 1) and (−1, −1): their mean gives no change, where their products' mean would give 1."""
    model, server = trained_model(base), Server({})
    clients = [
        {name: torch.full_like(tensor, value) for name, tensor in model.shared().items()} for value in (1, -1)
    ]
    Defence().aggregate([Update(index, 1, 0.0, each, {}) for index, each in enumerate(clients)], server)
    model.load_shared(server.weights)
    assert not model.transformer.model.layers[0].self_attn.q_proj.get_delta_weight("default").any()
    assert model.facts(model.threat("linf", EPS))["lora_averaging"] == "factors"


def test_memory_does_not_grow_with_the_clients(base, tmp_path):
    def bytes_alive_at_the_last_client(clients):
        settings = text_settings(
            base, data=write_reviews(tmp_path / "r.csv", 30), clients=clients, partition="iid"
        )
        split, alive = make_split(load_source(settings), settings, 0), {}

        class Counting(Defence):
            def message(self, model, client, server):
                if client.index == clients - 1:
                    gc.collect()
                    tensors = (
                        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
                    )
                    alive.update(
                        {each.data_ptr(): each.nbytes for each in tensors if each.is_floating_point()}
                    )
                return {}

        federation = Federation(trained_model(base, CLASSES[:2]), Counting(), split, settings, 0)
        federation.run_round(federation.start())
        return sum(alive.values())

    few = bytes_alive_at_the_last_client(2)
    assert bytes_alive_at_the_last_client(12) - few <= 10 * 2 * 4  # Each client's two class counts.


def run(cli, suite, *options, runs="runs"):
    result = cli("run", "--suite", suite, "--profile", "smoke", "--runs", runs, *options)
    assert result.returncode == 0, result.stderr


def records_in(folder):
    return {record.method: record for record in map(load_record, record_paths(folder))}


def test_a_run_learns_and_records_what_it_sent_and_what_epsilon_was(cli, suite, tmp_path):
    run(cli, suite, "--method", "fedavg", "--method", "fedeat", "--set", "eps=0.3")
    records = records_in(tmp_path / "runs")
    for record in records.values():
        assert record.scores["natural"] > 0.85
        assert record.history[0].bytes_sent == 2 * 4 * record.model["federated_values"]
        assert record.model["eps_rms"] == pytest.approx(0.3)
        assert record.model["eps_absolute"] == pytest.approx(0.3 * record.model["embedding_rms"])
        assert record.evaluation.attacks["fgsm"].misclassified_attacked
    assert records["fedeat"].scores["worst_case"] > records["fedavg"].scores["worst_case"]
    assert records["fedeat"].data.split_hash == records["fedavg"].data.split_hash


def test_with_no_radius_every_attack_leaves_the_clean_accuracy(cli, suite, tmp_path):
    run(cli, suite, "--method", "fedeat", "--set", "eps=0", "--set", "rounds=1", "--set", "clients=1")
    assert len(set(records_in(tmp_path / "runs")["fedeat"].scores.values())) == 1


def test_one_seed_gives_the_same_weights_and_verdicts(cli, suite, tmp_path):
    for runs in ("a", "b"):
        run(cli, suite, "--method", "fedeat", "--set", "rounds=1", "--set", "norm=l2", runs=runs)
    a, b = (records_in(tmp_path / runs)["fedeat"] for runs in ("a", "b"))
    assert (a.weights_hash, a.scores) == (b.weights_hash, b.scores)


def test_the_other_defences_run_on_text_in_bf16(cli, suite, tmp_path):
    methods = ["fedcart", "fedtrades", "freelb"]
    settings = ["rounds=1", "precision=bf16", "gradient_checkpointing=true", "train_size=16", "test_size=8"]
    options = [f"--method={method}" for method in methods] + [f"--set={each}" for each in settings]
    run(cli, suite, "--attack", "pgd-2", *options)
    assert sorted(records_in(tmp_path / "runs")) == methods
