"""Built-in image data: where it is found, its cache, and the files that torchvision keeps."""

import gzip
import hashlib
import json
import pickle
import shutil
import socket
import struct

import numpy as np
import pytest
from made_images import Payload, by_image, by_image_of, images
from PIL import Image
from torchvision.datasets import CIFAR10, CIFAR100, SVHN, FashionMNIST

from bench import BenchError
from bench.images import data_sets as built_in
from bench.images.data_sets import load_image_set

RNG = np.random.default_rng(0)
X, Y = RNG.integers(0, 256, (12, 3, 32, 32), dtype=np.uint8), np.arange(12) % 10
NAMES = [f"class {label}" for label in range(10)]


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("BENCH_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(built_in, "SYSTEM_DATA", tmp_path / "system")
    return tmp_path / "data"


def check(source, x=X):
    assert by_image(source.train, source.train.labels.tolist()) == by_image_of(x[:10], Y[:10])
    assert by_image(source.test, source.test.labels.tolist()) == by_image_of(x[10:], Y[10:])


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def write_cifar(monkeypatch):
    """Writes small batches, and gives torchvision their checksums as the published ones."""

    def write(folder, kind=CIFAR10, labels_key="labels"):
        folder.mkdir(parents=True)
        train = np.split(np.arange(10), len(kind.train_list))
        for listed, parts in (("train_list", train), ("test_list", [[10, 11]])):
            names = [name for name, _ in getattr(kind, listed)]
            for name, rows in zip(names, parts, strict=True):
                batch = {"data": X[rows].reshape(-1, 3072), labels_key: Y[rows].tolist()}
                (folder / name).write_bytes(pickle.dumps(batch))
            monkeypatch.setattr(kind, listed, [[name, md5(folder / name)] for name in names])
        meta = folder / kind.meta["filename"]
        meta.write_bytes(pickle.dumps({kind.meta["key"]: NAMES}))
        monkeypatch.setitem(kind.meta, "md5", md5(meta))

    return write


@pytest.mark.parametrize("home", ["cifar-10-batches-py", "cifar10/cifar-10-batches-py", "cifar10"])
def test_cifar10_is_read_where_torchvision_keeps_it(root, home, write_cifar):
    write_cifar(root / home)
    check(load_image_set("cifar10"))
    check(images(root / home))
    assert load_image_set("cifar10").class_names == NAMES


def test_cifar100_takes_the_fine_labels(root, write_cifar):
    write_cifar(root / "cifar-100-python", CIFAR100, "fine_labels")
    check(load_image_set("cifar100"))


@pytest.mark.parametrize("name", ["data_batch_3", "test_batch", "batches.meta"])
def test_a_batch_that_holds_code_is_refused_and_never_run(root, name, write_cifar):
    write_cifar(folder := root / "cifar-10-batches-py")
    (folder / name).write_bytes(pickle.dumps({"data": Payload(root / "ran")}))
    with pytest.raises(BenchError, match="not the published ones"):
        load_image_set("cifar10")
    assert not (root / "ran").exists()
    (folder / name).unlink()
    with pytest.raises(BenchError, match=f"{name} is missing"):
        load_image_set("cifar10")


GREY = X[:, :1, :28, :28]


def write_idx(folder, gzipped):
    folder.mkdir(parents=True)
    for split, rows in (("train", slice(10)), ("t10k", slice(10, None))):
        for kind, values in (("images-idx3", GREY[rows, 0]), ("labels-idx1", Y[rows].astype(np.uint8))):
            content = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.tobytes()
            path = folder / f"{split}-{kind}-ubyte{'.gz' * gzipped}"
            path.write_bytes(gzip.compress(content) if gzipped else content)


def test_fashion_mnist_in_torchvision_s_layout(root):
    write_idx(root / "FashionMNIST/raw", gzipped=False)
    theirs, ours = FashionMNIST(root), load_image_set("fashion_mnist")
    assert by_image(ours.train, ours.train.labels.tolist()) == by_image_of(
        theirs.data.numpy(), theirs.targets
    )
    assert ours.class_names == theirs.classes
    path = root / "FashionMNIST/raw/t10k-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(BenchError, match="raw is damaged"):
        load_image_set("fashion_mnist")


def test_fashion_mnist_as_debian_installs_it(root, monkeypatch):
    write_idx(folder := built_in.SYSTEM_DATA / "fashion-mnist", gzipped=True)
    check(load_image_set("fashion_mnist"), GREY)
    monkeypatch.setattr(built_in, "SYSTEM_DATA", root / "nowhere")
    (root / "fashion_mnist").symlink_to(folder)
    check(load_image_set("fashion_mnist"), GREY)


@pytest.mark.skipif(
    not (built_in.SYSTEM_DATA / "fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)
def test_the_real_fashion_mnist(monkeypatch):
    monkeypatch.delenv("BENCH_DATA", raising=False)
    source = load_image_set("fashion_mnist")
    assert source.train.labels.bincount().tolist() == [6000] * 10
    assert source.test.labels.bincount().tolist() == [1000] * 10
    assert source.train.inputs.numpy().mean() / 255 == pytest.approx(0.2860, abs=1e-4)


def test_svhn_s_label_10_is_the_digit_0(root, monkeypatch):
    from scipy.io import savemat

    for name, rows in (("train", slice(10)), ("test", slice(10, None))):
        labels = np.where(Y[rows] == 0, 10, Y[rows]).astype(np.uint8)[:, None]
        savemat(root / f"{name}_32x32.mat", {"X": X[rows].transpose(2, 3, 1, 0), "y": labels})
        file = f"{name}_32x32.mat"
        monkeypatch.setitem(SVHN.split_list, name, ["", file, md5(root / file)])
    check(load_image_set("svhn"))
    (root / "test_32x32.mat").write_bytes(b"<html>Not found</html>")
    with pytest.raises(BenchError, match="not the published ones"):
        load_image_set("svhn")


def test_parquet_is_decoded_once_and_gives_the_same_data_as_the_batches(root, monkeypatch, write_cifar):
    import datasets

    (root / "cifar10").mkdir()
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=NAMES))

    def write(split, x, y):
        columns = {"img": [Image.fromarray(each.transpose(1, 2, 0)) for each in x], "label": y}
        datasets.Dataset.from_dict(columns, features).to_parquet(root / f"cifar10/{split}.parquet")

    write("train", X[9::-1], Y[9::-1])
    write("test", X[10:], Y[10:])
    decoded, decode = [], built_in._decode
    monkeypatch.setattr(built_in, "_decode", lambda name: decoded.append(name) or decode(name))
    first = load_image_set("cifar10")
    check(load_image_set("cifar10"))
    assert len(decoded) == 1

    (cached,) = (root.parent / "cache/images").iterdir()
    cached.write_bytes(cached.read_bytes()[:-1] + b"\x55")
    check(load_image_set("cifar10"))
    assert len(decoded) == 2

    write("test", X[10:], Y[10:] + 1)
    assert sorted(load_image_set("cifar10").test.labels.tolist()) == [1, 2]
    write_cifar(root / "cifar10/cifar-10-batches-py")
    assert load_image_set("cifar10").hash == first.hash


@pytest.fixture
def unreachable_hub(tmp_path, monkeypatch):
    """Returns the time-outs of the questions put to the Hub. Any other use of the network fails the test."""
    import datasets
    from huggingface_hub import HfApi

    asked = []

    def unreachable(self, name, timeout):
        asked.append(timeout)
        raise ConnectionError("no route to host")

    monkeypatch.setattr(HfApi, "dataset_info", unreachable)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"{host} was looked up"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    return asked


def test_missing_data_names_both_ways_after_one_short_question(root, cli, monkeypatch, unreachable_hub):
    done = cli("run", "--suite", "cifar10-lt", "--profile", "smoke")
    assert done.returncode == 1 and unreachable_hub == [5]
    for words in ("BENCH_DATA", "'cifar10' subfolder", "uoft-cs/cifar10", "no route to host"):
        assert words in done.stderr

    monkeypatch.setenv("BENCH_DATA", str(root / "typo"))
    with pytest.raises(BenchError, match="not a folder"):
        load_image_set("cifar10")


def test_a_hub_id_is_passed_to_datasets_with_its_configuration(root, monkeypatch):
    import datasets
    from huggingface_hub import HfApi

    table = datasets.Dataset.from_dict(
        {"image": [Image.fromarray(x.transpose(1, 2, 0)) for x in X], "label": Y}
    )
    hub = {("lab/scans", "small"): {"train": table.select(range(10)), "test": table.select([10, 11])}}
    monkeypatch.setattr(HfApi, "dataset_info", lambda *_, **__: None)
    monkeypatch.setattr(datasets, "load_dataset", lambda *key: hub[key])
    check(images("lab/scans:small"))


def write_repository(folder, config, image_column):
    """The Hub's layout: a card that lists each split's Parquet files."""
    import datasets

    (folder / config).mkdir(parents=True)
    features = datasets.Features({image_column: datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    for split, rows in (("train", slice(10)), ("test", slice(10, None))):
        columns = {image_column: [Image.fromarray(x.transpose(1, 2, 0)) for x in X[rows]], "label": Y[rows]}
        datasets.Dataset.from_dict(columns, features).to_parquet(folder / config / f"{split}-0.parquet")

    def write_card(*splits):
        files = [{"split": split, "path": f"{config}/{split}-*"} for split in splits]
        card = f"---\nconfigs:\n- config_name: {config}\n  data_files: {json.dumps(files)}\n---\n"
        (folder / "README.md").write_text(card)

    write_card("train", "test")
    return write_card


@pytest.mark.parametrize("offline", [True, False], ids=["HF_HUB_OFFLINE", "no network"])
def test_what_datasets_has_cached_needs_no_hub(root, tmp_path, monkeypatch, unreachable_hub, offline):
    import datasets

    write_repository(tmp_path / "cifar10", "plain_text", "img")
    datasets.load_dataset(str(tmp_path / "cifar10"))
    # Where a download of uoft-cs/cifar10 by any other program would lie.
    (tmp_path / "datasets/cifar10").rename(tmp_path / "datasets/uoft-cs___cifar10")
    shutil.rmtree(tmp_path / "cifar10")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", offline)
    check(load_image_set("cifar10"))
    assert unreachable_hub == ([] if offline else [5])
    assert offline == datasets.config.HF_HUB_OFFLINE
    with pytest.raises(BenchError, match="HF_HUB_OFFLINE" if offline else "no route to host"):
        load_image_set("cifar100")


def test_svhns_extra_split_is_never_opened(root):
    write_card = write_repository(root / "svhn", "cropped_digits", "image")
    write_card("train", "test", "extra")
    (root / "svhn/cropped_digits/extra-0.parquet").write_bytes(b"Reading this fails.")
    source = load_image_set("svhn")
    check(source)
    assert source.class_names == NAMES
