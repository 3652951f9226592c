"""`bench run --table`: from cells to jobs."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from short_runs import SETTINGS, write

from bench import BenchError
from bench._util.progress import Progress
from bench.runs import cells
from bench.runs import launch as launching

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.fixture
def table(monkeypatch):
    """Makes `--table` give these cells: (method, overrides, attacks[, suite])."""

    def use(*rows):
        listed = [
            SimpleNamespace(
                method=method, overrides=overrides, attacks=attacks, suite=[*suite, "digits-lt"][0]
            )
            for method, overrides, attacks, *suite in rows
        ]
        monkeypatch.setattr(cells, "load_table", lambda name: SimpleNamespace(cells=lambda profile: listed))

    return use


def run_table(**options):
    return launching.launch(
        table="any", profile="small", overrides=SETTINGS, progress=Progress(True), **options
    )


def test_cells_that_share_a_training_or_a_record_are_merged(table, work, capsys):
    table(
        ("fedavg", {}, ("fgsm",)),
        ("fedavg", {"attack_eps": 0.01}, ("fgsm",)),
        ("fat", {"rho": 10}, ("fgsm",)),
        ("fedavg", {"rho": 20}, ("pgd-2", "fgsm")),
    )
    records = run_table().records
    assert [(each.method, list(each.evaluation.attacks)) for each in records] == [
        ("fedavg", ["fgsm", "pgd-2"]),
        ("fedavg", ["fgsm"]),
        ("fat", ["fgsm"]),
    ]
    assert (work.loads, work.rounds, work.shards) == (1, 2 * 3, 4 * 2)
    assert capsys.readouterr().err.startswith("Plan: 3 runs from 2 trainings")


def test_a_shared_training_fails_once_for_all_its_cells(table, work):
    diverging = {"lr": 1e30, "clip_norm": "null"}
    table(("fedavg", diverging, ("fgsm",)), ("fedavg", {**diverging, "attack_eps": 0.01}, ("fgsm",)))
    failures = run_table().failures
    assert len({failure.log for failure in failures}) == 2
    assert work.rounds == 1


def test_a_table_with_missing_data_says_so_before_training(table, work, tmp_path):
    for name in ("lost", "gone"):
        write(f"{name}.toml", f"extends = 'digits-lt'\ndata = '{tmp_path / name}.npz'")
    table(("fedavg", {}, ("fgsm",)), ("fedavg", {}, (), "lost.toml"), ("fat", {}, (), "gone.toml"))
    with pytest.raises(
        BenchError, match=r"(?s)Nothing was started.*lost\.npz.*gone\.npz.*add --suite digits-lt\."
    ):
        run_table()
    assert not work.rounds
    assert not Path("runs").exists()
    assert len(run_table(suite="digits-lt").records) == 1


def test_options_apply_to_a_tables_cells():
    jobs = cells.plan_table(
        "fedcart-imbalance", "small", seeds=[2, 1], attacks=["cw"], overrides={"iota": 3, "rounds": 7}
    )
    assert [job.seed for job in jobs] == 6 * [2] + 6 * [1]
    assert {(job.attacks, job.settings.rounds) for job in jobs} == {(("cw",), 7)}
    assert {(job.method, job.hyperparameters.get("iota")) for job in jobs} == {
        ("calfat", None),
        ("fedcart", 3),
    }
    with pytest.raises(BenchError, match="Did you mean 'rounds'"):
        cells.plan_table("fedcart-imbalance", "small", overrides={"round": 7})


def test_an_option_beats_a_cells_own_value():
    jobs = cells.plan_table("fedcart-ablation", "small", overrides={"align": True})
    assert {job.hyperparameters["align"] for job in jobs} == {True}


def test_a_method_selects_its_cells_or_joins_the_table():
    jobs = cells.plan_table("fedcart-imbalance", "small", methods=["calfat", "sfat"])
    assert [(job.method, job.settings.rho) for job in jobs] == [
        (method, rho) for method in ("calfat", "sfat") for rho in (10, 50, 100)
    ]
    assert len(cells.plan_table("fedcart-ablation", "small", methods=["sfat"])) == 1
