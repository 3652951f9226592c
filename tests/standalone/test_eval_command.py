"""`bench eval`, and suites with a user's own data and model."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from made_images import Payload
from oracles import Linear, exactly_robust, examples_for
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import bench
from bench import BenchError
from bench.images.models import build_image_model
from bench.loading.weight_files import load_weights

MODEL = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes=4):
        super().__init__()
        self.fc = nn.Linear(16, num_classes)
        print("built")

    def forward(self, x):
        return self.fc(x.flatten(1))
"""
EVAL = (
    "eval",
    "--model",
    "net.py:Net",
    "--weights",
    "w.pt",
    "--eps",
    "0.02",
    "--attack",
    "aa-fast",
    "--json",
)
EXAMPLES = examples_for(Linear(4), 40, wrong=3)


def weights(seed=0, prefix=""):
    return {f"{prefix}fc.{name}": tensor for name, tensor in Linear(4, seed).head.state_dict().items()}


@pytest.fixture
def files(cli):
    Path("net.py").write_text(MODEL)
    torch.save(weights(), "w.pt")
    np.savez("test.npz", x=EXAMPLES.inputs, y=EXAMPLES.labels)


def row(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_one_json_row_with_the_exact_answer_and_never_an_older_one(cli, files):
    first = row(cli(*EVAL, "--data", "test.npz", "--save", "out/adv.npz"))
    keys = {"suite", "profile", "method", "seeds", "n", "natural", "attacks", "worst_case", "groups", "flags"}
    exact = exactly_robust(Linear(4), EXAMPLES, 0.02).mean()
    assert first.keys() >= keys and first["flags"] == []
    assert (first["n"], first["natural"], first["attacks"], first["worst_case"]) == (
        40,
        37 / 40,
        {"aa-fast": exact},
        exact,
    )
    assert row(cli(*EVAL, "--data", "out/adv.npz", "--eps", "0"))["natural"] == exact

    torch.save(weights(seed=5), "w.pt")
    other = (Linear(4, 5)(EXAMPLES.inputs).argmax(1) == EXAMPLES.labels).double().mean()
    assert row(cli(*EVAL, "--data", "test.npz", "--eps", "0.25"))["natural"] == other.item()


def test_folders_are_matched_to_outputs_by_name(cli, files):
    pixels, names = (EXAMPLES.inputs * 255).round().byte(), ["zebra", "Ant", "moth", "bee"]
    y = Linear(4)(pixels / 255).argmax(1)
    for index in (y != 2).nonzero()[:, 0].tolist():
        Path("test", names[y[index]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index, 0].numpy()).save(Path("test", names[y[index]], f"{index}.png"))
    assert "--classes" in cli(*EVAL, "--data", "test").stderr
    assert row(cli(*EVAL, "--data", "test", "--classes", "zebra, ant, moth, bee"))["natural"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--model", "net.py:Nett"), "function of net.py 'Nett'"),
        (("--model", "net.py"), "net.py:Net"),
        (("--model", "w.pt"), "pass the file as --weights"),
        (("--weights", "none.pt"), "no weights file"),
        (("--weights", "net.py"), "net.py"),
        (("--data", "cifar-10"), "Did you mean 'cifar10'"),
        (("--data", "digits"), "line 11"),
        (("--eps", "8"), "8/255"),
        (("--eps", "-1"), "eps"),
        (("--norm", "l1"), "norm"),
        (("--attack", "pdg-20"), "Unknown attack"),
        (("--attack", "advglue"), "does not apply to image"),
        (("--sweep", "1,2"), "2/255"),
        (("--save", "test.npz"), "overwrite the data"),
        (("--sheet", "sheet.doc"), ".png"),
        (("--save", "net.py/adv.npz"), "Cannot write"),
    ],
)
def test_a_mistake_is_named_before_any_attack(cli, files, options, message):
    done = cli(*EVAL, "--data", "test.npz", *options)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr and "examples of" not in done.stderr


