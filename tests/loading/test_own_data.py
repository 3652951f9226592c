"""Users' own files give the same examples however they were saved, or a message that names the cause."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from made_images import Payload, by_image, by_image_of, images
from PIL import Image

from bench import BenchError, Settings
from bench.core.modality import load_source
from bench.data.split import make_split
from bench.text.source import load_user_texts

ROWS = [
    ('Good, "really"; 10/10', "pos", "b"),
    ("NA", "neg", "a"),
    ("Two\nlines, café", "neg", "b"),
    ("null", "pos", "c"),
]


def texts(path, **values):
    source = load_user_texts(Settings(data=str(path), model="m", eps=0.1, modality="text", **values))
    owners = None if source.owners is None else source.owners.tolist()
    return list(source.train.texts), source.train.labels.tolist(), source.class_names, owners


def as_csv(rows=ROWS, header=("text", "label", "site"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return out.getvalue()


OBJECTS = [dict(zip(("text", "label", "site"), row, strict=True)) for row in ROWS]
SAVED = {
    "clean.csv": as_csv(),
    "excel.CSV": "\ufeffsep=;\r\n" + as_csv(delimiter=";", lineterminator="\r\n"),
    "tabs.tsv": as_csv(delimiter="\t"),
    "pipes.csv": as_csv(delimiter="|", quoting=csv.QUOTE_ALL),
    "title.csv": "Reviews by label, 2024\n\n" + as_csv() + ",,\n\n",
    "header.csv": as_csv(header=(" Text", "LABEL ", "Site")),
    "index.csv": as_csv([(n, *row, "") for n, row in enumerate(ROWS)], ("", "text", "label", "site", "")),
    "joined.csv": as_csv(ROWS[:2]) + as_csv(ROWS[2:]),
    "case.csv": as_csv([*ROWS[:3], ("null ", " POS", "c ")]).replace("POS", "pos "),
    "lines.jsonl": "\n\n".join(map(json.dumps, OBJECTS)),
    "array.json": json.dumps(OBJECTS, indent=2),
}


@pytest.mark.parametrize("name", [*SAVED, "table.parquet"])
def test_texts_read_the_same_however_they_were_saved(name, tmp_path):
    if name in SAVED:
        (tmp_path / name).write_bytes(SAVED[name].encode())
    else:
        import datasets

        datasets.Dataset.from_list(OBJECTS).to_parquet(tmp_path / name)
    expected = [(text,) for text, _, _ in ROWS], [1, 0, 0, 1], ["neg", "pos"], [1, 0, 1, 2]
    assert texts(tmp_path / name, client_column="site") == expected


@given(
    st.lists(st.text('ab ,;\t|"\n\\é', min_size=1).map(lambda text: f"x{text}x"), min_size=2, max_size=6),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives_any_separator(tmp_path_factory, cells, separator):
    path = tmp_path_factory.mktemp("csv") / "data.csv"
    # In a TSV file, the lines of such a text cannot be told from rows.
    assume(separator != "\t" or not any("\t" in cell and "\n" in cell for cell in cells))
    rows = [(cell, n % 2) for n, cell in enumerate(cells)]
    path.write_text(as_csv(rows, ("text", "label"), delimiter=separator), encoding="utf-8")
    assert texts(path)[:2] == ([(cell,) for cell in cells], [label for _, label in rows])


@pytest.mark.parametrize(
    ("labels", "expected", "names"),
    [
        (["10", "2.0", " 1", "2"], [2, 1, 0, 1], ["1", "2", "10"]),
        (["1.000e+00", "0E+00", "１", "1."], [1, 0, 1, 1], ["0", "1"]),
        (["ham.", "ham", "spam", "ham"], [0, 0, 1, 0], ["ham", "spam"]),
        (["Spam", "ham", "spam", "spam"], [1, 0, 1, 1], ["ham", "spam"]),
        (["none", "hate", "None", "none"], [1, 0, 1, 1], ["hate", "none"]),
    ],
)
def test_labels_are_numbered_by_value_or_by_name(labels, expected, names, tmp_path):
    (tmp_path / "d.csv").write_text(as_csv(list(zip("abcd", labels, strict=True)), ("review", "class")))
    assert texts(tmp_path / "d.csv")[1:3] == (expected, names)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,label\na,1\nb, and more,0\n", "line 3: it has 3 cells"),
        (b'text,label\n"a,1\nb,0\n', "line 2"),
        (b"text,label\na,1\n\nb,\n", "line 4: the label is missing"),
        (b"text,label\na,1\nb,NA\n", "line 3: the label is missing"),
        (b"text,label\na,1\nb,-1\n", "line 3: the label is -1"),
        (b"text,label\na,1\nb,1\nc,about 1\n", "line 4: the label is 'about 1', among numbers"),
        (b"date,label\n2024-01-05,1\n2024-01-06,0\n", "set input_columns"),
        (b"text,label\na,1\nb,0.5\n", "not a class"),
        (b"text,label\na,1\n,0\n", "line 3: 'text' must hold a text"),
        (b"text,label\na,1\nb,1\n", "two classes"),
        (b"text,label\na,1\nb,1\nc,0\nTotal,2\n", "line 5 seems to be a row of totals"),
        (b"text,label\na,cat\nb,dog\nc,cat\0\n", r"line 4: the label is cat\\x00"),
        (b"text,label\n", "no examples"),
        (b"", "no header row"),
        (b"a,1\nb,0\n", "no header row"),
        (b"text,label,Label\na,1,0\nb,0,1\n", "2 columns named"),
        (b"title,body,label\na,b,1\nc,d,0\n", "set input_columns"),
        ("text,label\ncafé,1\nb,0\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(content, message, tmp_path):
    (tmp_path / "d.csv").write_bytes(content)
    with pytest.raises(BenchError, match=message):
        texts(tmp_path / "d.csv")


def test_a_hub_layout_keeps_its_class_order_and_passes_over_withheld_labels(tmp_path):
    import datasets

    text, label = datasets.Value("string"), datasets.ClassLabel(names=["yes", "no"])
    features = datasets.Features(premise=text, hypothesis=text, label=label)
    for split, labels in {"train": [0, 1], "validation": [1, 1], "test": [-1, -1]}.items():
        columns = {"premise": ["a", "b"], "hypothesis": [split] * 2, "label": labels}
        datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / f"{split}-00000-of-00001.parquet")
    source = load_user_texts(Settings(data=str(tmp_path), model="m", eps=0.1, modality="text"))
    assert source.class_names == ["yes", "no"]
    assert (source.test.texts, source.test.labels.tolist()) == (
        [("a", "validation"), ("b", "validation")],
        [1, 1],
    )


X = np.random.default_rng(0).integers(0, 256, (12, 3, 6, 5), dtype=np.uint8)
Y = np.arange(12) % 3
SITES = np.array(["north", "south"])[np.arange(12) // 8]


def write_images(folder, rows=range(12), suffix=".png"):
    for row in rows:
        (folder / str(Y[row])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(X[row].transpose(1, 2, 0)).save(folder / str(Y[row]) / f"{row}{suffix}")


def test_images_read_the_same_however_they_were_saved(tmp_path):
    import datasets

    np.savez(tmp_path / "clean.npz", x=X, y=Y)
    np.savez_compressed(tmp_path / "floats.npz", X=X[::-1] / 255, Y=Y[::-1, None].astype(float))
    np.savez(tmp_path / "last.npz", images=np.asfortranarray(X.transpose(0, 2, 3, 1)), labels=np.eye(3)[Y])
    np.savez(tmp_path / "ints.npz", x=X.astype(">i4"), y=Y.astype("S"))
    write_images(tmp_path / "folder", range(6))
    write_images(tmp_path / "folder", range(6, 12), ".BMP")
    for junk in (".ipynb_checkpoints/a.png", "__MACOSX/0/._a.png", "0/Thumbs.db", "1/._3.png"):
        (tmp_path / "folder" / junk).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "folder" / junk).write_text("junk")
    write_images(tmp_path / "listed")
    rows = [(f"{Y[row]}\\{row}.png", Y[row]) for row in range(12)]
    (tmp_path / "listed/metadata.csv").write_text(as_csv(rows, ("file_name", "label")))
    pictures = [Image.fromarray(each.transpose(1, 2, 0)) for each in X]
    datasets.Dataset.from_dict({"picture": pictures, "label": Y}).to_parquet(tmp_path / "hub.parquet")

    sources = [images(path) for path in sorted(tmp_path.iterdir())]
    assert len(sources) == 7 and len({source.hash for source in sources}) == 1
    for source in sources:
        assert by_image(source.train, source.train.labels.tolist()) == by_image_of(X, Y)


def test_a_column_gives_each_example_its_client(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X, y_train=Y, site_train=SITES, x_test=255 - X[:3], y_test=Y[:3])
    settings = Settings(data=str(tmp_path / "d.npz"), model="mlp", eps=0.1, client_column="site")
    split = make_split(load_source(settings), settings, 0)
    held = [set(by_image(split.train[rows], rows)) for rows in split.clients]
    assert held == [set(by_image_of(X[:8], Y[:8])), set(by_image_of(X[8:], Y[8:]))]
    assert len(split.test) == 3


def test_a_client_column_beside_split_arrays_must_be_split_too(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X, y_train=Y, site=SITES, x_test=255 - X[:3], y_test=Y[:3])
    with pytest.raises(BenchError, match="'site' must be 'site_train'"):
        load_source(Settings(data=str(tmp_path / "d.npz"), model="mlp", eps=0.1, client_column="site"))


def test_a_test_split_that_lacks_a_class_keeps_the_labels(tmp_path):
    write_images(tmp_path / "Train", range(9))
    write_images(tmp_path / "val", [10, 11])
    for source in (images(tmp_path), images(tmp_path / "Train", test_data=str(tmp_path / "val"))):
        assert by_image(source.test, source.test.labels.tolist()) == by_image_of(X[10:], Y[10:])


def test_image_files_of_other_sizes_and_depths(tmp_path):
    for name, image in {
        "a": np.full((4, 4), 128 * 257, np.uint16),
        "b": np.full((9, 6), 7, np.uint8),
    }.items():
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / "1.png")
    with pytest.raises(BenchError, match=r"1.png is 6×9.*image_size"):
        images(tmp_path)
    train = images(tmp_path, image_size=4).train
    assert torch.equal(
        train.inputs, torch.tensor([128, 7])[train.labels].byte().view(2, 1, 1, 1).expand(2, 1, 4, 4)
    )
    (tmp_path / "b/2.png").write_bytes(b"not an image")
    with pytest.raises(BenchError, match=r"2\.png"):
        images(tmp_path, image_size=4)


def test_bad_archives_are_refused(tmp_path):
    cases = {
        "normalised already": {"x": X / 64 - 2, "y": Y},
        "label is -1": {"x": X, "y": Y - 1},
        "one label for each": {"x": X, "y": Y[1:]},
        "no array named x, only arr_0": {"arr_0": X},
        "pickled": {"x": X, "y": np.array([Payload(tmp_path / "ran")] * 12)},
    }
    for message, arrays in cases.items():
        np.savez(tmp_path / "d.npz", **arrays)
        with pytest.raises(BenchError, match=message):
            images(tmp_path / "d.npz")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "d.npz").write_bytes((tmp_path / "d.npz").read_bytes()[:-50])
    for data, message in [
        (tmp_path / "d.npz", "not an .npz"),
        ("cifar-10", "Did you mean 'cifar10'"),
        ("a/b.npz", "no file"),
    ]:
        with pytest.raises(BenchError, match=message):
            images(data)
