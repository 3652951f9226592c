from torch import nn


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
