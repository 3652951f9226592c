"""No row of a table is lost or joined to another, and distinct labels and clients stay distinct."""

import json

import pytest

from bench import BenchError, Settings
from bench.text.source import load_user_texts


def load(path, content=None, **values):
    if content is not None:
        path.write_text(content, encoding="utf-8")
    return load_user_texts(Settings(data=str(path), model="m", eps=0.1, modality="text", **values))


def rows_of(source, split="train"):
    examples = getattr(source, split)
    labels = [source.class_names[label] for label in examples.labels]
    return [(text, label) for (text,), label in zip(examples.texts, labels, strict=True)]


def saved(header, rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


def labelled(labels):
    return [(f"review number {row}", label) for row, label in enumerate(labels)]


@pytest.mark.parametrize(
    "labels",
    ["nynyy", "ynnyn", "nnnny", ["other", "target", "other", "target"], ["class", "x", "class", "x"]],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_a_row_whose_label_is_a_column_s_usual_name_is_not_the_header(labels, separator, tmp_path):
    source = load(tmp_path / "d.csv", saved(("review", "recommended"), labelled(labels), separator))
    assert rows_of(source) == labelled(labels)
    assert "'recommended'" in source.notes[0]


def test_a_header_that_cannot_be_told_from_a_title_is_asked_for(tmp_path):
    content = saved(("review", "recommended"), labelled("ynnnn"))
    with pytest.raises(BenchError, match="label_column"):
        load(tmp_path / "d.csv", content)
    assert rows_of(load(tmp_path / "d.csv", label_column="recommended")) == labelled("ynnnn")
    with pytest.raises(BenchError, match="no header row"):
        load(tmp_path / "d.csv", saved(("fine", "y"), labelled("nyny")))


def test_a_title_as_wide_as_the_table_is_passed_over(tmp_path):
    rows = labelled("abab")
    assert rows_of(load(tmp_path / "d.csv", "Reviews, final\n" + saved(("review", "label"), rows))) == rows


def test_a_class_may_have_the_name_of_its_column(tmp_path):
    rows = labelled(["target", "other"] * 2)
    assert rows_of(load(tmp_path / "d.csv", saved(("text", "target"), rows))) == rows
    assert rows_of(load(tmp_path / "d.csv", saved(("body", "other"), rows), label_column="other")) == rows


STRAY = [
    ("fine", "a"),
    ('"Great', "b"),
    ("dull", "a"),
    ("so so", "b"),
    ('a screen of 15"', "b"),
    ("bad", "a"),
]


def test_stray_quotation_marks_join_no_rows(tmp_path):
    assert rows_of(load(tmp_path / "d.tsv", saved(("text", "label"), STRAY, "\t"))) == STRAY
    with pytest.raises(BenchError, match=r"line 4: .*part of a quoted text"):
        load(tmp_path / "d.csv", saved(("text", "label"), STRAY))


def test_a_tsv_whose_lines_may_be_rows_or_one_quoted_text_is_refused(tmp_path):
    with pytest.raises(BenchError, match="part of a quoted text"):
        load(tmp_path / "d.tsv", 'text\tlabel\n"Total\t5\nthanks"\ta\nbye\tb\n')


def test_stray_quotation_marks_join_no_cells(tmp_path):
    rows = [('"Go', 'now"', "a", "x"), ("Stay", "here", "b", "x")]
    source = load(tmp_path / "d.tsv", saved(("text1", "text2", "label", "site"), rows, "\t"))
    assert (source.train.texts, source.class_names) == ([('"Go', 'now"'), ("Stay", "here")], ["a", "b"])


def test_a_quoted_text_of_several_lines_stays_one(tmp_path):
    source = load(tmp_path / "d.csv", 'text,label\n"Hello, Bob\nregards",a\nbye,b\n')
    assert rows_of(source) == [("Hello, Bob\nregards", "a"), ("bye", "b")]


@pytest.mark.parametrize("labels", [["+", "-"], [".", "?", "!"], ["c", "c#", "c++"], ["🔥", "📷"]])
def test_symbols_are_classes(labels, tmp_path):
    assert rows_of(load(tmp_path / "d.csv", saved(("text", "label"), labelled(labels)))) == labelled(labels)


def test_letters_in_both_cases_are_not_merged_in_silence(tmp_path):
    with pytest.raises(BenchError, match="one class, or two"):
        load(tmp_path / "d.csv", saved(("text", "label"), labelled("AaBb")))


@pytest.mark.parametrize("ids", [["01", "1"], ["1", "1.0"], ["Ab", "ab"], ["St.", "St"], ["1.10", "1.1"]])
def test_distinct_client_ids_never_merge(ids, tmp_path):
    rows = [(*row, client) for row, client in zip(labelled("abab"), ids * 2, strict=True)]
    owners = load(tmp_path / "d.csv", saved(("text", "label", "site"), rows), client_column="site").owners
    assert owners[0] == owners[2] != owners[1] == owners[3]


def test_a_spreadsheet_s_error_is_not_a_client(tmp_path):
    content = "text,label,site\na,x,1\nb,y,1\nc,x,#REF!\n"
    with pytest.raises(BenchError, match="line 4: the client is '#REF!'"):
        load(tmp_path / "d.csv", content, client_column="site")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"text": "cut \\ud83d", "label": 1}', "line 2: .*surrogate"),
        ('{"text": "b", "label": "\\udc00"}', "line 2: .*surrogate"),
        ('{"text": "b", "label": 1, "Label": 0}', "example 2 has two keys"),
        ('{"text": "b", "label": 1', "line 2 is not valid JSON"),
        ("[" * 100_000, "line 2 is not valid JSON"),
    ],
    ids=["text", "label", "keys", "cut short", "nested"],
)
def test_a_faulty_line_of_json_is_named(second, message, tmp_path):
    with pytest.raises(BenchError, match=message):
        load(tmp_path / "d.jsonl", json.dumps({"text": "a", "label": 0}) + "\n" + second)


def test_split_files_go_by_the_words_in_their_names(tmp_path):
    rows = [("NA", "a"), ("null", "b")]
    (tmp_path / "imdb_train.csv").write_text(saved(("text", "label"), rows))
    (tmp_path / "ValidationSet.csv").write_text(saved(("text", "label"), rows[1:]))
    (tmp_path / "imdb_test.csv").write_text(saved(("text", "label"), [("hidden", "-1")]))
    source = load(tmp_path)
    assert (rows_of(source), rows_of(source, "test")) == (rows, rows[1:])
    assert "imdb_test" in source.notes[0]

    (tmp_path / "ValidationSet.csv").write_text(saved(("text", "label"), [("new", "c")]))
    with pytest.raises(BenchError, match="line 2: the class 'c' has no training examples"):
        load(tmp_path)
    (tmp_path / "more_train.csv").write_text(saved(("text", "label"), rows))
    with pytest.raises(BenchError, match="two train splits"):
        load(tmp_path)
