"""Verdicts are given in float32 whatever torch's flags allow, and the flags are given back."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracles import Linear, evaluate, exactly_robust, examples_for
from torch import backends

from bench.evaluation.float32 import true_float32

OPERATIONS = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
OPERATIONS += [backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul]


def coarse_when_allowed(operation):
    """A linear model that errs in favour of class 0 whenever `operation` may round, as hardware would."""

    def bias(logits):
        may_round = operation.fp32_precision in ("tf32", "bf16")
        return logits + may_round * torch.tensor([0.1, 0.0])

    return Linear(2, after=bias)


def test_clean_verdicts_do_not_depend_on_cudnns_default_of_tf32():
    assert backends.cudnn.conv.fp32_precision == "tf32"
    model = coarse_when_allowed(backends.cudnn.conv)
    examples = examples_for(model, 600)
    assert (model(examples.inputs).argmax(1) != examples.labels).any()
    assert evaluate(model, examples, ["fgsm"]).clean.all()


@pytest.fixture
def cpu_may_round():
    backends.mkldnn.conv.fp32_precision = "bf16"
    yield
    backends.mkldnn.conv.fp32_precision = "none"


def test_a_search_that_rounding_misled_is_repeated_in_float32(cpu_may_round):
    model = coarse_when_allowed(backends.mkldnn.conv)
    examples = examples_for(model, 600)
    found = evaluate(model, examples, ["pgd-20"], eps=0.03).robust("pgd-20")
    assert 100 < found.sum() < 500
    assert (found == exactly_robust(model, examples, 0.03)).all()


def flags():
    """All that a user can read. The older names raise an error once they disagree with the newer."""
    values = [each.fp32_precision for each in (backends, backends.cudnn, *OPERATIONS)]
    for read in (
        lambda: backends.cudnn.allow_tf32,
        lambda: backends.cuda.matmul.allow_tf32,
        torch.get_float32_matmul_precision,
    ):
        try:
            values.append(read())
        except RuntimeError:
            values.append("mixed")
    return values


def check_the_flags_around_a_verdict():
    before = flags()
    with pytest.raises(KeyboardInterrupt), true_float32():
        assert {each.fp32_precision for each in OPERATIONS} <= {"ieee", "none"}
        assert not backends.cudnn.allow_tf32
        assert not backends.cuda.matmul.allow_tf32
        raise KeyboardInterrupt
    assert flags() == before


def check_each_way_to_set_the_flags():
    check_the_flags_around_a_verdict()
    backends.fp32_precision = "tf32"
    check_the_flags_around_a_verdict()
    backends.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == "ieee", "it no longer follows the general flag"
    backends.fp32_precision = "none"
    for allowed in (False, True):
        backends.cudnn.allow_tf32 = allowed
        backends.cuda.matmul.allow_tf32 = allowed
        check_the_flags_around_a_verdict()
    for precision in ("medium", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        check_the_flags_around_a_verdict()
    backends.cuda.matmul.fp32_precision = "tf32"
    check_the_flags_around_a_verdict()


def test_the_users_flags_are_overruled_and_given_back():
    """In a process of its own, since the flags are global."""
    script = f"import runpy; runpy.run_path({__file__!r})['check_each_way_to_set_the_flags']()"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1] / "support", check=True)
