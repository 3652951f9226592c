"""Models whose robustness is known exactly."""

import torch
from torch import nn

from bench import Classifier, Examples, Settings
from bench.core.classifier import untouched
from bench.evaluation.evaluator import Evaluator
from bench.evaluation.judge import Judge
from bench.plugins.registry import Registry

SHAPE = (1, 4, 4)


class Linear(Classifier):
    """A linear model, with optional steps before and after it."""

    def __init__(self, classes=10, seed=0, before=None, after=None):
        super().__init__()
        self.before, self.after = before or (lambda x: x), after or (lambda z: z)
        self.head = nn.Linear(16, classes)
        with torch.no_grad():
            self.head.weight.copy_(torch.randn(classes, 16, generator=torch.Generator().manual_seed(seed)))
            self.head.bias.copy_(-0.5 * self.head.weight.sum(1))

    def features(self, x, mask=None):
        return self.before(x).flatten(1)

    def forward(self, x, mask=None):
        return self.after(super().forward(x, mask))


def examples_for(model, n=60, wrong=0, seed=1):
    """Inputs well inside the box, labelled by the linear part of `model`, except for the first `wrong`."""
    x = 0.25 + 0.5 * torch.rand(n, *SHAPE, generator=torch.Generator().manual_seed(seed))
    y = model.head(x.flatten(1)).argmax(1)
    y[:wrong] = (y[:wrong] + 1) % model.head.out_features
    return Examples(x, y)


def exactly_robust(model, examples, eps, norm="linf"):
    """Robust exactly when z_y − z_j > ε · ‖w_y − w_j‖ in the dual norm, for every wrong class j."""
    weight, y = model.head.weight.detach().double(), examples.labels
    z = examples.inputs.flatten(1).double() @ weight.T + model.head.bias.detach()
    reach = eps * (weight[y][:, None] - weight).norm(p=1 if norm == "linf" else 2, dim=2)
    slack = (z.gather(1, y[:, None]) - z - reach).scatter(1, y[:, None], 1.0)
    return (slack > 0).all(1).numpy()


def evaluate(model, examples, attacks, eps=0.02, norm="linf", folder=None, keep=None, **settings):
    """`attacks` are names or attack objects."""
    chosen = {
        getattr(each, "name", each): Registry().attack(each) if isinstance(each, str) else each
        for each in attacks
    }
    settings = Settings(data="test", model="test", eps=eps, norm=norm, **settings)
    with untouched(model):
        judge = Judge(model, model.threat(norm, eps), examples)
        names = [str(label) for label in range(judge.classes)]
        return Evaluator(judge, examples, names, settings, folder=folder, keep=keep).evaluate(chosen)


def flags(evaluation):
    return {flag.name: flag.detail for flag in evaluation.flags}
