import csv
import io
import json
import math
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from made_records import first, make_record, save
from scipy.stats import norm

from bench.records.record import Credit, Flag, Paired, Verdicts
from bench.report.publish import GENERATED, publish, report_files
from bench.report.rendering import after_run, render, rows

CHECKOUT = Path(__file__).parents[2]


def line_of(text, start):
    return next(line for line in text.splitlines() if start in line).split()


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    folder = tmp_path / "shipped"
    for module in ("bench.report.rendering", "bench.report.load"):
        monkeypatch.setattr(f"{module}.shipped_folder", lambda: folder)
    return folder


def test_a_row_has_the_contracted_keys_and_hand_computed_values():
    attacks = {"fgsm": first(90), "pgd-20": first(50), "cw": ~first(20), "aa": first(45)}
    (row,) = rows([make_record("fedcart", attacks=attacks, flags=[Flag(name="pgd-gap", detail="Wide.")])])
    assert {key: row[key] for key in ("suite", "profile", "method", "seeds", "n", "flags", "rank")} == {
        "suite": "cifar10-lt", "profile": "small", "method": "fedcart", "seeds": [0], "n": 100,
        "flags": ["pgd-gap"], "rank": 1,
    }  # fmt: skip
    assert row["attacks"] == {"fgsm": 0.8, "pgd-20": 0.5, "cw": 0.6, "aa": 0.45}
    assert (row["natural"], row["worst_case"]) == (0.8, 0.25)
    assert row["robust_avg"] == pytest.approx(0.5875)
    assert row["groups"]["majority"]["aa"] == 0.5
    assert row["groups"]["minority"]["aa"] == 0.4
    assert "attacked" not in row


def test_seeds_give_a_mean_and_a_spread_and_each_counts_once(tmp_path):
    records = [make_record(seed=seed, robust=robust) for seed, robust in enumerate((30, 40, 50))]
    (row,) = rows([*records, records[0], make_record(seed=1, attacks={"fgsm": first(70)})])
    assert row["seeds"] == [0, 1, 2]
    assert (row["worst_case"], row["spread"]["worst_case"]) == pytest.approx((0.4, 0.1))
    assert "40.00 ± 10.00" in render(save(tmp_path, *records))


def test_the_worst_case_ranks_and_equals_share_a_rank():
    masked = {"fgsm": first(80), "pgd-20": first(80), "cw": first(80), "aa": first(5)}
    records = [
        make_record("masked", attacks=masked),
        make_record("b", robust=30),
        make_record("a", robust=30),
    ]
    assert [(row["method"], row["rank"]) for row in rows(records)] == [("a", 1), ("b", 1), ("masked", 3)]


def test_an_attack_missing_in_one_seed_unranks_the_row_and_aa_fast_does_not_stand_in(tmp_path):
    quick = dict.fromkeys(("fgsm", "pgd-20", "cw", "aa-fast"), first(70))
    records = [make_record("quick"), make_record("quick", seed=1, attacks=quick), make_record(robust=10)]
    full, partial = rows(records)
    assert (full["rank"], partial["rank"], partial["missing"], partial["robust_avg"]) == (
        1,
        None,
        ["aa"],
        None,
    )
    assert list(partial["attacks"]) == ["fgsm", "pgd-20", "cw"]
    text = render(save(tmp_path, records[1]))
    assert line_of(text, "Rank ")[5:8] == ["PGD-20", "AA", "aa-fast"]
    assert line_of(text, "quick")[:9] == ["–", "quick", "80.00", "70.00", "70.00", "70.00", "–", "70.00", "–"]
    assert "quick is not ranked: it lacks aa." in text


@pytest.mark.parametrize("options", [{"profile": "smoke"}, {"overrides": {"split": "validation"}}])
def test_smoke_and_validation_rows_are_never_ranked(options, tmp_path):
    records = [make_record("a", **options), make_record("b", robust=10, **options)]
    assert [row["rank"] for row in rows(records)] == [None, None]
    assert "**" not in render(save(tmp_path, *records), format="markdown")


