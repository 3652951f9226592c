import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from bench import BenchError, Threat, log_odds, margin
from bench.core.slicing import Slicer

threats = st.builds(
    Threat,
    norm=st.sampled_from(["linf", "l2"]),
    eps=st.floats(0, 1),
    box=st.sampled_from([None, (0.0, 1.0)]),
    per_token=st.booleans(),
)


def distance(threat, delta):
    if threat.norm == "linf":
        return delta.abs().max()
    return (delta if threat.per_token else delta.flatten(1)).norm(dim=-1).max()


@given(threats, st.integers(0, 1000))
def test_every_point_stays_in_the_ball_the_box_and_the_mask(threat, seed):
    torch.manual_seed(seed)
    x, mask, weight = torch.rand(5, 4, 3), torch.randint(2, (5, 4)), torch.randn(4, 3)
    ascended = threat.maximise(lambda x, rows: (x * weight).sin().sum((1, 2)), x, steps=3, mask=mask)
    for point in (
        threat.project(x + 5 * torch.randn_like(x), x, mask),
        threat.random_point(x, mask),
        ascended,
    ):
        assert distance(threat, point - x) <= threat.eps + 1e-6
        assert threat.box is None or (point.min() >= 0 and point.max() <= 1)
        assert torch.equal(point[mask == 0], x[mask == 0])


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e25])
@pytest.mark.parametrize(("norm", "dual"), [("linf", 7.0), ("l2", 5.0)])
def test_a_linear_objective_gains_eps_times_the_dual_norm(norm, dual, scale):
    weight = torch.tensor([3.0, -4.0])
    point = Threat(norm, 0.1).maximise(lambda x, rows: x @ (weight * scale), torch.zeros(1, 2), steps=10)
    assert float(point @ weight) == pytest.approx(0.1 * dual)


def test_per_token_l2_gives_each_token_its_own_radius():
    point = Threat("l2", 1.0, per_token=True).maximise(
        lambda x, rows: (x * torch.tensor([[3.0, 4.0], [0.0, -0.01]])).sum((1, 2)),
        torch.zeros(1, 2, 2),
        steps=5,
    )
    torch.testing.assert_close(point[0], torch.tensor([[0.6, 0.8], [0.0, -1.0]]))


def test_finished_rows_stop_where_they_finished_whatever_the_slices():
    goals = torch.tensor([0.0, 2.0, 99.0, 1.0, 3.0])
    for size in (1, 2, 64):
        seen = []

        def objective(x, rows, seen=seen):
            seen.append(len(x))
            return x[:, 0], x[:, 0] >= goals[rows]

        point = Threat("linf", 10).maximise(
            objective, torch.zeros(5, 1), steps=6, step_size=1, slicer=Slicer(size)
        )
        assert point[:, 0].tolist() == [0, 2, 6, 1, 3]
        assert sum(seen) == 1 + 3 + 6 + 2 + 4


def test_a_given_first_gradient_saves_a_pass():
    point = Threat("linf", 0.5).maximise(
        None, torch.zeros(1, 2), steps=1, first_gradient=torch.tensor([[2.0, -1.0]])
    )
    assert point.tolist() == [[0.5, -0.5]]


def test_slices_halve_when_memory_runs_out():
    def work(rows):
        if rows.stop - rows.start > limit:
            raise torch.OutOfMemoryError
        return list(range(100))[rows]

    slicer, limit = Slicer(64), 20
    assert [row for part in slicer.map(work, 100) for row in part] == list(range(100))
    assert slicer.size <= 20
    limit = 0
    with pytest.raises(BenchError, match="single example"):
        slicer.map(work, 100)


@given(st.integers(0, 1000), st.integers(2, 6))
def test_cross_entropy_is_the_softplus_of_the_log_odds(seed, classes):
    torch.manual_seed(seed)
    z, y = 3 * torch.randn(7, classes), torch.randint(classes, (7,))
    torch.testing.assert_close(
        torch.nn.functional.softplus(log_odds(z, y)), cross_entropy(z, y, reduction="none")
    )
    assert torch.equal(margin(z, y) > 0, z.argmax(1) != y)
