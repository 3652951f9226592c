from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from made_sources import settings, source

from bench import BenchError
from bench.core.modality import load_source
from bench.data.partition import partition
from bench.data.sampling import long_tail_counts
from bench.data.split import make_split
from bench.records.record import load_record, protocol_hash
from bench.suites.suite import load_suite


def test_the_published_long_tails():
    assert long_tail_counts(5000, 50, range(10)) == [5000, 3237, 2096, 1357, 878, 568, 368, 238, 154, 100]
    for head, rho, classes, total in [
        (5000, 100, 10, 12406),
        (5000, 10, 10, 20431),
        (500, 50, 100, 12608),
        (6000, 50, 10, 16796),
    ]:
        assert sum(long_tail_counts(head, rho, range(classes))) == total
    assert long_tail_counts(1000, 4, [1, 2, 0]) == [250, 1000, 500]
    assert long_tail_counts(49, 49, range(2)) == [49, 1]


@pytest.mark.parametrize(("train", "rho", "named"), [([100, 100, 5], 4, "'2' 25"), ([10, 10], 50, "'1' 0")])
def test_a_class_with_too_few_examples_is_an_error(train, rho, named):
    with pytest.raises(BenchError, match=f"class {named} training"):
        make_split(source(train, train), settings(rho=rho), 0)


@given(
    st.lists(st.integers(0, 40), min_size=2, max_size=6),
    st.integers(1, 12),
    st.sampled_from([1e-6, 0.01, 0.5, 100]),
    st.sampled_from(["iid", "dirichlet", "capped-dirichlet"]),
)
def test_a_partition_gives_each_example_to_one_client(counts, clients, beta, kind):
    labels = np.repeat(np.arange(len(counts)), counts)
    chosen = settings(clients=clients, beta=beta, partition=kind, min_client_size=0)
    parts = partition(labels, len(counts), chosen, np.random.default_rng(0))
    assert len(parts) == clients and sorted(np.concatenate(parts)) == list(range(len(labels)))


def test_dirichlet_shares_have_the_closed_form_variance():
    labels, clients, beta = np.repeat(np.arange(400), 200), 4, 0.5
    parts = partition(labels, 400, settings(clients=clients, beta=beta), np.random.default_rng(0))
    shares = np.array([np.bincount(labels[rows], minlength=400) for rows in parts]) / 200
    assert shares.var() == pytest.approx((clients - 1) / clients**2 / (clients * beta + 1), rel=0.1)


def test_a_full_client_gets_none_of_the_later_classes():
    labels = np.repeat(np.arange(10), long_tail_counts(500, 10, range(10)))
    for seed in range(20):
        for rows in partition(
            labels, 10, settings(partition="capped-dirichlet"), np.random.default_rng(seed)
        ):
            counts = np.bincount(labels[rows], minlength=10)
            assert not counts[1:][counts.cumsum()[:-1] >= len(labels) / 5].any()


@pytest.mark.parametrize(("least", "message"), [(10, "cannot give 20 clients"), (2, "Raise beta")])
def test_an_impossible_partition_is_a_clear_error(least, message):
    with pytest.raises(BenchError, match=message):
        partition(
            np.arange(50) % 2,
            2,
            settings(clients=20, beta=0.01, min_client_size=least),
            np.random.default_rng(0),
        )


@given(st.integers(0, 100), st.booleans(), st.sampled_from([None, 5]))
def test_training_validation_and_test_examples_never_meet(seed, own_test, rho):
    data = source([80, 80, 80], [30, 20, 25] if own_test else None)
    test, tuning = (
        make_split(data, settings(rho=rho, split=name, clients=2), seed) for name in ("test", "validation")
    )
    sets = [set(each.inputs.tolist()) for each in (tuning.train, tuning.test, test.test)]
    assert len(set.union(*sets)) == sum(map(len, sets))
    assert not set(test.train.inputs.tolist()) & sets[2]


def test_the_seed_moves_the_clients_but_not_the_test_examples():
    data, chosen = source([60, 60, 60], [30, 20, 25]), settings(rho=4, balanced_test=True, test_size=30)
    first, again, other = (make_split(data, chosen, seed) for seed in (0, 0, 1))
    assert first.data == again.data and first.data.split_hash != other.data.split_hash
    assert torch.equal(first.test.inputs, other.test.inputs)
    assert first.test.labels.tolist() == [0, 1, 2] * 10
    assert first.train_counts == other.train_counts == [60, 30, 15]


def test_a_capped_data_set_is_split_in_its_own_proportions():
    split = make_split(source([3000, 1500, 500]), settings(max_examples=2000, test_share=0.4), 0)
    assert split.train_counts == [720, 360, 120]
    assert split.test.labels.bincount().tolist() == [480, 240, 80]


def test_every_method_sees_the_same_real_long_tail(real_data):
    real_data("cifar10")
    suite = load_suite("cifar10-lt", "small")
    data = load_source(suite.settings())
    first, second = (make_split(data, suite.settings(method), 0) for method in ("calfat", "fedcart"))
    assert first.data == second.data and len(first.train) == 13996
    assert len(set(first.test.labels.bincount().tolist())) == 1
    # A new run must meet the shipped rows on their own split.
    shipped = load_record(Path(__file__).parents[2] / "leaderboards/cifar10-lt/fedcart-small-seed0.json")
    assert first.data == shipped.data
    assert protocol_hash("cifar10-lt", "small", suite.settings("mine"), first.data.hash) == shipped.protocol
