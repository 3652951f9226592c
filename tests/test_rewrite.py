import pytest
import torch
from oracles import evaluate
from torch import nn
from torch.nn import functional

from bench import Batch, Examples
from bench.evaluation import judge
from bench.evaluation.rewrite import rewritten
from bench.models.images import ImageClassifier, resnet18
from bench.models.stem import StemConv2d


class AsPeopleWrite(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Conv2d(6, 6, 3)
        self.relu, self.pool = nn.ReLU(inplace=True), nn.MaxPool2d(2)

    def forward(self, x):
        x = self.pool(self.relu(self.norm(self.first(x))))
        return functional.max_pool2d(functional.relu(self.second(x)), 2).view(x.size(0), -1)


def prepared(model):
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.5, 2)
    return model.eval().requires_grad_(False), Batch(torch.rand(6, 3, 16, 16), torch.arange(6) % 3)


def standard_layout(body):
    model = ImageClassifier(body, (3, 16, 16), 3).to(memory_format=torch.contiguous_format)
    model.embed = lambda x: x
    return model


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
