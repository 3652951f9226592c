import json
from statistics import fmean

import pytest
from made_records import first, make_record, save

from bench import BenchError
from bench.plugins.registry import Registry
from bench.records.record import Round, Verdicts
from bench.report.formats.figures import draw
from bench.report.rendering import after_run, render
from bench.report.sheet import fill
from bench.suites.suite import PROFILES, load_suite
from bench.tables.table import Cell, load_table, table_names


def published(name):
    return {(*spot.row, *spot.column): spot.published for spot in load_table(name).spots("paper")}


def readings(name, *records, profile=None):
    cells = fill(load_table(name), records, profile).as_json()
    return {(*cell["row"], *cell["column"]): cell for cell in cells}


def test_every_table_of_both_papers_is_listed(cli):
    names = {line.split()[0] for line in cli("list", "tables").stdout.splitlines()}
    fedcart = [
        "main",
        "groups",
        "noniid",
        "participation",
        "combinations",
        "ablation",
        "imbalance",
        "per-class",
    ]
    fedeat = [
        "fgsm",
        "pgd3",
        "domains",
        "advglue",
        "steps",
        "epsilon",
        "lambda",
        "attack-epsilon",
        "curves",
        "centralised",
    ]
    assert names == {f"fedcart-{each}" for each in fedcart} | {f"fedeat-{each}" for each in fedeat}


@pytest.mark.parametrize("name", table_names())
def test_every_cell_is_a_valid_run_and_its_record_fills_the_table(name):
    table, registry = load_table(name), Registry()
    if table.published:
        assert sum(map(len, table.published)) == len(
            table.model_copy(update={"only_published": False}).spots("paper")
        )
    for profile in PROFILES:
        for spot in table.spots(profile):
            load_suite(spot.entry.suite, profile).settings(spot.entry.method, spot.entry.set)
            registry.defence(spot.entry.method, spot.entry.fields)

    records = []
    for cell in table.cells("small"):
        names = cell.attacks or load_suite(cell.suite, "small").settings().attacks
        history = [Round(round=1, loss=1, seconds=1, bytes_sent=1, natural=0.5, robust=0.2)]
        attacks = dict.fromkeys(names, first(40))
        records.append(
            make_record(
                cell.method, suite=cell.suite, overrides=cell.overrides, attacks=attacks, history=history
            )
        )
    sheet = fill(table, records, None)
    assert sheet.profile == "small" and len(sheet.rows) == len(records)
    assert all(each.measured or each.spot.entry.measure == "asr" for each in sheet.readings)


@pytest.mark.parametrize("name", table_names())
def test_every_table_prints_with_no_runs(cli, name):
    result = cli("report", "--table", name)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"bench run --table {name} --profile paper" in result.stdout
    assert all(
        cell["measured"] is None
        for cell in json.loads(cli("report", "--table", name, "--format", "json").stdout)
    )


def test_published_robust_avg_is_the_mean_of_its_four_columns():
    values = published("fedcart-main")
    averages = {key[:2]: value for key, value in values.items() if key[2] == "Robust AVG"}
    assert len(averages) == 28
    for key, average in averages.items():
        assert average == pytest.approx(
            fmean(values[*key, a] for a in ("FGSM", "CW", "PGD-20", "AA")), abs=5.1e-5
        )


def test_published_groups_add_up_to_the_main_table():
    main, groups = published("fedcart-main"), published("fedcart-groups")
    for method, metric in {(key[0], key[2]) for key in groups}:
        shares = {"Majority": 0.31, "Medium": 0.30, "Minority": 0.39}
        total = sum(share * groups[method, group, metric] for group, share in shares.items())
        assert total == pytest.approx(main[method, "CIFAR100-LT", metric], abs=3e-4)


def test_published_tables_agree_where_the_papers_repeat_a_value():
    main = published("fedcart-main")
    for (method, metric), value in published("fedcart-combinations").items():
        assert "+" in method or value == main[method, "CIFAR10-LT", metric]
    for (beta, method, metric), value in published("fedcart-noniid").items():
        assert beta != "0.5" or value == main[method, "CIFAR10-LT", metric]
    for metric in ("Natural", "PGD-20", "AA"):
        full = published("fedcart-ablation")["Full", *"✓✓✓✓✓", metric]
        assert full == published("fedcart-participation")["1.0", "FedCART", "K = 5", metric]
    for values in map(published, ("fedeat-epsilon", "fedeat-lambda")):
        assert all(values[x, metric, "Max"] >= values[x, metric, "Last 5"] for x, metric, _ in values)
    domains = published("fedeat-domains")
    assert [domains[metric, "fedEAT", "gemma-1.1-2b-it", "AG News"] for metric in ("Adv. Acc", "Acc")] == [
        0.999,
        0.906,
    ]