def test_protocols_are_ranked_apart_and_tuning_is_not():
    records = [
        make_record(),
        make_record(robust=70, overrides={"eps": 0.031}),
        make_record(robust=50, overrides={"lr": 0.123}),
        make_record(robust=20, code_hash="abcdef0123456789"),
    ]
    assert [(row["label"], row["rank"]) for row in rows(records)] == [
        ("fat (lr=0.123)", 1), ("fat (code=c0dec0)", 2), ("fat (code=abcdef)", 3), ("fat (eps=0.031)", 1),
    ]  # fmt: skip


def test_each_text_threat_has_its_own_ranking(tmp_path):
    def record(method, embedding, edited, advglue):
        attacks = dict.fromkeys(("fgsm", "pgd-20", "cw"), first(embedding))
        attacks["textattack:deepwordbug"] = Verdicts(threat="text", right=first(edited))
        paired = Paired(
            data_hash="1", right=first(advglue, 10), has_original=first(10, 10), original_right=first(8, 10),
            kinds=["word/TextBugger"] * 6 + ["sentence/SCPN"] * 4, sources=range(10),
        )  # fmt: skip
        return make_record(method, suite="advglue-sst2", attacks=attacks, paired={"advglue": paired})

    records = [record("fedeat", 60, 20, 3), record("fedavg", 30, 40, 5)]
    fedeat, fedavg = rows(records)
    assert (fedeat["worst_case"], fedavg["worst_case"]) == (0.6, 0.3)
    assert {name: each["rank"] for name, each in fedavg["rankings"].items()} == {
        "worst_case": 2, "advglue": 1, "textattack:deepwordbug": 1,
    }  # fmt: skip
    edited = record("other-copy", 1, 1, 10)
    edited.evaluation.paired["advglue"].data_hash = "2"
    assert rows([*records, edited])[2]["rankings"]["advglue"]["rank"] is None
    assert fedavg["paired"]["advglue"]["asr"] == 0.375
    text = render(save(tmp_path, *records))
    # Wilson's intervals of 5/10 and 3/8.
    assert line_of(text.partition("\nAdvGLUE\n")[2], "fedavg")[3:7] == [
        "50.00",
        "23.7–76.3",
        "37.50",
        "13.7–69.4",
    ]
    assert line_of(text, "word/TextBugger")[1:4] == ["fedavg", "6", "83.33"]
    assert line_of(text.partition("\ntextattack:deepwordbug\n")[2], "fedeat")[-2] == "75.00"
    assert line_of(text, "ASR ↓       measured")[-2:] == ["37.5", "62.5"]


def advglue_record(method, right, sources, suite="advglue-qqp", **fields):
    everything = first(12, 12)
    paired = Paired(
        data_hash="1", right=first(right, 12), has_original=everything, original_right=everything,
        kinds=["word/T3"] * 12, sources=sources,
    )  # fmt: skip
    return make_record(method, suite=suite, paired={"advglue": paired}, **fields)


