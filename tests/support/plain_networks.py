"""A network as people write them, and how to prepare one for a rewrite."""

import torch
from torch import nn
from torch.nn import functional

from bench import Batch
from bench.images.networks import ImageClassifier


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
