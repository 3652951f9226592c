import hashlib
import json
import os
import sys
from importlib.util import find_spec

import pytest
import torch
from text_models import GOOD, save_base, text_settings, write_reviews

from bench import BenchError, Classifier, EditAttack, Examples, Threat
from bench._util.seeding import seeded
from bench.attacks import advglue, textattack
from bench.evaluation.evaluator import Evaluator
from bench.evaluation.judge import Judge
from bench.loading.downloads import data_file
from bench.plugins.registry import Registry
from bench.records.record import load_record, record_paths
from bench.records.scores import score
from bench.text.source import load_text_source

SST2 = text_settings("none", data="glue_sst2")
needs_textattack = pytest.mark.skipif(
    not (find_spec("textattack") or os.environ.get("BENCH_NEEDS_TEXTATTACK")), reason="run by .ci/textattack"
)


class Keyword(Classifier):
    """Positive exactly when one of the first 30 words is a good one."""

    def encode(self, examples):
        words = [" ".join(text).split()[:30] for text in examples.texts]
        inputs = torch.tensor(
            [[float(word in GOOD) for word in each] + [0.0] * (30 - len(each)) for each in words]
        )
        mask = torch.arange(30) < torch.tensor([len(each) for each in words])[:, None]
        return Examples(inputs[..., None], examples.labels, mask.byte(), examples.texts)

    def forward(self, x, mask=None):
        evidence = (x[..., 0] * mask).sum(1) - 0.5
        return torch.stack([-evidence, evidence], 1)


def evaluate(attacks, texts, labels, model=None, eps=0.0):
    model = model or Keyword()
    examples = model.encode(Examples.from_texts(texts, labels))
    judge = Judge(model, Threat("linf", eps, per_token=True), examples)
    return Evaluator(judge, examples, ["negative", "positive"], SST2).evaluate(attacks)


def test_ten_examples_two_wrong_and_three_broken():
    class Censor(EditAttack):
        name = "censor"

        def propose(self, predict, examples, notes):
            return [(text.replace("great", "..."),) for (text,) in examples.texts]

    texts = [("great film",)] * 3 + [("good film",)] * 5 + [("fine film",)] * 2
    scores = score(evaluate({"censor": Censor(), "fgsm": Registry().attack("fgsm")}, texts, [1] * 10))
    assert (scores.natural, scores.attacks["censor"], scores.asr["censor"]) == (0.8, 0.5, 0.375)
    assert scores.worst_case == 0.8  # Edits are another threat.


def test_label_leaking_is_flagged_and_both_measures_are_kept():
    class Leaky(Keyword):
        """Wrong on clean negatives, and right once FGSM has pushed their first word up."""

        def forward(self, x, mask=None):
            evidence = 0.01 + x[:, 0, 0] - 100 * x[:, 0, 0] ** 2
            return torch.stack([-evidence, evidence], 1)

    scores = score(
        evaluate({"fgsm": Registry().attack("fgsm")}, [("film",)] * 10, [0] * 8 + [1] * 2, Leaky(), 0.1)
    )
    assert (scores.natural, scores.attacked["fgsm"], scores.attacks["fgsm"]) == (0.2, 0.8, 0.0)
    assert "label-leaking" in scores.flags


@pytest.mark.parametrize(("slope", "added"), [(0, "bpda"), (1, "bpda-square")])
def test_random_search_is_spent_on_a_masked_model_and_not_on_one_with_one_answer(slope, added):
    class Flat(Keyword):
        def forward(self, x, mask=None):
            return slope * super().forward(x.detach(), mask) + 0 * x.sum() + torch.tensor([0, 0.1])

    texts = [("good",), ("film",)] * 4
    evaluation = evaluate({"fgsm": Registry().attack("fgsm")}, texts, [1, 0] * 4, Flat(), eps=0.7)
    assert list(evaluation.attacks) == ["fgsm", added]
    assert evaluation.worst_case().mean() == (0 if slope else 0.5)


def row(sentence, original=None, method="TextBugger", level="word"):
    values = {"sentence": sentence, "label": 1, "method": method, "data_construction": level}
    return values | ({"original_sentence": original} if original else {})


