"""No edit to a record raises its rank without `bench verify` noticing."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bench
from bench.plugins.registry import Registry
from bench.records import submission
from bench.records.record import Credit, Record, load_record
from bench.records.scores import built_in_kind, headline
from bench.runs.verification import Verifier
from bench.suites import suite as suites

SUITE = """
data = "digits"
model = "{model}"
rounds = 2
clients = 2
batch_size = 16
lr = 0.03
train_size = 400
test_size = 40
train_steps = 1
eps = 0.06
attacks = ["fgsm", "cw"]
"""
# Rounding hides its gradient, so only the attack that the audit adds tells the truth about it.
MASKED = """
from torch import nn

class Rounded(nn.Linear):
    def forward(self, x):
        return super().forward((x.flatten(1) * 255).round() / 255)

def build():
    return Rounded(64, 10)
"""


@pytest.fixture(scope="module", params=["mlp", "masked.py:build"])
def entry(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forged").resolve()
    (folder / "masked.py").write_text(MASKED)
    (folder / "quick.toml").write_text(SUITE.format(model=request.param))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suites, "_FOLDER", folder)
        patch.chdir(folder)
        # Five queries keep the black-box attack short.
        patch.setattr(Registry().attacks["square"].__init__, "__defaults__", ("", 5))
        bench.run("quick", "fedavg", profile="small", verbose=False)
        [run] = Path("runs/quick").iterdir()
        yield submission.submit(run, Path("leaderboards"), Credit(), print).resolve()


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in list(value)[:40] if isinstance(value, dict) else range(min(len(value), 1)):
            yield from places(value[key], (*path, key))


def standing(record):
    [row] = bench.results([record])
    ranking = row["rankings"].get("worst_case") or {}
    return ranking.get("score") or 0


def edited(values, path, edit):
    values = json.loads(json.dumps(values))
    holder = values
    for key in path[:-1]:
        holder = holder[key]
    old = holder[path[-1]]
    if edit == "remove":
        del holder[path[-1]]
    elif edit == "all right":
        holder[path[-1]] = values["evaluation"]["clean"]
    elif edit == "more" and isinstance(old, int | float):
        holder[path[-1]] = not old if isinstance(old, bool) else old + 1
    else:
        holder[path[-1]] = edit
    return values


EDITS = st.sampled_from(["remove", "all right", "more", "text", "another", None, 0, [], {}, ["fgsm"]])


def is_caught(entry, values):
    """Whether the forgery gains nothing, or fails. The forger takes care to make its scores agree."""
    honest = load_record(entry)
    try:
        forged = Record.model_validate(values)
    except (ValueError, TypeError):
        return True
    forged.scores = headline(forged.evaluation)
    # Alone on a board of its own, a row comes first.
    same_board = forged.protocol == honest.protocol
    same_board = same_board and np.array_equal(forged.evaluation.labels, honest.evaluation.labels)
    if same_board and standing(forged) <= standing(honest):
        return True
    path = entry.with_name("forged.json")
    forged.save(path)
    shutil.copytree(entry.with_suffix(""), path.with_suffix(""), dirs_exist_ok=True)
    try:
        return Verifier(None, False, 40, 0, ()).verify(path, named=True)[0] != "verified"
    except bench.BenchError:
        return True


def test_the_honest_entry_is_verified(entry):
    record = load_record(entry)
    assert Verifier(None, False, 40, 0, ()).verify(entry, named=True)[0] == "verified"
    assert 0 < standing(record) < record.scores["natural"]
    assert bool(record.evaluation.called_for) == (record.settings.model != "mlp")


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.data(), EDITS, st.booleans())
def test_no_edit_to_one_field_raises_the_rank_undetected(entry, data, edit, from_elsewhere):
    values = json.loads(entry.read_text())
    if from_elsewhere:
        values["environment"]["device"] = "CPU: another"
    path = data.draw(st.sampled_from(list(places(values))[1:]))
    assert is_caught(entry, edited(values, path, edit))


@pytest.mark.parametrize("edit", ["remove", "all right", "text", []])
def test_no_such_edit_to_the_evaluation_does(entry, edit):
    values = json.loads(entry.read_text())
    values["environment"]["device"] = "CPU: another"
    for path in list(places(values["evaluation"], ("evaluation",)))[1:]:
        assert is_caught(entry, edited(values, path, edit)), path


def test_the_wrong_kind_of_attack_fails_without_the_weights(entry):
    record = load_record(entry)
    record.evaluation.attacks["cw"].threat = "text"
    assert submission.departures(record) == ["its verdicts for cw are of another kind of attack"]


def test_each_built_in_attack_is_of_the_kind_that_its_name_says():
    for name, cls in Registry().attacks.items():
        assert built_in_kind(name) == (
            "paired" if cls.brings_examples else "norm" if cls.has_radius else "text"
        )
