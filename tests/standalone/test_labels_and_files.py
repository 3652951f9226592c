"""Evaluations whose labels are the model's own answers, so that natural accuracy must be 1."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from text_models import make_network, make_tokenizer, save_base
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import bench
from bench import BenchError
from bench.loading.weight_files import load_weights

QUICK = {"eps": 0, "attacks": ["fgsm"]}
OPTIONS = ("--eps", 0, "--attack", "fgsm", "--json")
# Output k is pixel k, so that the answer is the brightest pixel.
BRIGHTEST = "from torch import nn\ndef build(): return nn.Flatten()"


def lit(outputs, count):
    x = torch.full((len(outputs), 3, 1, count // 3), 0.2)
    x.flatten(1)[range(len(outputs)), outputs] = 0.8
    return x


def write_folders(root, names, absent=()):
    for output, image in enumerate(lit(range(len(names)), len(names))):
        if names[output] not in absent:
            Path(root, names[output]).mkdir(parents=True)
            pixels = (255 * image).byte().permute(1, 2, 0).numpy()
            Image.fromarray(pixels).save(Path(root, names[output], "1.png"))
    Path("m.py").write_text(BRIGHTEST)


def row(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_numbered_folders_with_one_missing_need_the_order(cli):
    order = sorted(map(str, range(12)))
    write_folders("d", order, absent=["5"])
    command = ("eval", "--model", "m.py:build", "--data", "d", *OPTIONS)
    assert "ImageFolder" in cli(*command).stderr
    result = row(cli(*command, "--classes", ",".join(order), "--save", "adv.npz"))
    assert (result["natural"], result["n"], result["classes_matched"]) == (1, 11, "by name")
    assert row(cli(*command, "--classes", ",".join(order), "--data", "adv.npz"))["natural"] == 1


@pytest.mark.parametrize("line", ["{}", "{} crane, a bird"])
def test_the_classes_may_be_in_a_file(line, cli):
    order = [f"n0200000{number}" for number in (4, 2, 5, 0, 1, 3)]
    write_folders("d", order, absent=order[1:4])
    Path("names.txt").write_text(
        "\ufeff" + "".join(line.format(name) + "\r\n" for name in order), "utf-8", newline=""
    )
    command = ("eval", "--model", "m.py:build", "--data", "d", *OPTIONS)
    assert row(cli(*command, "--classes", "names.txt"))["natural"] == 1
    assert "Cannot read the class names in none.txt" in cli(*command, "--classes", "none.txt").stderr


def test_a_class_that_only_the_training_split_has_keeps_its_output(cli):
    write_folders("d/train", ["A", "B", "a"])
    write_folders("d/test", ["A", "B", "a"], absent=["B"])
    Path("d/test/A/1.xml").touch()
    result = row(cli("eval", "--model", "m.py:build", "--data", "d", *OPTIONS))
    assert (result["natural"], result["n"], result["class_names"]) == (1, 2, ["A", "B", "a"])
    assert "1.xml" in result["notes"][0]


@pytest.mark.parametrize("names", [["a", "A", "-"], [-1, 0.5, 1], ["nan", "en", "²"]])
def test_any_name_that_the_user_declares_is_a_class(names):
    y = [names[output] for output in (2, 0, 1)]
    assert bench.evaluate(nn.Flatten(), lit([2, 0, 1], 3), y, class_names=names, **QUICK).natural == 1


def test_class_names_without_an_order_are_refused():
    with pytest.raises(BenchError, match="in order"):
        bench.evaluate(nn.Flatten(), lit([0], 3), ["a"], class_names={"b": 1, "a": 0, "c": 2}, **QUICK)


def text_model(names):
    """A model with these names, texts, and its answers by plain transformers."""
    network = make_network("bert", names).eval()
    tokenizer = make_tokenizer(ends=True)
    texts = [" ".join([word] * count) for word in ("the", "film", "is", "good") for count in (1, 2, 5)]
    with torch.no_grad():
        logits = torch.cat([network(**tokenizer(text, return_tensors="pt")).logits for text in texts])
        network.classifier.bias -= logits.mean(0)
    y = (logits - logits.mean(0)).argmax(1).tolist()
    assert len(set(y)) > 1
    return network, tokenizer, texts, y


@pytest.mark.parametrize(
    ("saved", "true"),
    [(["c#", "c", "c++"], None), (["🔥", "-", "📷"], None), (["a", "b", "c"], ["b", "c", "a"])],
)
def test_a_text_model_s_outputs_go_by_classes_and_else_by_id2label(saved, true, cli):
    network, tokenizer, texts, y = text_model(saved)
    network.save_pretrained("model")
    tokenizer.save_pretrained("model")
    lines = [f"{text},{(true or saved)[output]}\n" for text, output in zip(texts, y, strict=True)]
    Path("d.csv").write_text("text,label\n" + "".join(lines), "utf-8")
    classes = ("--classes", ",".join(true)) if true else ()
    assert row(cli("eval", "--model", "model", "--data", "d.csv", *classes, *OPTIONS))["natural"] == 1
    assert bench.evaluate(network, texts, y, tokenizer=tokenizer, class_names=true, **QUICK).natural == 1


def test_y_holds_indices_even_if_a_text_model_s_names_are_numbers():
    network, tokenizer, texts, y = text_model(["1", "2", "0"])
    assert bench.evaluate(network, texts, y, tokenizer=tokenizer, **QUICK).natural == 1
    loader = DataLoader(list(zip(texts, y, strict=True)), 5)
    assert bench.evaluate(network, loader, tokenizer=tokenizer, **QUICK).natural == 1


def test_advglue_s_labels_follow_the_model_s_order(cli, real_data):
    real_data("glue_sst2")
    rows = json.loads((real_data("advglue") / "dev_ann.json").read_text("utf-8"))["sst2"]
    network, tokenizer, _, _ = text_model(["NEUTRAL", "POSITIVE", "NEGATIVE"])
    network.classifier.bias.data[2] += 100
    network.save_pretrained("model")
    tokenizer.save_pretrained("model")
    options = ("--data", "glue_sst2", "--limit", 4, "--attack", "advglue", "--eps", 0, "--json")
    paired = row(cli("eval", "--model", "model", *options))["paired"]["advglue"]
    assert paired["accuracy"] == pytest.approx(np.mean([each["label"] == 0 for each in rows]))


def test_a_dataset_or_a_loader_gives_what_its_tensors_give():
    x = lit([0, 1, 2, 1, 0, 2, 2], 3)
    y = torch.tensor([0, 1, 2, 0, 0, 2, 1])
    dataset = TensorDataset(x, y)
    dicts = [{"image": image, "label": int(label), "id": 7} for image, label in dataset]
    state = torch.get_rng_state()
    for data in (dataset, dicts, DataLoader(dataset, 3), DataLoader(dicts, 2), DataLoader(dataset, None)):
        result = bench.evaluate(nn.Flatten(), data, **QUICK)
        assert result.evaluation.clean.tolist() == [True, True, True, False, True, True, False]
    assert bench.evaluate(nn.Flatten(), DataLoader(dataset, 3, shuffle=True), **QUICK).natural == 5 / 7
    assert torch.equal(torch.get_rng_state(), state)
    for data, message in [
        (DataLoader(dataset, 3, drop_last=True), "drop_last"),
        (TensorDataset(x, y, y), "pair of an input and its label"),
        (x, "Give y"),
    ]:
        with pytest.raises(BenchError, match=message):
            bench.evaluate(nn.Flatten(), data, **QUICK)


def test_an_image_folder_that_lacks_a_class_does_not_shift_the_others(scratch):
    names = ["ant", "bee", "cow"]
    write_folders("d", names, absent=["ant"])
    loader = DataLoader(ImageFolder("d", ToTensor()))
    with pytest.raises(BenchError, match="class_names"):
        bench.evaluate(nn.Flatten(), loader, **QUICK)
    assert bench.evaluate(nn.Flatten(), loader, class_names=names, **QUICK).natural == 1
    with pytest.raises(BenchError, match="ToTensor"):
        bench.evaluate(nn.Flatten(), ImageFolder("d"), class_names=names, **QUICK)


@pytest.mark.parametrize("own_test_split", [False, True])
def test_a_run_s_saved_examples_name_the_rows_of_the_user_s_file(own_test_split, cli):
    x = np.random.default_rng(0).random((60, 1, 4, 4), np.float32)
    y = np.arange(60) % 3 + 1
    arrays = (
        {"x_train": 1 - x, "y_train": y, "x_test": x, "y_test": y} if own_test_split else {"x": x, "y": y}
    )
    np.savez("d.npz", **arrays)
    Path("s.toml").write_text('data = "d.npz"\nmodel = "mlp"\neps = 0.1\nattacks = ["fgsm"]\nclients = 2')
    bench.run("s.toml", "fedavg", profile="smoke")
    (run,) = Path("runs/s").iterdir()
    first = row(cli("eval", "--model", run, *OPTIONS, "--save", "adv.npz"))
    saved = np.load("adv.npz")
    assert np.array_equal(saved["x"], x[saved["index"]])
    assert saved["output_names"][saved["y"]].astype(int).tolist() == y[saved["index"]].tolist()
    assert row(cli("eval", "--model", run, "--data", "adv.npz", *OPTIONS))["per_class"] == first["per_class"]


def test_weights_from_before_torch_1_6_load_or_say_how_to_convert_them(tmp_path):
    saved = nn.Linear(2, 2)
    loaded = nn.Linear(2, 2)
    path = tmp_path / "old.pt"
    torch.save(saved.state_dict(), path, _use_new_zipfile_serialization=False)
    try:
        load_weights(loaded, str(path))
    except BenchError as error:
        assert "before torch 1.6" in str(error) and "weights_only=False" in str(error)
        torch.save(torch.load(path, map_location="cpu", weights_only=False), path)
        load_weights(loaded, str(path))
    assert torch.equal(loaded.weight, saved.weight)


def test_a_text_run_on_other_texts_matches_its_classes_by_name(cli, tmp_path):
    lines = [f"{'the ' * count}film is {label},{label}\n" for count in range(20) for label in ("good", "bad")]
    Path("d.csv").write_text("text,label\n" + "".join(lines))
    Path("good.csv").write_text("text,label\n" + "".join(lines[::2]).replace(",good", ",GOOD"))
    Path("all.csv").write_text(Path("d.csv").read_text())
    base = Path(save_base(tmp_path / "base", "bert")).as_posix()
    Path("s.toml").write_text(f'data = "d.csv"\nmodality = "text"\nmodel = "{base}"\neps = 0.1\nclients = 2')
    bench.run("s.toml", "fedavg", profile="smoke", attacks=["fgsm"])
    (run,) = Path("runs/s").iterdir()
    whole, part = (
        row(cli("eval", "--model", run, "--data", data, *OPTIONS)) for data in ("all.csv", "good.csv")
    )
    assert (part["n"], part["natural"]) == (20, whole["per_class"]["natural"][1])
