"""`bench export`, and runs on what it writes."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch

import bench
from bench.core.modality import load_source
from bench.data.split import make_split
from bench.images import data_sets as built_in
from bench.images.export_file import load_export
from bench.loading.image_cache import Decoded
from bench.suites.suite import load_suite

SUITE = """
data = "svhn"
model = "mlp"
rounds = 1
rho = 5
head_size = 60
test_size = 30
clients = 2
train_steps = 1
eps = 0.01
attacks = ["fgsm"]
track_every = 1
track_size = 40
track_attack = "fgsm"
"""
EXPORT = Path("out/svhn-export.safetensors")


@pytest.fixture
def machines(cli, tmp_path, monkeypatch):
    """Random images stand in for the download, until `go_offline` takes it away."""

    class Machines:
        channels = 3

        def download(self, name):
            rng = np.random.default_rng(0)
            images = rng.integers(0, 256, (1000, self.channels, 6, 5), dtype=np.uint8)
            labels = np.arange(1000) % 4
            return Decoded((images[:900], labels[:900]), (images[900:], labels[900:]), list("abcd"))

        def go_offline(self):
            monkeypatch.setenv("BENCH_DATA", str(tmp_path / "out"))
            monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "empty cache"))
            monkeypatch.setattr(built_in, "_decode", lambda name: pytest.fail("It needed the network."))

    machines = Machines()
    Path("tiny.toml").write_text(SUITE)
    monkeypatch.delenv("BENCH_DATA", raising=False)
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(built_in, "SYSTEM_DATA", tmp_path / "system")
    monkeypatch.setattr(built_in, "_decode", machines.download)
    return machines


def export(cli, *options):
    done = cli("export", "--suite", "tiny.toml", "--out", "out", *options)
    assert done.stdout == f"{EXPORT}\n", done.stderr
    return done


def split_of(seed, suite="tiny.toml", **overrides):
    settings = load_suite(suite, "paper").settings(overrides=overrides)
    return make_split(load_source(settings), settings, seed)


def parts_of(split):
    return split.train, split.test, split.tracked.examples


def assert_equal(split, expected):
    assert (split.data, split.class_names) == (expected.data, expected.class_names)
    for found, wanted in zip(parts_of(split), parts_of(expected), strict=True):
        assert torch.equal(found.inputs, wanted.inputs) and torch.equal(found.labels, wanted.labels)


@pytest.mark.parametrize("channels", [1, 3])
def test_an_export_gives_the_same_splits_from_just_their_examples(cli, machines, channels):
    machines.channels = channels
    splits = [split_of(seed) for seed in (0, 3)]
    export(cli, "--seed", 0, "--seed", 3)
    machines.go_offline()
    assert_equal(split_of(0), splits[0])
    assert_equal(split_of(3), splits[1])

    parts = [part for split in splits for part in parts_of(split)]
    needed = {image.numpy().tobytes() for part in parts for image in part.inputs}
    source, held = load_export(EXPORT, "svhn"), set()
    for examples in (source.train, source.test):
        for row in range(len(examples)):
            with contextlib.suppress(bench.BenchError):
                held.add(examples[row : row + 1].inputs.numpy().tobytes())
    assert held == needed and len(held) < 500


def test_a_run_on_an_export_has_the_same_folder_weights_and_board(cli, machines):
    (whole,) = bench.run("tiny.toml", "fat", profile="paper", runs="whole")
    assert bench.export("tiny.toml", "out") == EXPORT
    machines.go_offline()
    (exported,) = bench.run("tiny.toml", "fat", profile="paper", runs="exported")
    (folder,) = Path("whole/tiny").iterdir()
    assert Path("exported/tiny", folder.name).is_dir()
    for field in ("data", "protocol", "weights_hash", "scores", "notes"):
        assert getattr(exported, field) == getattr(whole, field)


@pytest.mark.parametrize(
    "options", [("--seed", 0, "--seed", 1), ("--set", "test_size=90"), ("--set", "rho=1")]
)
def test_a_run_that_needs_other_examples_is_refused_before_it_starts(cli, machines, options):
    export(cli)
    machines.go_offline()
    done = cli("run", "--suite", "tiny.toml", "--profile", "paper", *options)
    assert done.returncode == 1 and "bench export" in done.stderr
    assert "holds only the examples of tiny, profile paper, seed 0" in done.stderr
    assert not Path("runs").exists()


def test_nothing_reads_an_export_as_the_whole_data_set(cli, machines):
    export(cli)
    machines.go_offline()
    Path("model.py").write_text("import torch\ndef build():\n    return torch.nn.Flatten()\n")
    done = cli("eval", "--model", "model.py:build", "--data", "svhn", "--eps", "0.01")
    assert done.returncode == 1 and "needs the whole data set" in done.stderr


def test_exporting_again_adds_to_the_file(cli, machines):
    first, second = split_of(0), split_of(1, split="validation")
    export(cli)
    export(cli, "--seed", 1, "--set", "split=validation")
    machines.go_offline()
    assert_equal(split_of(0), first)
    assert_equal(split_of(1, split="validation"), second)


def test_an_export_of_other_data_is_not_overwritten(cli, machines, monkeypatch):
    export(cli)
    before = EXPORT.read_bytes()
    machines.channels = 1
    monkeypatch.setenv("BENCH_CACHE", "another cache")
    done = cli("export", "--suite", "tiny.toml", "--out", "out")
    assert "other data" in done.stderr and EXPORT.read_bytes() == before
    with pytest.raises(bench.BenchError, match="an export of 'svhn', not of 'cifar10'"):
        load_export(EXPORT, "cifar10")


def test_damage_anywhere_is_named_and_exporting_again_mends_it(cli, machines):
    export(cli)
    good = EXPORT.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(0, len(good), 97)]
    whole_hash = split_of(0).data.hash.encode()
    for damaged in (*flipped, good.replace(whole_hash, b"0" * 16), good[:-1], b"", b"<html>"):
        EXPORT.write_bytes(damaged)
        with pytest.raises(bench.BenchError, match="is damaged"):
            load_export(EXPORT, "svhn")
    assert "is replaced" in export(cli).stderr
    assert EXPORT.read_bytes() == good


def test_the_whole_data_set_wins_over_an_export_beside_it(cli, machines, monkeypatch):
    expected = split_of(1)
    export(cli)
    monkeypatch.setenv("BENCH_DATA", "out")
    Path("out/svhn").mkdir()
    assert_equal(split_of(1), expected)


def test_other_data_is_refused_and_digits_need_nothing(cli, machines):
    for options in (("--suite", "agnews"), ("--suite", "tiny.toml", "--set", "data=mine.npz")):
        done = cli("export", *options, "--out", "out")
        assert done.returncode == 1 and "Only the built-in image data" in done.stderr
    assert "Cannot create" in cli("export", "--suite", "tiny.toml", "--out", "tiny.toml").stderr
    done = cli("export", "--suite", "digits-lt", "--out", "out")
    assert done.returncode == 0 and "needs no export" in done.stderr and not any(Path("out").iterdir())


def test_seed_0_of_cifar10_lt_takes_under_45_mb(real_data, tmp_path, monkeypatch):
    real_data("cifar10")
    expected = split_of(0, "cifar10-lt")
    assert bench.export("cifar10-lt", tmp_path, seeds=[0]).stat().st_size < 45_000_000
    monkeypatch.setenv("BENCH_DATA", str(tmp_path))
    assert_equal(split_of(0, "cifar10-lt"), expected)
    assert len(expected.test) == 10_000
