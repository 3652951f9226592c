"""The pooled convolution and FAB's sort, against torch's own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_networks import AsPeopleWrite, prepared, standard_layout
from pyautoattack.fab_projections import projection_linf
from torch import nn
from torch.nn.functional import max_pool2d

from bench.attacks import fast_sort
from bench.images.networks import IMAGE_MODELS
from bench.speed.pooled import PooledConvolution, PoolingSequential
from bench.speed.rewrite import rewritten


def value_and_gradient(forward, x):
    x = x.clone().requires_grad_()
    y = forward(x)
    return y, torch.autograd.grad(y.sin().sum(), x)[0]


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(7, 12), st.integers(7, 12)),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
    st.booleans(),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_it_has_torchs_values_and_gradients_with_ties_too(shape, kernel, padding, bias, layout):
    torch.manual_seed(0)
    conv = nn.Conv2d(shape[1], 3, kernel, padding=padding, bias=bias).requires_grad_(False)
    x = torch.rand(shape).contiguous(memory_format=layout)
    x[:, :, :6] = 0  # A plain background, as in Fashion-MNIST.
    ours = value_and_gradient(PooledConvolution(conv), x)
    assert ours[0].grad_fn.name() == "_PooledBackward"
    torch.testing.assert_close(ours, value_and_gradient(lambda x: max_pool2d(conv(x), 2), x))
    torch.testing.assert_close(PooledConvolution(conv)(x), ours[0])


@pytest.mark.parametrize("name", ["small-cnn", "light", "calfat-cnn"])
def test_built_in_models_have_the_gradients_of_their_layers(name):
    torch.manual_seed(0)
    body, x = IMAGE_MODELS[name]((3, 30, 30), 4).body.eval().requires_grad_(False), torch.rand(2, 3, 30, 30)
    expected = value_and_gradient(nn.Sequential(*body), x)
    torch.testing.assert_close(value_and_gradient(body, x), expected)
    assert torch.equal(body(x), nn.Sequential(*body)(x))


def test_hooks_and_trainable_weights_are_respected():
    conv, x = nn.Conv2d(1, 2, 3), torch.rand(2, 1, 6, 6, requires_grad=True)
    body = PoolingSequential(conv, nn.MaxPool2d(2))
    assert torch.autograd.grad(body(x).sum(), conv.bias)[0].tolist() == [8, 8]
    conv.requires_grad_(False).register_forward_hook(lambda layer, inputs, output: 0 * output)
    assert not body(x).any()


def test_a_users_model_gets_it_in_its_copy():
    model, probe = prepared(standard_layout(AsPeopleWrite()))
    assert sum(isinstance(each, PooledConvolution) for each in rewritten(model, probe).modules()) == 2


@given(st.lists(st.sampled_from([0.0, -0.0, 1e-40, 0.25, 1.0]) | st.floats(0, 1, width=32), min_size=1))
def test_the_fast_sort_is_torchs_stable_one(row):
    values = torch.tensor([row, row[::-1]])
    assert torch.equal(fast_sort.argsort_rows(values), values.argsort(dim=1, stable=True))


def test_fabs_projection_is_the_same_under_it(monkeypatch):
    torch.manual_seed(0)
    points, normals, offsets = (3 * torch.rand(20, 50) - 1).clamp(0, 1), torch.randn(20, 50), torch.randn(20)
    calls, sort = [], fast_sort.argsort_rows
    monkeypatch.setattr(fast_sort, "argsort_rows", lambda values: calls.append(1) or sort(values))
    with fast_sort.FastSort():
        projected = projection_linf(points, normals, offsets)
    assert calls
    torch.testing.assert_close(projected, projection_linf(points, normals, offsets))