def test_rows_made_from_one_original_are_one_example_to_the_test():
    def p_value(right, sources):
        records = []
        for seed in range(3):
            records.append(advglue_record("fedeat", right, sources, seed=seed))
            records.append(advglue_record("fedavg", 0, sources, robust=5, seed=seed))
        return rows(records)[1]["rankings"]["advglue"]["p_above"]

    # A share of 1/3 has the variance 2/9 over 12 rows, or over 3 originals.
    for copies, n in ((1, 12), (4, 3)):
        expected = 2 * norm.sf(1 / 3 / math.sqrt(2 / 9 / n))
        assert p_value(4, np.arange(12) // copies * copies) == pytest.approx(expected, rel=1e-3)


def test_every_table_of_a_model_with_one_answer_says_so(tmp_path):
    flags = [Flag(name="class-collapse", detail="One class.")]
    text = render(save(tmp_path, advglue_record("fedeat", 12, range(12), flags=flags)), format="markdown")
    tables = {part.partition("\n")[0]: part for part in text.split("### ")[1:]}
    for title in (
        "Embedding attacks",
        "AdvGLUE",
        "AdvGLUE by perturbation",
        "Beside the paper (fedeat-advglue): QQP",
    ):
        assert "collapsed onto few classes: fedeat." in tables[title]
    assert "Tested on 30 majority, 30 medium, 40 minority examples, and on 10 of the rarest class" in text


@pytest.mark.parametrize("eps", ["0.2", "0.4", "0.1", "0.031", "8/255", "64/255"])
def test_a_radius_is_printed_as_it_was_given(eps, tmp_path):
    record = make_record(overrides={"eps": float(Fraction(eps))})
    assert f"L∞ ε = {eps};" in render(save(tmp_path, record))


def test_a_table_over_suites_gives_each_ones_radius_and_length(tmp_path):
    runs = save(tmp_path, *(make_record("fedeat", suite=suite) for suite in ("advglue-sst2", "advglue-qqp")))
    text = " ".join(render(runs, table="fedeat-advglue").split())
    assert "all-MiniLM-L6-v2 on 128 tokens at most, 10 rounds, 5 clients; L∞ ε = 0.03" in text
    assert "marco-MiniLM-L6-v2 on 64 tokens at most, 10 rounds, 5 clients; L∞ ε = 0.01" in text


def test_the_plain_report_has_the_main_table_the_groups_and_the_published_values(tmp_path):
    credit = Credit(author="A lab", paper="https://example.org/p", code="javascript:alert(1)")
    flags = [Flag(name="class-collapse", detail="95% of the predictions fall on 2 classes.")]
    text = render(save(tmp_path, make_record("fedcart", credit=credit, flags=flags)))
    beside = text.partition("Beside the paper (fedcart-main): CIFAR10-LT")[2].splitlines()
    at = next(i for i, line in enumerate(beside) if line.startswith("FedCART"))
    assert beside[at].split() == ["FedCART", "measured", "80.00", *["40.00"] * 5]
    assert beside[at + 1].split() == ["published", "66.12", "36.59", "30.29", "32.47", "27.47", "31.71"]
    for words in (
        "Minority",
        "not the paper's protocol",
        "Collapse onto few classes. 95%",
        "by A lab [paper: https",
    ):
        assert words in text
    assert "javascript" not in text


def test_new_rows_are_ranked_among_shipped_ones_of_their_protocol(tmp_path, shipped):
    best, worst = make_record("fedcart", robust=60), make_record("fedavg", robust=5)
    save(shipped, best, worst, make_record("elsewhere", overrides={"eps": 0.01}))
    mine = make_record("mine", robust=30)
    submitted = worst.model_copy(update={"credit": Credit(author="A lab")})
    runs = save(tmp_path / "runs", mine, submitted)
    for text in (after_run([mine], runs, None), render(runs)):
        board = text.partition("Class groups")[0]
        assert [line_of(board, name)[:3] for name in ("fedcart", "mine", "fedavg")] == [
            ["1", "fedcart", "†"], ["2", "≈", "mine"], ["3", "≈", "fedavg"],
        ]  # fmt: skip
        assert "fedavg †" not in text and "elsewhere" not in text
    assert [row["method"] for row in json.loads(render(runs, format="json"))] == ["mine", "fedavg"]
    assert "†" not in render(runs, shipped=False) + render(shipped)


def test_a_rerun_of_one_shipped_seed_ties_with_the_shipped_row(tmp_path, shipped):
    three = [make_record("fedcart", seed=seed, robust=k) for seed, k in enumerate((50, 20, 20))]
    save(shipped, *three, make_record("other", robust=40))
    text = render(save(tmp_path / "runs", three[0]))
    assert line_of(text, "fedcart †")[:2] == ["1", "≈"]
    assert line_of(text, "other †")[0] == "3"


def test_without_a_checkout_runs_leaderboards_means_the_shipped_records(cli, shipped):
    save(shipped, make_record("fedcart"))
    assert (
        json.loads(cli("report", "--runs", "leaderboards", "--format", "json").stdout)[0]["method"]
        == "fedcart"
    )


def test_damaged_records_are_named_and_the_others_show(cli, tmp_path):
    runs = save(tmp_path / "runs", make_record())
    whole = next(runs.rglob("*.json")).read_text()
    damaged = {
        "cut": whole[:500],
        "empty": "",
        "newer": whole.replace('"format": 2', '"format": 9'),
        "list": "[]",
    }
    for name, content in damaged.items():
        (runs / f"{name}.json").write_text(content)
    (runs / ".record.json.1234.partial").write_text(whole[:500])
    result = cli("report", "--format", "json")
    assert (result.returncode, len(json.loads(result.stdout))) == (0, 1)
    assert all(f"{name}.json" in result.stderr for name in damaged) and "partial" not in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format markdwn", "Did you mean 'markdown'"),
        ("--suite cifar10lt", "Did you mean 'cifar10-lt'"),
        ("--suite agnews", "no records of agnews in runs"),
        ("--table fedcart-mian", "Did you mean 'fedcart-main'"),
        ("--table fedcart-main --suite imdb", "Unknown suite of fedcart-main"),
        ("--profile tiny", "Unknown profile"),
        ("--runs nowhere", "no records in nowhere"),
        ("--format json --out runs/tables", "read as records"),
        ("--format html", "not a page of ours"),
        ("--baseline fatt", "Did you mean 'fat'"),
        ("--baseline fat --no-shipped", "nothing to compare it with"),
        ("--baseline fat --table fedcart-main", "not both"),
        ("--baseline fat --format html", "another --format"),
    ],
)
def test_bad_options_name_their_cause(cli, tmp_path, options, message):
    save(tmp_path / "runs", make_record())
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "index.html").write_text("mine")
    result = cli("report", *options.split())
    assert result.returncode == 1 and message in result.stderr
    assert (tmp_path / "site" / "index.html").read_text() == "mine"


