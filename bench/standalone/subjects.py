"""Pairing a model with test examples: which examples, and which of the model's outputs each label is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from bench.core.classifier import Classifier
from bench.core.examples import Examples, Text
from bench.data.sampling import Indices, interleave, rows_by_class
from bench.errors import BenchError, unknown
from bench.images.own_data import ImageSplit
from bench.loading.labels import Column, encode_labels, is_numbered
from bench.loading.modules import UserClassifier, borrowed
from bench.loading.pixels import LazyExamples
from bench.standalone.assessment import Subject


@contextmanager
def image_subject(
    network: nn.Module,
    split: ImageSplit,
    model_classes: Sequence[str] | None,
    limit: int | None,
    *,
    sure: bool,
) -> Iterator[Subject]:
    """`model_classes` names the model's outputs. If `sure`, the model takes the images as given."""
    (labels,), names = encode_labels([split.labels])
    pixels, rows = split.pixels, sample_rows(labels, limit)
    pixels.check(rows)
    with borrowed(network):
        expected = int(names[-1]) + 1 if is_numbered(names) and not split.from_folders else len(names)
        classes = len(model_classes) if model_classes else expected
        if isinstance(network, Classifier):
            model: Classifier = network
            with torch.no_grad():
                outputs = model(model.batch(Examples(pixels[rows[:2]], torch.zeros(0))).x).shape[1]
        else:
            model = wrapped = UserClassifier(network, pixels.shape, max(2, classes), pixels.layout, sure=sure)
            outputs = wrapped.classes
        if split.from_folders and not model_classes:
            _check_folder_order(names, outputs)
        places, class_names = output_places(names, model_classes, outputs)
        y = torch.from_numpy(places[labels[rows]])
        examples = LazyExamples(torch.empty(len(rows), 0), y, pixels=pixels, rows=rows)
        yield Subject(model, examples, class_names, rows.tolist(), pixels.origin)


def text_subject(
    wrap: Callable[[list[str]], Classifier],
    texts: Sequence[Text],
    column: Column,
    model_classes: Sequence[str] | None,
    limit: int | None,
    origin: str,
) -> Subject:
    """`wrap` gives the model with its outputs in the order of the class names that it is passed."""
    (labels,), names = encode_labels([column])
    if model_classes:
        places, names = output_places(names, model_classes, len(model_classes))
        labels = places[labels]
    rows = sample_rows(labels, limit)
    return Subject(wrap(names), Examples.from_texts(texts, labels)[rows], names, rows.tolist(), origin)


def sample_rows(labels: Indices, limit: int | None) -> Indices:
    """A fixed sample in the classes' proportions. Files are often sorted by class, so no prefix would do."""
    if limit is not None and limit < 1:
        raise BenchError(f"limit must be at least 1, but it is {limit}.")
    groups = rows_by_class(labels, int(labels.max()) + 1, np.random.default_rng(0))
    return np.sort(interleave(groups, balanced=False)[:limit])


def output_places(
    names: list[str], model_classes: Sequence[str] | None, outputs: int
) -> tuple[Indices, list[str]]:
    """For each of the data's classes, the model's output; and a name for each output."""
    if model_classes and len(model_classes) != outputs:
        raise BenchError(f"{len(model_classes)} class names were given, but the model has {outputs} outputs.")
    if model_classes:
        matches = [_matching(name, model_classes) for name in names]
        if all(len(found) == 1 for found in matches):
            return np.array([found[0] for found in matches]), list(model_classes)
        if not is_numbered(names) or is_numbered(model_classes):
            name, found = next(each for each in zip(names, matches, strict=True) if len(each[1]) != 1)
            if found:
                raise BenchError(f"The class '{name}' names {len(found)} of the model's outputs.")
            raise BenchError(
                f"The data has a class that the model lacks. {unknown('class', name, model_classes)!s:.400}"
            )
    if is_numbered(names) and int(names[-1]) < outputs:
        return np.array([int(name) for name in names]), list(model_classes or map(str, range(outputs)))
    if is_numbered(names) or len(names) != outputs:
        raise BenchError(
            f"The model has {outputs} outputs, and the data has {len(names)} classes, from '{names[0]}' to "
            f"'{names[-1]}'. Name the model's outputs in order, with --classes or class_names."
        )
    return np.arange(outputs), names


def _matching(name: str, model_classes: Sequence[str]) -> list[int]:
    def key(text: str) -> str:
        return " ".join(text.casefold().replace("_", " ").split())

    listed = list(enumerate(model_classes))
    return (
        [index for index, each in listed if each == name]
        or [index for index, each in listed if key(each) == key(name)]
        # ImageNet's names list synonyms, as in "tabby, tabby cat".
        or [index for index, each in listed if key(name) in map(key, each.split(","))]
    )


def _check_folder_order(names: list[str], outputs: int) -> None:
    if is_numbered(names) and len(names) == outputs and sorted(names) != names:
        raise BenchError(
            "The folders are numbered, and torchvision's ImageFolder puts 10 before 2, so the model may know "
            "them in either order. Name its outputs in order with --classes."
        )
