"""A federation of clients with chosen sizes."""

import numpy as np
import torch
from torch import nn

from bench import Examples, Settings
from bench.core.examples import Source
from bench.data.split import make_split
from bench.images.networks import ImageClassifier
from bench.plugins.registry import Registry
from bench.training.federation import Federation


def federation(sizes, defence=None, body=None, **settings):
    torch.manual_seed(0)
    n = sum(sizes)
    examples = Examples(torch.rand(n, 1, 4, 4), torch.arange(n) % 3)
    source = Source(examples, examples, list("abc"), "", np.repeat(np.arange(len(sizes)), sizes))
    settings = Settings(data="test", model="test", eps=0.05, **{"train_steps": 2, **settings})
    body = body or nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    model = ImageClassifier(body, (1, 4, 4), 3)
    return Federation(
        model, defence or Registry().defence("fedavg", {}), make_split(source, settings, 0), settings, 0
    )
