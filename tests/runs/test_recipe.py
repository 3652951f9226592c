"""Schedules of the rate, validation curves, the best checkpoint, and extending a finished run."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from made_sources import settings, source
from short_runs import launch, make_run, only, train_until, write
from torch.optim import lr_scheduler

import bench
from bench import BenchError
from bench._util.tensor_files import load_tensors
from bench.data.split import make_split
from bench.records.record import Round
from bench.runs.tracking import best_round
from bench.suites.suite import load_suite

CONSTANT = {"schedule": "constant"}
# It wipes the model in round 4, so that the best checkpoint cannot be the last.
RUINED = """
    from bench import Defence

    class Ruined(Defence):
        name = "ruined"

        def aggregate(self, updates, server):
            super().aggregate(updates, server)
            if server.round >= 3:
                server.weights = {name: 0 * tensor for name, tensor in server.weights.items()}
"""


@pytest.mark.parametrize(
    ("values", "reference"),
    [
        ({"schedule": "step"}, lambda sgd: lr_scheduler.MultiStepLR(sgd, [6, 9], 0.1)),
        (
            {"schedule": "step", "decay_rounds": "3, 10", "decay_factor": 0.5},
            lambda sgd: lr_scheduler.MultiStepLR(sgd, [3, 10], 0.5),
        ),
        ({"schedule": "cosine"}, lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 12)),
        ({"warmup_rounds": 4}, lambda sgd: lr_scheduler.LinearLR(sgd, 1 / 4, total_iters=3)),
        (
            {"warmup_rounds": 4, "schedule": "step", "decay_rounds": 8},
            lambda sgd: lr_scheduler.ChainedScheduler(
                [lr_scheduler.LinearLR(sgd, 1 / 4, total_iters=3), lr_scheduler.MultiStepLR(sgd, [8])]
            ),
        ),
    ],
)
def test_the_rates_are_those_of_torchs_schedulers(values, reference):
    ours = settings(rounds=12, lr=0.3, **values)
    sgd = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler = reference(sgd)
    for done in range(12):
        assert ours.learning_rate(done) == pytest.approx(sgd.param_groups[0]["lr"])
        sgd.step()
        scheduler.step()


def test_clients_train_at_the_scheduled_rate(scratch):
    warmed = launch(rounds=1, lr=0.4, warmup_rounds=4, **CONSTANT)
    assert warmed.weights_hash == launch(rounds=1, lr=0.1, **CONSTANT).weights_hash
    assert warmed.weights_hash != launch(rounds=1, lr=0.4, **CONSTANT).weights_hash


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"decay_rounds": [5]}, "need schedule = 'step'"),
        ({"decay_factor": 0.5}, "need schedule = 'step'"),
        ({"checkpoint": "best", "track_every": "null"}, "set track_every"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(values, cause):
    with pytest.raises(BenchError, match=cause):
        load_suite("digits-lt", "small").settings(overrides=values)


@given(
    st.sampled_from([None, 3, 10]),
    st.sampled_from([None, 200]),
    st.sampled_from([None, 60]),
    st.sampled_from(["test", "validation"]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 100),
)
def test_curves_never_see_test_examples_and_change_no_training(
    rho, max_examples, train_size, split, hold_out, has_test, seed
):
    data = source([100] * 4, [20] * 4 if has_test else None)
    values = {"rho": rho, "max_examples": max_examples, "train_size": train_size, "hold_out": hold_out}
    plain = make_split(data, settings(split=split, **values), seed)
    tracked = make_split(data, settings(split=split, track_every=1, test_size=None, **values), seed)
    assert tracked.data == plain.data

    rows = set(tracked.tracked.examples.inputs.tolist())
    assert rows and not rows & set(make_split(data, settings(**values), seed).test.inputs.tolist())
    trained = set(tracked.train.inputs.tolist())
    if rho or max_examples or train_size or hold_out or split == "validation":
        assert tracked.tracked.kind == "validation" and not rows & trained
    else:
        assert tracked.tracked.kind == "training" and rows <= trained


def test_a_class_that_training_uses_up_is_named_and_hold_out_restores_it():
    data, values = source([100] * 4, [20] * 4), {"rho": 10, "track_every": 1, "balanced_test": True}
    split = make_split(data, settings(track_size=30, **values), 0)
    assert np.bincount(split.tracked.examples.labels).tolist() == [0, 10, 10, 10]
    assert "none of '0'" in split.notes[0]

    split = make_split(data, settings(track_size=40, hold_out=True, **values), 0)
    assert np.bincount(split.tracked.examples.labels).tolist() == [10] * 4
    assert not split.notes and split.train_counts == [80, 46, 21, 10]


def test_the_best_round_is_the_most_robust_on_validation_examples():
    def history(*accuracies, on="validation"):
        costs = {"loss": 0, "seconds": 0, "bytes_sent": 0}
        return [
            Round(round=number, natural=natural, robust=robust, tracked_on=on, **costs)
            for number, (natural, robust) in enumerate(accuracies, 1)
        ]

    assert best_round(history((0.9, 0.1), (None, None), (0.5, 0.4), (0.9, 0.3))) == 3
    assert best_round(history((0.6, 0.4), (0.5, 0.4))) == 1
    assert best_round(history((0.5, 0.4), (0.5, 0.4))) == 2
    assert best_round(history((0.5, 0.4), on="training")) is None
    assert best_round(history((0.5, 0.4), on=None) + history((0.5, 0.4))) is None


def test_the_best_checkpoint_is_kept_reported_and_evaluated_without_training_again(scratch, work):
    options = {"method": "ruined", "plugins": [write("ruined.py", RUINED)], **CONSTANT}
    stopped = launch(rounds=2, runs="stopped", **options)
    last = launch(rounds=5, **options)
    assert [(which, each.round) for which, each in last.checkpoints.items()] == [("last", 5), ("best", 2)]
    assert last.checkpoints["best"].weights_hash == stopped.weights_hash
    assert last.checkpoints["best"].robust.mean() == stopped.scores["fgsm"] > 0.1
    assert last.checkpoints["last"].clean.mean() == last.scores["natural"] == 0.1
    assert bench.results()[0]["checkpoints"]["best"]["natural"] == stopped.scores["natural"]
    assert "Last and best checkpoint" in bench.render(format="markdown")

    work.rounds = 0
    best = launch(rounds=5, checkpoint="best", **options)
    assert work.rounds == 0
    assert (best.weights_hash, best.scores) == (stopped.weights_hash, stopped.scores)
    assert best.protocol != last.protocol
    assert launch(rounds=5, checkpoint="best", track_every=1, **options).protocol != best.protocol


def test_the_best_checkpoint_survives_an_interruption_and_damage(scratch):
    options = {"method": "ruined", "plugins": [write("ruined.py", RUINED)], "rounds": 5}
    expected = launch(runs="whole", checkpoint="best", **options)
    run = make_run(**options)
    run.store.folder.mkdir(parents=True)
    train_until(run, 4)
    assert launch(checkpoint="best", **options).weights_hash == expected.weights_hash

    weights = only("best/model.safetensors")
    weights.write_bytes(b"damaged")
    assert launch(checkpoint="best", attacks=["cw"], **options).weights_hash == expected.weights_hash
    assert load_tensors(weights)[0]["head.weight"].any()


def test_without_validation_examples_there_is_no_best_checkpoint(scratch):
    everything = {"rho": "null", "head_size": "null"}
    record = launch(**everything)
    assert not record.checkpoints and record.history[-1].tracked_on == "training"
    with pytest.raises(BenchError, match="hold_out = true"):
        launch(checkpoint="best", **everything)
    assert launch(checkpoint="best", hold_out=True, **everything).checkpoints


def untimed(record):
    values = json.loads(record.model_dump_json(include={"weights_hash", "checkpoints", "history", "scores"}))
    return values | {"history": [entry | {"seconds": 0} for entry in values["history"]]}


@pytest.mark.parametrize(
    ("method", "values"),
    [
        ("fedcart", {"matching_steps": 2, **CONSTANT}),
        ("fedavg", {"schedule": "step", "decay_rounds": 2, "warmup_rounds": 2}),
    ],
)
def test_a_finished_run_extends_to_what_a_longer_one_gives(scratch, work, method, values):
    expected = launch(method, runs="whole", rounds=5, **values)
    launch(method, rounds=1, **values)
    short = launch(method, rounds=3, **values)
    work.rounds = 0
    assert untimed(launch(method, rounds=5, **values)) == untimed(expected)
    assert untimed(launch(method, rounds=3, **values)) == untimed(short)
    assert work.rounds == 2


@pytest.mark.parametrize("change", [{"schedule": "linear"}, {"schedule": "step"}, {"method": "fedtaet"}])
def test_a_run_whose_rounds_depend_on_its_length_starts_again(scratch, work, change):
    launch(rounds=3, **CONSTANT | change)
    launch(rounds=5, **CONSTANT | change)
    assert work.rounds == 3 + 5


@pytest.mark.parametrize("reading", ["client.settings.rounds", "client.settings.model_dump()['rounds']"])
def test_any_look_at_the_number_of_rounds_is_remembered_over_a_resume(scratch, work, reading):
    plugin = f"""
        from bench import Defence

        class Peeks(Defence):
            name = "peeks"

            def loss(self, model, batch, client):
                return super().loss(model, batch, client) / ({reading} if client.round == 0 else 1)
    """
    options = {"method": "peeks", "plugins": [write("peeks.py", plugin)], **CONSTANT}
    run = make_run(**options)
    run.store.folder.mkdir(parents=True)
    train_until(run, 1)
    launch(**options)
    launch(rounds=5, **options)
    assert work.rounds == 3 + 5


def test_a_run_with_other_settings_is_not_extended(scratch, work):
    launch(rounds=3, lr=0.05, **CONSTANT)
    launch(rounds=3, momentum=0, **CONSTANT)
    launch(rounds=5, **CONSTANT)
    assert work.rounds == 3 + 3 + 5
    assert len(list(Path("runs/digits-lt").iterdir())) == 3
