import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import evaluate
from plain_networks import AsPeopleWrite, prepared, standard_layout
from torch import nn
from torch.nn import functional

from bench import Examples
from bench.evaluation import judge
from bench.images.networks import calfat_cnn, resnet18
from bench.speed.agreement import compiled
from bench.speed.rewrite import rewritten
from bench.speed.stem import StemConv2d
from bench.speed.winograd import WinogradConv2d


@pytest.mark.parametrize(
    "build", [lambda: standard_layout(AsPeopleWrite()), lambda: resnet18((3, 16, 16), 3)]
)
def test_batchnorm_is_folded_and_the_function_is_the_same(build):
    model, probe = prepared(build())
    fast, x = rewritten(model, probe), torch.rand(5, 3, 16, 16)
    called = []
    for module in fast.modules():
        module.register_forward_hook(lambda module, *_: called.append(type(module)))
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
    assert nn.BatchNorm2d not in called
    assert nn.MaxPool2d not in called or called.index(nn.MaxPool2d) < called.index(nn.ReLU)
    assert any(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def test_a_rewrite_that_changes_the_function_is_not_used():
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten())
    body[1].register_forward_hook(lambda module, inputs, output: output.tanh())
    model, probe = prepared(standard_layout(body))
    torch.testing.assert_close(rewritten(model, probe)(probe.x), model(probe.x), rtol=1e-4, atol=1e-5)


def test_a_copy_that_is_fooled_too_easily_changes_no_verdict(monkeypatch):
    model, probe = prepared(standard_layout(AsPeopleWrite()))
    examples = Examples(probe.x, model(probe.x).argmax(1))
    assert not evaluate(model, examples, ["cw"], eps=0.5).robust("cw").any()

    class Fooled(nn.Module):
        def forward(self, x, mask=None):
            return -model(x)

    monkeypatch.setattr(judge, "rewritten", lambda *_: Fooled())
    assert not evaluate(model, examples, ["cw"], eps=0.5).robust("cw").any()
    assert evaluate(model, examples, ["cw"], eps=1e-6).robust("cw").all()


@pytest.mark.parametrize("geometry", [{}, {"padding": 1}, {"stride": 2, "padding": (2, 0)}, {"dilation": 2}])
def test_the_stem_has_the_gradients_of_a_plain_convolution(geometry):
    torch.manual_seed(0)
    plain, stem = nn.Conv2d(3, 5, (3, 2), **geometry), StemConv2d(3, 5, (3, 2), **geometry)
    stem.load_state_dict(plain.state_dict())
    x = torch.rand(2, 3, 9, 8).requires_grad_()
    ours, theirs = (
        torch.autograd.grad(conv(x).relu_().square().sum(), [x, *conv.parameters()]) for conv in (stem, plain)
    )
    torch.testing.assert_close(ours, theirs)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(13, 18), st.integers(13, 18)),
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
    st.booleans(),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_winograd_has_the_values_and_gradients_of_a_plain_convolution(size, padding, bias, layout):
    torch.manual_seed(0)
    plain, quick = (kind(3, 5, 3, padding=padding, bias=bias) for kind in (nn.Conv2d, WinogradConv2d))
    quick.load_state_dict(plain.state_dict())
    x = torch.randn(11, 3, *size).contiguous(memory_format=layout).requires_grad_()
    assert "Convolution" not in quick(x).grad_fn.name()
    ours, theirs = (
        (y := conv(x), *torch.autograd.grad(y.sin().mean(), [x, *conv.parameters()]))
        for conv in (quick, plain)
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual - expected).norm() < 1e-5 * expected.norm()


def test_verdicts_never_go_through_winograd():
    conv, x = WinogradConv2d(3, 5, 3), torch.randn(8, 3, 16, 16)
    assert torch.equal(conv(x), functional.conv2d(x, conv.weight, conv.bias))


@pytest.mark.parametrize("size", [(28, 28), (32, 32), (29, 31), (30, 33)])
def test_calfats_cnn_drops_only_pixels_that_it_never_reads(size):
    body, x = calfat_cnn((1, *size), 3).body, torch.rand(2, 1, *size)
    torch.testing.assert_close(body(x), nn.Sequential(*body)(x))


def test_calfats_cnn_refuses_larger_images():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        calfat_cnn((1, 28, 28), 3)(torch.rand(2, 1, 40, 40))


def first_input_size(model, x):
    seen = []
    conv = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    conv.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].shape[2:]))
    model(x)
    return seen[0]


def test_an_unread_edge_is_cropped():
    # 16 → 14 → 7 → 5 → 2 needs 4 → 6 → 12 → 14.
    model, probe = prepared(standard_layout(AsPeopleWrite()))
    assert first_input_size(rewritten(model, probe), probe.x) == (14, 14)


def test_an_edge_that_is_idle_only_on_the_probe_is_kept():
    body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    nn.init.ones_(body[0].weight)
    model, probe = prepared(standard_layout(body))
    probe.x[:, :, 12:] = 0
    assert first_input_size(rewritten(model, probe), probe.x) == (16, 16)


def test_a_compiled_model_is_used_only_if_it_matches(monkeypatch):
    model, probe = prepared(standard_layout(AsPeopleWrite()))
    for scale, used in ((1.0, True), (1.01, False)):
        monkeypatch.setattr(torch, "compile", lambda f, scale=scale, **_: lambda *args: scale * f(*args))
        assert (compiled(model, probe) is not model) == used
