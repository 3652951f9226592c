"""Claims about methods allow for the luck of training, and for the choice of test examples."""

import csv
import io
import json
import math

import numpy as np
import pytest
from made_records import first, make_record, save
from scipy import integrate, stats

import bench
from bench.report.rendering import rows
from bench.report.significance import Difference


@pytest.mark.parametrize("seeds", [2, 3, 5, 30, 1000])
@pytest.mark.parametrize("mean", [0.1, 1, 4])
def test_where_only_seeds_differ_it_is_students_test(seeds, mean):
    by_seed = 0.01 * np.random.default_rng(0).normal(mean / math.sqrt(seeds), 1, seeds)
    weights = np.full((seeds, 10), 0.1)
    difference = Difference.of(by_seed[:, None] * np.ones(10), weights)
    reference = stats.ttest_1samp(by_seed, 0)
    assert difference.p_value == pytest.approx(reference.pvalue, rel=1e-3)
    assert difference.interval == pytest.approx(tuple(reference.confidence_interval()), rel=2e-3)


def test_where_only_examples_differ_more_seeds_add_nothing():
    gaps = np.random.default_rng(0).choice([-1, 0, 1], 500, p=[0.1, 0.75, 0.15])
    expected = 2 * stats.norm.sf(abs(gaps.mean()) / stats.sem(gaps, ddof=0))
    for seeds in (2, 20):
        weights = np.full((seeds, 500), 1 / 500)
        assert Difference.of([gaps] * seeds, weights).p_value == pytest.approx(expected, rel=1e-3)


def test_both_together_give_the_sum_of_students_t_and_a_normal():
    def tail(z):
        return stats.norm.pdf(z) * 2 * stats.t.sf((0.03 - 0.008 * z) / 0.005, df=2)

    difference = Difference([0.03] * 3, 0.005**2, 0.008**2, 0.008**2)
    assert difference.p_value == pytest.approx(integrate.quad(tail, -10, 10)[0], rel=1e-3)


def test_seeds_that_agree_on_a_few_examples_make_no_claim():
    weights = np.full((3, 100), 0.01)
    assert Difference.of(np.eye(3, 100), weights).p_value > 0.05


def trained(rng, method, hardness, seeds, skill=0.0):
    """Each training moves all examples by its luck, and each example by some noise."""
    records = []
    for seed in range(seeds):
        margin = skill + rng.normal(0, 0.1) + rng.normal(0, 0.3, len(hardness)) - hardness
        evaluation = TEMPLATE.evaluation.model_copy(update={"clean": margin > 0})
        changes = {"method": method, "seed": seed, "weights_hash": str(seed), "evaluation": evaluation}
        records.append(TEMPLATE.model_copy(update=changes))
    return records


TEMPLATE = make_record(clean=first(400, 400), robust=400)


def share_of_claims(trials, seeds, skill):
    rng = np.random.default_rng(0)
    claims = 0
    for _ in range(trials):
        hardness = rng.normal(size=400)
        _, second = rows(trained(rng, "a", hardness, seeds, skill) + trained(rng, "b", hardness, seeds))
        claims += second["rankings"]["worst_case"]["p_above"] < 0.05
    return claims / trials


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_placebo_copies_of_one_method_differ_about_one_time_in_twenty(seeds):
    assert 0.02 <= share_of_claims(300, seeds, skill=0) <= 0.08


def test_a_real_gain_is_found():
    assert share_of_claims(40, seeds=5, skill=0.4) > 0.9


@pytest.fixture
def runs(tmp_path):
    robust = {"fat": (20, 22, 21), "better": (50, 51, 53), "alike": (23, 18, 22), "single": (80,)}
    records = []
    for method, by_seed in robust.items():
        records += [make_record(method, seed=seed, robust=left) for seed, left in enumerate(by_seed)]
    return save(tmp_path / "runs", *records)


def test_one_seed_makes_no_claim_however_large_the_gap(runs):
    single, better, *_ = bench.results(runs)
    assert (single["method"], better["rankings"]["worst_case"]["p_above"]) == ("single", None)
    lines = bench.render(runs).splitlines()
    assert [line.split()[:2] for line in lines[6:10]] == [
        ["1", "single"],
        ["2", "≈"],
        ["3", "alike"],
        ["4", "≈"],
    ]


def test_differences_from_a_baseline(cli, runs):
    lines = json.loads(cli("report", "--baseline", "fat", "--format", "json").stdout)
    found = {(line["label"], line["column"], line["group"]): line for line in lines}
    better = found["better", "worst_case", None]
    assert (better["seeds"], better["by_seed"]) == ([0, 1, 2], [0.3, 0.29, 0.32])
    low, high = better["difference_interval"]
    assert 0 < low < better["difference"] < high and better["p"] < 0.01
    # Of examples 20 to 49, those that end in 6 to 9; the group has 40.
    assert found["better", "worst_case", "minority"]["by_seed"][0] == 12 / 40
    assert found["better", "natural", None]["p"] == 1
    single = found["single", "aa", None]
    assert (single["difference"], single["difference_interval"], single["p"]) == (0.6, None, None)

    table = bench.render(runs, baseline="fat").splitlines()[6:9]
    for line, verdict in zip(table, ("one seed: no claim", "higher", "cannot be told"), strict=True):
        assert verdict in line
    spreadsheet = list(csv.DictReader(io.StringIO(bench.render(runs, baseline="fat", format="csv"))))
    assert float(spreadsheet[1]["difference_interval.low"]) == low


def test_a_baseline_with_several_rows_is_named_by_its_label(tmp_path):
    runs = save(tmp_path, make_record(overrides={"lr": 0.5}), make_record(overrides={"lr": 0.25}, robust=30))
    with pytest.raises(bench.BenchError, match=r"give 'fat \(lr=0.25\)' or 'fat \(lr=0.5\)'"):
        bench.render(runs, baseline="fat")
    assert "+10.0" in bench.render(runs, baseline="fat (lr=0.25)")