def test_channels_last_data_is_refused_if_the_model_takes_both_orders(cli, files):
    Path("wide.py").write_text(
        "from torch import nn\ndef f(): return nn.Sequential(nn.Flatten(), nn.Linear(75, 2))"
    )
    np.savez("last.npz", x=np.random.default_rng(0).random((4, 5, 5, 3)), y=[0, 1, 0, 1])
    assert "N×H×W×C" in cli("eval", "--model", "wide.py:f", "--data", "last.npz", "--eps", "0.1").stderr


CHECKPOINTS = {
    "DataParallel": weights(prefix="module."),
    "compiled": weights(prefix="_orig_mod.module."),
    "Lightning": {"epoch": 3, "state_dict": weights(prefix="net.") | {"criterion.weight": torch.ones(4)}},
    "script": {
        "model": weights(),
        "optimizer": {"state": {0: {"momentum_buffer": torch.ones(4, 16)}}},
        "args": argparse.Namespace(lr=0.1),
        "best": np.float64(0.9),
    },
}


def network():
    return nn.ModuleDict({"fc": nn.Linear(16, 4)})


@pytest.mark.parametrize("kind", [*CHECKPOINTS, "safetensors", "Flower"])
@pytest.mark.parametrize(
    "wrap", [lambda net: net, lambda net: nn.Sequential(nn.Identity(), nn.DataParallel(net))]
)
def test_weights_load_as_people_save_them(kind, wrap, tmp_path):
    path = tmp_path / ("w.npz" if kind == "Flower" else "w.bin")
    if kind == "Flower":
        np.savez(path, *weights().values())
    elif kind == "safetensors":
        save_file(weights(), path)
    else:
        torch.save(CHECKPOINTS[kind], path)
    load_weights(wrap(net := network()), str(path))
    torch.testing.assert_close(dict(net.state_dict()), weights(), rtol=0, atol=0)


def test_weights_that_do_not_fit_or_hold_code_are_refused(tmp_path):
    path = tmp_path / "w.pt"
    cases = [
        ("pickled object", {"model": weights(), "hook": Payload(tmp_path / "ran")}),
        ("pickled object", network()),
        ("lacks fc.bias", {"fc.weight": torch.ones(4, 16)}),
        (r"fc.weight is \(4, 8\)", weights() | {"fc.weight": torch.ones(4, 8)}),
        ("no place for bn.weight", weights() | {"bn.weight": torch.ones(4)}),
        (r"several models.*w\.pt:ema", {"model": weights(), "ema": weights(1)}),
    ]
    for message, content in cases:
        torch.save(content, path)
        with pytest.raises(BenchError, match=message):
            load_weights(network(), str(path))
    assert not (tmp_path / "ran").exists()
    load_weights(net := network(), f"{path}:ema")
    assert torch.equal(net.fc.weight, weights(1)["fc.weight"])


OWN_MODEL = """
from torch import nn

def build(num_classes):
    body = nn.Flatten(), nn.LazyLinear(8), nn.BatchNorm1d(8)
    return nn.Sequential(*body, nn.Linear(8, num_classes), nn.Softmax(1))
"""
OWN_SUITE = """
data = "clinic.npz"
model = "own.py:build"
client_column = "site"
eps = 0.3
attacks = ["pgd-5"]
train_steps = 1
[defences.fedcart]
matching_steps = 2
"""


