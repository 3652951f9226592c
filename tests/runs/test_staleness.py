"""A changed input is never answered from an older result."""

from oracles import Linear, examples_for

import bench
from bench.evaluation.evaluator import Evaluator
from bench.evaluation.judge import Judge
from bench.plugins.registry import Registry

MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, {width}), nn.ReLU(), nn.Linear({width}, 10))
"""


def run(folder, **overrides):
    options = {"profile": "smoke", "attacks": ["fgsm"], "runs": folder, "verbose": False}
    return bench.run("digits-lt", ["fedavg"], overrides=overrides, **options)[0]


def test_a_model_file_counts_by_its_content_and_not_its_place(tmp_path):
    protocols = []
    for name, width in (("first", 8), ("copy", 8), ("first", 16)):
        (tmp_path / f"{name}.py").write_text(MODEL.format(width=width))
        protocols.append(run(tmp_path, model=f"{tmp_path / name}.py:build").protocol)
    assert protocols[0] == protocols[1] != protocols[2]


def test_training_curves_do_not_depend_on_the_evaluation(tmp_path):
    few, many = (run(tmp_path / str(size), test_size=size, track_size=200) for size in (10, 200))
    assert few.history[-1].natural == many.history[-1].natural
    assert few.history[-1].tracked_size == many.history[-1].tracked_size == 200


def test_verdicts_on_a_model_that_has_changed_are_not_merged():
    examples, settings = examples_for(Linear()), bench.Settings(data="test", model="test", eps=0.02)

    def evaluate(model, attack, known):
        judge = Judge(model, model.threat("linf", 0.02), examples)
        evaluator = Evaluator(judge, examples, list("0123456789"), settings)
        return evaluator.evaluate({attack: Registry().attack(attack)}, known=known)

    first = evaluate(Linear(), "fgsm", None)
    assert list(evaluate(Linear(), "cw", first).attacks) == ["fgsm", "cw"]
    assert list(evaluate(Linear(seed=5), "cw", first).attacks) == ["cw"]