@pytest.fixture
def annotations(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_DATA", str(tmp_path))
    (tmp_path / "advglue").mkdir()
    return tmp_path / "advglue/dev_ann.json"


def test_advglue_counts_unpaired_rows_for_accuracy_and_not_for_asr(annotations):
    rows = [
        row("g00d", "good"),
        row("good!! good", "good"),
        row("great", "fine"),
        row("bad", "superb", "T3", "sentence"),
    ]
    rows += [row("good", None, "CheckList", "human"), row("bad", None, "CheckList", "human")]
    annotations.write_text(json.dumps({"sst2": rows}), encoding="utf-8-sig")
    evaluation = evaluate({"advglue": advglue.AdvGLUE()}, [("good",)], [1])
    assert evaluation.paired["advglue"].sources.tolist() == [0, 0, 2, 3, 0, 5]
    paired = score(evaluation).paired["advglue"]
    assert (paired.n, paired.accuracy, paired.clean_right, paired.asr) == (6, 0.5, 3, 2 / 3)
    by_kind = {kind: each.asr for kind, each in paired.by_kind.items()}
    assert by_kind == {"human/CheckList": None, "sentence/T3": 1.0, "word/TextBugger": 0.5}


def test_originals_that_differ_only_in_case_or_spaces_are_one(annotations):
    rows = [row("g00d?", "Good?"), row("bad", "poor"), row("go0d ?", "good ?")]
    annotations.write_text(json.dumps({"sst2": rows}))
    evaluation = evaluate({"advglue": advglue.AdvGLUE()}, [("good",)], [1])
    assert evaluation.paired["advglue"].sources.tolist() == [0, 1, 0]


def test_advglue_follows_the_order_of_the_class_names(annotations):
    annotations.write_text(json.dumps({"sst2": [row("good")]}))
    assert advglue.AdvGLUE().load(SST2, ["positive", "negative"]).adversarial.labels.tolist() == [0]


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        "{}",
        '{"sst2": []}',
        '{"sst2": [{"sentence": "x", "label": 1}]}',
        json.dumps({"sst2": [row(None)]}),
    ],
)
def test_a_file_that_is_not_advglues_is_refused(content, annotations):
    annotations.write_text(content)
    with pytest.raises(BenchError, match="does not hold AdvGLUE's annotated rows"):
        advglue.AdvGLUE().load(SST2, ["negative", "positive"])


def test_advglue_needs_a_glue_task_and_the_test_split():
    with pytest.raises(BenchError, match="none for 'imdb'"):
        advglue.AdvGLUE().check(text_settings("none", data="imdb"))
    with pytest.raises(BenchError, match="is test data"):
        advglue.AdvGLUE().check(text_settings("none", data="glue_qqp", split="validation"))


@pytest.mark.parametrize(
    ("task", "rows", "paired"), [("sst2", 148, 131), ("qqp", 78, 71), ("mnli", 121, 121), ("qnli", 148, 133)]
)
def test_the_real_advglue_is_paired_and_never_trained_on(task, rows, paired, real_data):
    assert hashlib.sha256((real_data("advglue") / "dev_ann.json").read_bytes()).hexdigest() == advglue.SHA256
    settings = text_settings("none", data=real_data(f"glue_{task}").name)
    source = load_text_source(settings)
    data = advglue.AdvGLUE().load(settings, source.class_names)
    assert (len(data.adversarial), sum(text is not None for text in data.originals)) == (rows, paired)
    assert not set(data.originals) & set(source.train.texts)


def test_a_download_is_checked_by_its_hash_and_kept(tmp_path, monkeypatch):
    monkeypatch.delenv("BENCH_DATA", raising=False)
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    published = tmp_path / "rows.json"
    url, sha256 = published.as_uri(), hashlib.sha256(b"true").hexdigest()
    with pytest.raises(BenchError, match=r"Cannot download.*BENCH_DATA"):
        data_file("toy", url, sha256)
    published.write_bytes(b"false")
    with pytest.raises(BenchError, match="not the file that was published"):
        data_file("toy", url, sha256)
    assert not (tmp_path / "cache").exists()
    published.write_bytes(b"true")
    data_file("toy", url, sha256).write_bytes(b"damaged")
    assert data_file("toy", url, sha256).read_bytes() == b"true"
    published.unlink()
    assert data_file("toy", url, sha256).read_bytes() == b"true"


@pytest.fixture
def fresh_textattack():
    for function in (textattack._library, textattack._rehearse):
        function.cache_clear()


def test_without_textattack_a_run_fails_at_once_with_the_install_command(
    cli, monkeypatch, fresh_textattack, tmp_path
):
    monkeypatch.setitem(sys.modules, "textattack", None)
    result = cli("run", "--suite", "agnews", "--profile", "smoke", "--attack", "textattack:deepwordbug")
    assert result.returncode and "pip install '.[textattack]'" in result.stderr
    assert not (tmp_path / "runs").exists()
    assert "textattack:RECIPE" in cli("list", "attacks").stdout