def test_a_suite_with_its_own_data_clients_and_model_and_then_its_run_evaluated(cli):
    examples = examples_for(Linear(3), 90)
    Path("lab").mkdir()
    np.savez("lab/clinic.npz", x=examples.inputs, y=examples.labels + 1, site=np.arange(90) % 2)
    Path("lab/own.py").write_text(OWN_MODEL)
    Path("lab/clinic.toml").write_text(OWN_SUITE)

    (record,) = bench.run("lab/clinic.toml", "fedcart", profile="smoke")
    assert record.evaluation.class_names == ["1", "2", "3"] and len(record.data.client_counts) == 2
    (run,) = Path("runs/clinic").iterdir()
    for data in ((), ("--data", "lab/clinic.npz")):
        again = row(cli("eval", "--model", run, *data, "--json"))
        assert (again["n"], again["suite"], again["method"]) == (
            len(record.evaluation.labels),
            "clinic",
            "fedcart",
        )
        assert (again["natural"], again["worst_case"]) == (
            record.scores["natural"],
            record.scores["worst_case"],
        )

    np.savez("new.npz", x=examples.inputs, y=examples.labels + 1)
    by_run = row(cli("eval", "--model", run, "--data", "new.npz", "--json"))
    np.savez("new.npz", x=examples.inputs, y=examples.labels)
    options = ("--weights", run / "checkpoint/model.safetensors", "--eps", 0.3, "--attack", "pgd-5", "--json")
    by_file = row(cli("eval", "--model", "lab/own.py:build", "--data", "new.npz", *options))
    assert by_run["n"] == 90 and by_run["per_class"] == by_file["per_class"]

    Path("lab/own.py").write_text(OWN_MODEL.replace("nn.Softmax(1)", "nn.Tanh()"))
    with pytest.raises(BenchError, match="must end in a linear layer"):
        bench.run("lab/clinic.toml", "fedcart", profile="smoke")
    with pytest.raises(BenchError, match="Did you mean 'calfat-cnn'"):
        bench.run("lab/clinic.toml", "fat", profile="smoke", overrides={"model": "calfat_cnn"})


def built(name, shape, classes=3):
    model = build_image_model(name, shape, classes).eval()
    x = torch.rand(3, *shape)
    assert model.head.out_features == classes
    torch.testing.assert_close(model.head(model.features(x)), model(x))
    return model


def test_a_torchvision_name_on_grey_images():
    assert built("shufflenet_v2_x0_5", (1, 8, 8)).head.in_features == 1024


def test_a_hub_image_model_gets_its_own_preprocessing_and_label_order(cli):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    labels = {0: "tabby, tabby cat", 1: "Beagle"}
    config = ViTConfig(image_size=8, patch_size=4, id2label=labels, initializer_range=1.0, **sizes)
    network = ViTForImageClassification(config).eval()
    processor = ViTImageProcessor(
        size={"height": 8, "width": 8}, image_mean=[0.2, 0.5, 0.7], image_std=[0.1, 0.2, 0.4]
    )
    network.save_pretrained("vit")
    processor.save_pretrained("vit")
    x = torch.randint(256, (30, 3, 8, 8), dtype=torch.uint8)
    logits = network(**processor(list(x), return_tensors="pt")).logits
    np.savez("pets.npz", x=x, y=np.array(["tabby", "beagle"])[logits.argmax(1)])

    from bench.loading.hub_image_models import load_hub_model

    torch.testing.assert_close(load_hub_model("vit")[0](x / 255), logits, atol=1e-4, rtol=1e-4)
    assert (
        row(cli("eval", "--model", "vit", "--data", "pets.npz", "--eps", 1, "--attack", "cw", "--json"))[
            "natural"
        ]
        == 1
    )
    built("vit", (1, 4, 4))


def test_a_text_model_from_a_folder_and_in_memory(cli):
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = BertForSequenceClassification(
        BertConfig(id2label={0: "POS", 1: "NEG"}, initializer_range=1.0, **sizes)
    )
    texts = [" ".join(["word", str(n)] * (1 + n % 3)) for n in range(12)]
    y = model.eval()(**tokenizer(texts, padding=True, return_tensors="pt")).logits.argmax(1)
    assert 0 < y.sum() < 12
    model.train().save_pretrained("bert")
    tokenizer.save_pretrained("bert")
    Path("t.csv").write_text(
        "Text;Label\n" + "".join(f"{t};{('pos', 'neg')[n]}\n" for t, n in zip(texts, y, strict=True))
    )

    from_folder = row(
        cli("eval", "--model", "bert", "--data", "t.csv", "--eps", 2, "--attack", "cw", "--json")
    )
    in_memory = bench.evaluate(model, texts, y, tokenizer=tokenizer, eps=2, attacks=["cw"])
    assert from_folder["natural"] == in_memory.natural == 1 and model.training
    assert from_folder["worst_case"] == in_memory.worst_case < 0.5
    ones = bench.evaluate(model, texts, [1] * 12, tokenizer=tokenizer, eps=0, attacks=["fgsm"])
    assert ones.natural == y.double().mean()
