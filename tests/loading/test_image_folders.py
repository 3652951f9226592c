"""Every image of a folder is read with its class and its depth, or the result or an error says why not."""

import struct
import zlib
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from made_images import images
from PIL import Image, features

from bench import BenchError


def write(root, *names):
    """Each file gets a grey level of its own, and the levels are returned by name."""
    levels = {}
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        levels[name] = 10 + 10 * len(levels)
        Image.new("L", (8, 8), levels[name]).save(root / name)
    return levels


def classes_of(source, split="train"):
    """The class of each grey level."""
    examples = getattr(source, split)
    names = [source.class_names[label] for label in examples.labels]
    return dict(zip(examples.inputs[:, 0, 0, 0].tolist(), names, strict=True))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainData", "Validation Images"),
        ("trainset", "TEST-2020"),
    ],
)
def test_splits_go_by_the_words_in_their_names(train, test, tmp_path):
    write(tmp_path, f"{train}/cats/1.png", f"{train}/dogs/1.png", f"{test}/dogs/1.png", "seg_pred/1.png")
    source = images(tmp_path)
    assert (classes_of(source), classes_of(source, "test")) == ({10: "cats", 20: "dogs"}, {30: "dogs"})
    assert "seg_pred" in source.notes[0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["lernen/cats", "lernen/dogs", "pruefen/cats", "pruefen/dogs"], "outer folders or the inner"),
        (["cats/train", "cats/test", "dogs/train", "dogs/test"], "outer folders or the inner"),
        (["train", "test", "unlabelled"], "named as splits"),
        (["training_set", "test_set"], "named as splits"),
        (["train/steam", "train/diesel", "car", "bus"], "may be a split, or a class"),
        (["train/cat", "train/dog", "test/cats", "test/dog"], "'cats' has no training examples"),
        (["train/cat", "train/dog", "test/Cat"], "'Cat' has no training examples"),
        (["train_a/cat", "train_b/dog", "test/cat"], "two train splits"),
        (["."], "in no class's folder"),
    ],
)
def test_a_layout_that_can_be_misread_is_refused(names, message, tmp_path):
    write(tmp_path, *(f"{name}/1.png" for name in names))
    with pytest.raises(BenchError, match=message):
        images(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["A", "a", "B", "b"],
        ["01", "1", "1.0"],
        ["-", "nan", "0.5", "-1"],
        ["test_tube", "train", "car"],
    ],
)
def test_each_folder_is_a_class(names, tmp_path):
    (tmp_path / "A").mkdir()
    if (tmp_path / "a").exists():
        pytest.skip("this file system ignores letter case")
    write(tmp_path, *(f"{name}/1.png" for name in names))
    assert classes_of(images(tmp_path)) == {10 + 10 * row: name for row, name in enumerate(names)}


def test_every_format_of_pillow_and_every_linked_folder_is_read(tmp_path):
    suffixes = ["jfif", "jpe", "tga", "pnm", *(["avif"] if "avif" in features.get_supported() else [])]
    write(tmp_path, "elsewhere/1.png", *(f"data/{suffix}/1.{suffix}" for suffix in suffixes))
    (tmp_path / "data/tga/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/tga/notes.txt").write_text("not an image")
    source = images(tmp_path / "data")
    assert sorted(classes_of(source).values()) == sorted([*suffixes, "tga"])
    assert "notes.txt" in source.notes[0]

    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    with pytest.raises(BenchError, match="link to a folder that holds it"):
        images(tmp_path / "data")


def test_a_class_of_unreadable_files_is_not_dropped(tmp_path):
    write(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "c").mkdir()
    (tmp_path / "c/scan.dcm").write_bytes(b"DICM")
    with pytest.raises(BenchError, match=r"holds no image.*scan\.dcm"):
        images(tmp_path)


def test_repeated_images_are_kept_once_and_never_in_both_splits(tmp_path):
    levels = np.array([10, 10, 20, 20, 30, 40, 50], np.uint8)
    x = np.broadcast_to(levels[:, None, None], (7, 2, 2))
    np.savez(tmp_path / "d.npz", x_train=x, y_train=list("aaabbab"), x_test=x[5:6] / 255, y_test=["a"])
    source = images(tmp_path / "d.npz")
    assert (classes_of(source), classes_of(source, "test")) == ({10: "a", 30: "b", 50: "b"}, {40: "a"})
    assert len(source.train) == 3 and source.notes[0].startswith("4 rows")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_cut_out_is_put_on_white(mode, tmp_path):
    write(tmp_path, "b/1.png")
    image = Image.new(mode, (8, 8))
    options = {"transparency": 0} if mode == "P" else {}
    if mode == "P":
        image.putpalette([9, 9, 9, 0, 0, 0])
    image.putpixel((0, 0), {"RGBA": (0, 0, 0, 255), "LA": (0, 255), "P": 1}[mode])
    (tmp_path / "a").mkdir()
    image.save(tmp_path / "a/1.png", **options)
    train = images(tmp_path).train
    assert train.inputs[train.labels == 0][0, 0].flatten().tolist() == [0] + [255] * 63


def write_png(path, values):
    """Pillow cannot write 16-bit colour. This follows the PNG specification, with its Up filter."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    lines = values.astype(">u2").view(np.uint8).reshape(height, -1)
    filtered = b"".join(b"\2" + line.tobytes() for line in np.diff(lines, axis=0, prepend=np.uint8(0)))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(filtered)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize(("suffix", "channels"), [("png", 1), ("png", 3), ("png", 4), ("tif", 1), ("pgm", 1)])
def test_sixteen_bits_are_kept(suffix, channels, tmp_path):
    write(tmp_path, "b/1.png")
    values = np.random.default_rng(0).integers(1000, 1400, (8, 8, channels))
    values[..., 3:] = 65535
    (tmp_path / "a").mkdir()
    file = tmp_path / f"a/1.{suffix}"
    if suffix == "png":
        write_png(file, values)
    elif suffix == "pgm":
        file.write_bytes(b"P5 8 8 65535\n" + values.astype(">u2").tobytes())
    else:
        Image.fromarray(values[..., 0].astype(np.uint16)).save(file)
    train = images(tmp_path).train
    deep, plain = train.inputs[train.labels.argsort()].numpy()
    np.testing.assert_allclose(deep, values[..., :3].transpose(2, 0, 1) / 65535, atol=1e-7)
    np.testing.assert_allclose(plain, 10 / 255, atol=1e-7)
    resized = images(tmp_path, image_size=4).train
    assert resized.inputs[resized.labels == 0].mean() == pytest.approx(deep.mean(), rel=0.01)


def test_a_depth_that_pillow_would_cut_is_refused(tmp_path):
    write(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "a/2.ppm").write_bytes(b"P6 8 8 65535\n" + bytes(8 * 8 * 6))
    with pytest.raises(BenchError, match=r"2\.ppm.*cut it to 8 bits"):
        images(tmp_path)
    (tmp_path / "a/2.ppm").unlink()
    write_png(tmp_path / "a/2.png", np.ones((8, 8, 2), int))
    with pytest.raises(BenchError, match=r"2\.png.*cut it to 8 bits"):
        images(tmp_path)


def test_images_that_cannot_fit_in_memory_are_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100_000_000))
    write(tmp_path, *(f"{name}/{row}.png" for name in "ab" for row in range(4)))
    with pytest.raises(BenchError, match=r"8 images.*4096×4096.*Lower image_size"):
        images(tmp_path, image_size=4096)