def test_csv_has_the_json_rows_values(tmp_path):
    runs = save(tmp_path, make_record("a"), make_record("a", seed=1, robust=50), make_record("b", robust=10))
    a, b = csv.DictReader(io.StringIO(render(runs, format="csv")))
    assert (a["method"], a["seeds"], float(a["attacks.aa"]), b["spread.worst_case"]) == (
        "a",
        "0; 1",
        0.45,
        "",
    )
    assert float(a["spread.worst_case"]) == pytest.approx(math.sqrt(0.005))
    assert float(b["intervals.worst_case.low"]) == pytest.approx(0.0552, abs=1e-4)


def test_reports_import_no_heavy_library(tmp_path):
    save(tmp_path / "runs", *(make_record(name, seed=seed) for name in ("fedcart", "fat") for seed in (0, 1)))
    script = (
        "import sys; from bench.cli.app import app\n"
        "for words in ('report', 'report --baseline fedcart', 'report --table fedeat-fgsm', 'list tables'):\n"
        "    app(words.split(), standalone_mode=False)\n"
        "assert not {'torch', 'pandas', 'matplotlib', 'scipy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, cwd=tmp_path)


def on_disk(reports):
    paths = (path for name in GENERATED for path in (reports / name).rglob("*") if path.is_file())
    return {path.relative_to(reports).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def test_publishing_depends_on_the_records_alone(tmp_path):
    records = [make_record("fedcart"), make_record("fat", seed=1), make_record("fat", robust=20)]
    publish(save(tmp_path / "old", make_record("gone", suite="svhn-lt")), tmp_path / "reports")
    publish(save(tmp_path / "one", *records), tmp_path / "reports")
    for i, record in enumerate(reversed(records)):
        record.save(tmp_path / "other" / f"{i}.json")
    files = on_disk(tmp_path / "reports")
    assert files == report_files(tmp_path / "other")
    assert {
        "suites/cifar10-lt.md",
        "suites/cifar10-lt.json",
        "tables/fedcart-main.md",
        "site/index.html",
    } <= set(files)
    assert not any(str(tmp_path) in content or "2026-01" in content for content in files.values())


def test_the_committed_reports_are_what_the_committed_records_give():
    advice = "Run `python -m bench.report.publish`, and commit reports/."
    assert on_disk(CHECKOUT / "reports") == report_files(CHECKOUT / "leaderboards"), advice
