"""Small images, and how to compare sets of them."""

from pathlib import Path

from bench import Settings
from bench.core.modality import load_source


def images(path, **values):
    return load_source(Settings(data=str(path), model="mlp", eps=0.1, **values))


def by_image(examples, values):
    return {image.numpy().tobytes(): value for image, value in zip(examples.inputs, values, strict=True)}


def by_image_of(x, values):
    return {image.tobytes(): value for image, value in zip(x, values.tolist(), strict=True)}


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)
