"""Data sets with chosen class sizes."""

import torch

from bench import Examples, Settings
from bench.core.examples import Source


def settings(**values):
    return Settings(data="test", model="test", eps=0.1, **values)


def numbered(counts, first=0):
    """Examples whose input is their own number."""
    labels = torch.repeat_interleave(torch.tensor(counts))
    return Examples(torch.arange(first, first + len(labels)), labels)


def source(train, test=None):
    return Source(
        numbered(train), test and numbered(test, sum(train)), [str(c) for c in range(len(train))], ""
    )
