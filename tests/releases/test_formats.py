"""What a release stored opens, whole. formats/1 was written by release 0.1.0, as was its expected.json.

It holds a finished run of a built-in defence, one of a plug-in, and FedCART stopped after two of four rounds.
own-model/ has two runs on a user's model: of a plug-in with built-in bases and a helper, and of FedMART.
"""

import json
import shutil
from pathlib import Path

import pytest

import bench

FIXTURE = Path(__file__).parent / "formats" / "1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _copy(scratch):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)


def run(methods, overrides=EXPECTED["overrides"], **options):
    options |= {"profile": "small", "plugins": ["smoothed.py"], "verbose": False}
    return bench.run("digits-lt", methods, overrides=overrides, **options)


def test_it_reports_the_same_numbers():
    rows = [{key: row[key] for key in EXPECTED["rows"][0]} for row in bench.results()]
    assert rows == EXPECTED["rows"]
    bench.render(format="html", out="site")
    assert any(
        "on 60 test examples" in page.read_text(encoding="utf-8") for page in Path("site").rglob("*.html")
    )


def test_finished_runs_take_a_new_attack_without_training(work):
    before = run(["fedpgd", "smoothed"])
    after = run(["fedpgd", "smoothed"], attacks=["cw"])
    assert work.rounds == 0
    for old, new in zip(before, after, strict=True):
        assert list(new.evaluation.attacks) == ["fgsm", "cw"]
        assert (new.scores["fgsm"], new.history) == (old.scores["fgsm"], old.history)


def own_model(seeds):
    overrides = {"rounds": 2, "model": "net.py:build", "virtual_features": 2, "test_size": 40}
    options = {"profile": "small", "attacks": ["fgsm"], "plugins": ["derived.py"], "runs": "own-model"}
    return bench.run("digits-lt", ["derived", "fedmart"], seeds=seeds, overrides=overrides, **options)


def test_runs_on_users_code_are_verified_and_share_their_rows_with_new_seeds(cli, work):
    assert cli("verify", "own-model", "--sample", 8).stdout.count(": verified") == 2
    assert [record.scores["natural"] for record in own_model([0])] == [0.725, 0.225]
    assert (work.rounds, work.shards) == (0, 0)
    own_model([1])
    assert [row["seeds"] for row in bench.results("own-model")] == [[0, 1], [0, 1]]


def test_a_run_whose_code_was_edited_since_is_kept_and_not_taken(work):
    Path("scales.py").write_text("SCALE = 2")
    own_model([0])
    assert work.rounds == 2
    assert len(bench.results("own-model")) == 3


def test_a_half_trained_run_goes_on(work):
    [record] = run(["fedcart"], EXPECTED["fedcart"]["overrides"])
    assert work.rounds == 2
    assert [entry.loss for entry in record.history] == pytest.approx(EXPECTED["fedcart"]["losses"], rel=1e-2)
    # Its earlier rounds were tracked on test examples, which must choose nothing.
    assert not record.checkpoints


def test_it_has_no_best_checkpoint_and_says_so():
    with pytest.raises(bench.BenchError, match="kept no best checkpoint"):
        run(["fedpgd"], EXPECTED["overrides"] | {"checkpoint": "best"})
