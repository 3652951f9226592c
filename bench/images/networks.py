"""The built-in image models."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.core.classifier import Classifier
from bench.errors import BenchError
from bench.speed.crop import crop_input
from bench.speed.pooled import PoolingSequential
from bench.speed.stem import StemConv2d
from bench.speed.winograd import use_winograd

Shape = tuple[int, ...]
"""Channels, height and width."""


class ImageClassifier(Classifier):
    """A body that ends in one feature vector per image, and a linear head."""

    def __init__(self, body: nn.Module, shape: Shape, classes: int) -> None:
        super().__init__()
        try:
            with torch.no_grad():
                width = body.eval()(torch.zeros(1, *shape)).shape[1]
        except RuntimeError as error:
            raise BenchError(f"The model does not fit images of shape {shape}: {error}") from error
        use_winograd(body)
        self.body = body.to(memory_format=torch.channels_last)
        self.head = nn.Linear(width, classes)
        self.train()

    def embed(self, inputs: Tensor) -> Tensor:
        return super().embed(inputs.contiguous(memory_format=torch.channels_last))

    def features(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        features: Tensor = self.body(x)
        return features


class Centre(nn.Module):
    """Maps pixels in [0, 1] to about zero mean and unit spread."""

    def forward(self, x: Tensor) -> Tensor:
        return (x - 0.5).mul_(4)


def resnet18(shape: Shape, classes: int) -> Classifier:
    """ResNet-18 as used on CIFAR: a 3×3 stem and no first pooling."""
    from torchvision import models

    body = models.resnet18()
    body.conv1 = StemConv2d(shape[0], 64, 3, padding=1, bias=False)
    body.maxpool = body.fc = nn.Identity()
    return ImageClassifier(nn.Sequential(Centre(), body), shape, classes)


def calfat_cnn(shape: Shape, classes: int) -> Classifier:
    """CalFAT's CNN. Pooling before ReLU computes the same function, with a quarter of the ReLU's work."""
    body = PoolingSequential(
        *(StemConv2d(shape[0], 128, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(128, 128, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(128, 128, 3), nn.ReLU(inplace=True), nn.Flatten()),
    )
    # Two unpadded convolutions, each pooled, read 6 pixels and a multiple of 4.
    read = tuple(side - (side - 6) % 4 for side in shape[1:])
    crop_input(body, tuple(shape[1:]), read)
    return ImageClassifier(body, shape, classes)


def small_cnn(shape: Shape, classes: int) -> Classifier:
    """Two 5×5 convolutions of 16 and 32 channels, each pooled, and a hidden layer of 128."""
    body = PoolingSequential(
        Centre(),
        *(nn.Conv2d(shape[0], 16, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.LazyLinear(128), nn.ReLU(inplace=True)),
    )
    return ImageClassifier(body, shape, classes)


def lenet(shape: Shape, classes: int) -> Classifier:
    """LeNet-5 with tanh and average pooling, as in CalFAT's code. It pads 28×28 images to the 32×32 it needs."""
    body = nn.Sequential(
        *(StemConv2d(shape[0], 6, 5, padding=max(0, 32 - shape[1]) // 2), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.LazyLinear(120), nn.Tanh()),
        *(nn.Linear(120, 84), nn.Tanh()),
    )
    return ImageClassifier(body, shape, classes)


def light(shape: Shape, classes: int) -> Classifier:
    """Two convolutions and a hidden layer at half resolution: 1.5M multiply-adds on CIFAR.

    Halving the resolution first removes fine detail that a short run has no time to learn to ignore.
    """
    body = PoolingSequential(
        *(nn.AvgPool2d(2), Centre()),
        *(nn.Conv2d(shape[0], 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.LazyLinear(128), nn.ReLU(inplace=True)),
    )
    return ImageClassifier(body, shape, classes)


def mlp(shape: Shape, classes: int) -> Classifier:
    """One hidden layer, for digits and smoke runs."""
    body = nn.Sequential(Centre(), nn.Flatten(), nn.LazyLinear(64), nn.ReLU(inplace=True))
    return ImageClassifier(body, shape, classes)


IMAGE_MODELS: dict[str, Callable[[Shape, int], Classifier]] = {
    "resnet18-cifar": resnet18,
    "calfat-cnn": calfat_cnn,
    "small-cnn": small_cnn,
    "lenet": lenet,
    "light": light,
    "mlp": mlp,
}