def test_a_table_with_gaps_keeps_the_papers_layout(tmp_path):
    text = render(tmp_path, table="fedcart-participation", format="markdown")
    lines = [
        [cell.strip(" *") for cell in line.split("|")[1:-1]] for line in text.splitlines() if "|" in line
    ]
    assert lines[0][3::3] == ["K = 5 Natural", "K = 20 Natural"]
    assert lines[3] == ["", "", "published", "", "", "", "33.71", "20.13", "12.89"]


def test_runs_on_different_data_are_not_marked_against_each_other(tmp_path):
    other = make_record("calfat", robust=11)
    other.data.hash = "another"
    text = render(
        save(tmp_path, other, make_record("fedcart", robust=22)), table="fedcart-noniid", format="markdown"
    )
    assert "22.00" in text and "**22.00" not in text and "2 different copies" in text


def test_cells_share_runs_with_plain_suites():
    for name in table_names():
        if name.startswith("fedcart") and name != "fedcart-groups":
            assert Cell("cifar10-lt", "fedcart") in load_table(name).cells("paper")
    for profile in PROFILES:
        assert Cell("agnews", "fedeat") in load_table("fedeat-domains").cells(profile)
        assert Cell("imdb", "fedavg") in load_table("fedeat-attack-epsilon").cells(profile)
    assert len(load_table("fedeat-fgsm").cells("smoke")) == 12
    assert len(load_table("fedcart-participation").cells("paper")) == 18


def test_the_papers_radii_keep_their_ratio_to_the_suites():
    def radii(profile):
        return [
            load_suite("imdb", profile).settings(None, s.entry.set).eps
            for s in load_table("fedeat-epsilon").spots(profile)[::4]
        ]

    assert radii("paper") == [0.05, 0.1, 0.5, 1, 5]
    usual = load_suite("imdb", "small").settings().eps
    assert radii("small") == pytest.approx([usual * ratio for ratio in (0.5, 1, 5, 10, 50)])


def test_a_cell_takes_only_records_of_its_own_settings():
    cells = readings(
        "fedcart-ablation",
        make_record("fedcart", robust=10),
        make_record("fedcart", robust=20, overrides={"fedcart.refine": False}),
        make_record("fedcart", robust=70, overrides={"fedcart.iota": 9.0}),
        make_record("fedcart", robust=70, overrides={"fedcart.align": False, "lr": 0.9}),
        make_record("fedcart", robust=70, overrides={"fedcart.auxiliary": False, "split": "validation"}),
        make_record("fedcart", robust=70, profile="smoke", overrides={"fedcart.natural_loss": False}),
    )
    measured = {
        key[0]: cell["measured"] for key, cell in cells.items() if key[-1] == "AA" and cell["measured"]
    }
    assert measured == {"6": 0.2, "Full": 0.1}


def test_the_newest_code_fills_a_cell_and_is_not_averaged_with_the_old(tmp_path):
    newer = make_record("fedcart", seed=1, robust=60, code_hash="1", created="2026-02-01T00:00:00+00:00")
    records = [make_record("fedcart", robust=10), newer]
    assert readings("fedcart-noniid", *records)["0.5", "FedCART", "AA"]["measured"] == 0.6
    assert "the newest is shown" in render(save(tmp_path, *records), table="fedcart-noniid")


def test_the_papers_measure_is_shown_with_the_true_one_and_only_beside_published_values(tmp_path):
    leaking = {
        "fgsm": Verdicts(right=first(99), misclassified_attacked=True),
        "pgd-20": first(9),
        "cw": first(9),
    }
    text = render(save(tmp_path, make_record("fedeat", suite="agnews", attacks=leaking)))
    board, _, beside = text.partition("Beside the paper")
    assert "99.0" not in board + render(tmp_path, format="csv")
    lines = beside.splitlines()
    at = next(i for i, line in enumerate(lines) if "fedEAT" in line)
    assert [line.split()[-2:] for line in lines[at : at + 3]] == [
        ["measured", "80.0"], ["measure", "99.0"], ["published", "69.0"],
    ]  # fmt: skip
    assert "all-MiniLM-L6-v2 (paper: phi-2)" in beside


