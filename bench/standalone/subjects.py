"""Pairing a model with test examples: how it is called, on which examples, and which output is right."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from bench._util.seeding import seeded
from bench.core.classifier import Classifier
from bench.core.examples import Examples, Text
from bench.data.sampling import Indices, interleave, rows_by_class
from bench.loading.labels import class_count
from bench.loading.matching import Outputs, match_labels
from bench.loading.modules import UserClassifier, borrowed
from bench.loading.pixels import LazyExamples, Pixels
from bench.standalone.assessment import Subject
from bench.standalone.inputs import Inputs
from bench.standalone.networks import Network
from bench.standalone.options import Options


@contextmanager
def paired(network: Network, inputs: Inputs, options: Options) -> Iterator[Subject]:
    """The network comes back as it was when the context ends."""
    x = inputs.x
    with borrowed(network.module, copy_weights=isinstance(x, Pixels)):
        names = options.classes or network.names
        if isinstance(network.module, Classifier):
            model = network.module
        elif isinstance(x, Pixels):
            classes = max(2, len(names or ()) or class_count(inputs.labels))
            real = _some_images(x)
            model = UserClassifier(
                network.module, x.shape, classes, x.layout, sure=network.in_memory, real=real
            )
        else:
            from bench.text.models import output_names, wrap_text_model

            model = wrap_text_model(network.module, network.tokenizer, options.max_length, x)
            names = names or output_names(network.module)

        declared = bool(options.classes or network.record)
        match = match_labels(inputs.labels, Outputs(_count_outputs(model, x), names, declared))
        rows = _sample(match.data_labels, options.limit)
        examples = _examples(x, rows, match.labels[rows])
        yield Subject(
            model,
            examples,
            match.class_names,
            rows.tolist(),
            inputs.origin,
            match.how,
            network.record,
            (*inputs.notes, *network.notes, *_length_notes(model, examples)),
        )


def _some_images(x: Pixels) -> Tensor:
    rows = np.unique(np.linspace(0, x.size - 1, 8).astype(np.int64))
    x.check(rows)
    images = x[rows]
    return images / 255 if images.dtype == torch.uint8 else images


def _length_notes(model: Classifier, examples: Examples) -> list[str]:
    if examples.texts is None:
        return []
    from bench.text.tokens import TokenClassifier

    if not isinstance(model, TokenClassifier) or not (cut := model.count_cut(examples.texts)):
        return []
    return [f"{cut} of {len(examples)} texts are longer than {model.max_length} tokens, and were cut there."]


def _examples(x: Pixels | Sequence[Text], rows: Indices, labels: Indices) -> Examples:
    if not isinstance(x, Pixels):
        return Examples.from_texts([x[row] for row in rows.tolist()], labels)
    x.check(rows)
    return LazyExamples(torch.empty(len(rows), 0), torch.from_numpy(labels), pixels=x, rows=rows)


def _sample(labels: Indices, limit: int | None) -> Indices:
    """A fixed sample in the classes' proportions. Files are often sorted by class, so no prefix would do."""
    groups = rows_by_class(labels, int(labels.max()) + 1, np.random.default_rng(0))
    return np.sort(interleave(groups, balanced=False)[:limit])


def _count_outputs(model: Classifier, x: Pixels | Sequence[Text]) -> int:
    zeros = np.zeros(2, np.int64)
    if isinstance(x, Pixels):
        examples = Examples(x[zeros], torch.from_numpy(zeros))
    else:
        examples = Examples.from_texts([x[0], x[0]], zeros)
    batch = model.batch(model.encode(examples))
    with torch.no_grad(), seeded("outputs"):
        return int(model(batch.x, batch.mask).shape[1])