@pytest.mark.parametrize("argument", ["deepwordbug:0", "deepwordbug:many", "deepwordbug:", ":100"])
def test_a_malformed_budget_is_refused(argument):
    with pytest.raises(BenchError, match="textattack:RECIPE:QUERIES"):
        Registry().attack(f"textattack:{argument}").check(SST2)


@needs_textattack
def test_importing_textattack_downloads_nothing_and_leaves_the_environment(monkeypatch, fresh_textattack):
    monkeypatch.setattr("nltk.download", lambda *_: pytest.fail("NLTK was asked to download"))
    before = dict(os.environ)
    Registry().attack("textattack:deepwordbug").check(SST2)
    assert dict(os.environ) == before


@needs_textattack
def test_missing_nltk_data_is_named_with_its_command(monkeypatch, fresh_textattack):
    import nltk

    monkeypatch.setattr(nltk.data, "path", [])
    unloaded = nltk.corpus.util.LazyCorpusLoader("stopwords", nltk.corpus.WordListCorpusReader, r".*")
    monkeypatch.setattr(nltk.corpus, "stopwords", unloaded)
    with pytest.raises(BenchError, match=r"python -m nltk\.downloader stopwords"):
        Registry().attack("textattack:deepwordbug").check(SST2)


@needs_textattack
@pytest.mark.parametrize(
    ("recipe", "message"), [("deepwordbag", "Did you mean 'deepwordbug'"), ("hotflip", "gradients")]
)
def test_recipes_that_cannot_run_are_refused(recipe, message):
    with pytest.raises(BenchError, match=message):
        Registry().attack(f"textattack:{recipe}").check(SST2)


@needs_textattack
@pytest.mark.parametrize(("recipe", "robust"), [("deepwordbug", [0, 0, 1, 0]), ("pruthi", [0, 1, 1, 0])])
def test_recipes_break_what_a_typo_can_break(recipe, robust):
    """Pruthi may change one word, and DeepWordBug several."""
    texts = [("a superb film",), ("superb music and a lovely plot",), ("a dreary film",), ("a fine film",)]
    evaluation = evaluate({"typo": Registry().attack(f"textattack:{recipe}")}, texts, [1, 1, 0, 1])
    assert evaluation.robust("typo").tolist() == robust
    assert evaluation.attacks["typo"].threat == "text"


def edit(argument, text, label):
    model, batches, notes = Keyword(), [], []

    def predict(texts):
        batches.append(len(texts))
        examples = model.encode(Examples.from_texts(texts, [0] * len(texts)))
        return model(examples.inputs, examples.mask)

    with seeded("edit"):
        examples = model.encode(Examples.from_texts([text], [label]))
        return (
            Registry().attack(f"textattack:{argument}").propose(predict, examples, notes)[0],
            batches,
            notes,
        )


@needs_textattack
def test_queries_are_batched_and_stop_at_the_budget():
    _, batches, notes = edit("deepwordbug:40", (" ".join(f"word{n}" for n in range(25)),), 0)
    assert 25 in batches and 30 < sum(batches) <= 40
    assert "ran out" in notes[-1]


@needs_textattack
def test_no_query_goes_on_words_that_the_model_never_reads():
    tail = " ".join(f"word{n}" for n in range(500))
    (first, second), _, _ = edit("deepwordbug:100", ("a film", f"superb {tail}"), 1)
    assert first == "a film" and not second.startswith("superb ") and second.endswith(tail)


@needs_textattack
def test_a_run_with_textattack(cli, tmp_path):
    values = {"data": write_reviews(tmp_path / "reviews.csv"), "model": save_base(tmp_path / "base", "llama")}
    values |= {"clients": 1, "lr": 0.02, "rounds": 4, "test_size": 10}
    options = [f"--set={key}={value}" for key, value in values.items()]
    result = cli(
        "run",
        "--suite=agnews",
        "--profile=smoke",
        "--method=fedavg",
        "--attack=textattack:deepwordbug",
        *options,
    )
    assert result.returncode == 0, result.stderr
    scores = load_record(record_paths(tmp_path / "runs")[0]).scores
    assert scores["textattack:deepwordbug"] < scores["natural"] and "worst_case" not in scores


@pytest.mark.parametrize(("suffix", "flagged"), [("", True), (" indeed", False)])
def test_an_edit_attack_that_changes_nothing_is_flagged(suffix, flagged):
    class Append(EditAttack):
        name = "append"

        def propose(self, predict, examples, notes):
            return [(text + suffix,) for (text,) in examples.texts]

    evaluation = evaluate({"append": Append()}, [("good film",), ("film",)] * 3, [1, 0] * 3)
    assert evaluation.robust("append").all()
    assert ("idle-attack" in [flag.name for flag in evaluation.flags]) == flagged