def test_max_and_last_five_come_from_every_round():
    history = [
        Round(round=i, loss=1, seconds=1, bytes_sent=1, natural=value, robust=value / 2, attacked=1 - value)
        for i, value in enumerate([0.1, 0.9, 0.2, 0.3, 0.4, 0.5, 0.6], 1)
    ]
    tracked = {"track_every": 1, "track_attack": "fgsm", "fedeat.lam": 0.3}
    record = make_record("fedeat", suite="imdb", overrides=tracked, history=history)
    sparse = make_record("fedeat", suite="imdb", overrides=tracked | {"track_every": 5}, created="2027")
    cells = readings("fedeat-lambda", record, sparse)
    found = [(cell["measured"], cell["measured_attacked"]) for key, cell in cells.items() if key[0] == "0.3"]
    assert found == [pytest.approx(pair) for pair in [(0.9, None), (0.4, None), (0.45, 0.9), (0.2, 0.6)]]


def test_best_and_second_are_marked_as_the_paper_marks_them_and_apart_from_ours(tmp_path):
    runs = save(tmp_path, make_record("fedpgd", robust=70), make_record("fedcart", robust=1))
    text = render(runs, table="fedcart-main", suite="cifar10-lt", format="latex")
    assert r"published & \underline{61.25} & \underline{32.86} & 21.08 & \underline{30.04} & 19.93" in text
    assert r"published & \textbf{66.12} & \textbf{36.59}" in text
    assert r"FedPGD & measured & 80.00 & \textbf{70.00}" in text
    assert r"published & \textbf{21.3} & 22.6 & 15.0 & \textbf{6.0}" in render(
        runs, table="fedeat-advglue", format="latex"
    )


def test_a_table_run_with_other_settings_still_shows_its_results(tmp_path):
    text = after_run([make_record("fedcart", robust=33, overrides={"rounds": 1})], tmp_path, "fedcart-noniid")
    table, _, board = text.partition("cifar10-lt, small profile, rounds=1")
    assert "33.00" in board and "33.00" not in table


def test_figures_draw_the_tables_values(tmp_path):
    records = [
        make_record("calfat", robust=k, overrides={"rho": rho}) for rho, k in ((10, 50), (100, 20), (1, 65))
    ]
    natural, _, aa = draw(fill(load_table("fedcart-imbalance"), records, None)).axes
    assert (natural.get_title(), aa.lines[0].get_xydata().tolist()) == ("Natural", [[10, 50], [100, 20]])
    balanced = draw(fill(load_table("fedcart-per-class"), records, None)).axes[0]
    assert [bar.get_height() for bar in balanced.containers[1]] == pytest.approx([70] * 5 + [60] * 5)

    render(save(tmp_path / "runs", *records), table="fedcart-imbalance", format="html", out=tmp_path)
    assert (tmp_path / "fedcart-imbalance.png").read_bytes().startswith(b"\x89PNG")
    pdf = (tmp_path / "fedcart-imbalance.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf and b"CreationDate" not in pdf


@pytest.mark.parametrize("name", [name for name in table_names() if load_table(name).figure])
def test_every_figure_can_be_drawn_with_no_runs(name):
    figure = draw(fill(load_table(name), [], None))
    assert any(axes.has_data() for axes in figure.axes) == bool(load_table(name).published)


def test_a_table_of_no_known_paper_brings_its_own_axes(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.tables.table._FOLDER", tmp_path)
    text = (
        "title = 't'\nsource = 's'\nbase = { suite = 'digits-lt', column = 'natural' }\ncolumns = ['who']\n"
    )
    (tmp_path / "my-table.toml").write_text(text + "axes.who.entries = [{ label = 'FAT', method = 'fat' }]")
    (tmp_path / "my-other.toml").write_text(text)
    assert [cell.method for cell in load_table("my-table").cells("small")] == ["fat"]
    with pytest.raises(BenchError, match="axis of the table my-other 'who'"):
        load_table("my-other")
