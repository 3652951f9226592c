"""Pairing a model with test examples: how it is called, on which examples, and which output is right."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from bench._util.seeding import seeded
from bench.core.classifier import Classifier
from bench.core.examples import Examples
from bench.data.sampling import Indices, interleave, rows_by_class
from bench.loading.labels import class_count, encode_labels
from bench.loading.matching import Outputs, match_labels
from bench.loading.modules import UserClassifier, borrowed
from bench.loading.pixels import LazyExamples, Pixels
from bench.settings import Settings
from bench.standalone.assessment import Subject
from bench.standalone.inputs import Inputs
from bench.standalone.networks import Network
from bench.standalone.options import Options


@contextmanager
def paired(network: Network, inputs: Inputs, settings: Settings, options: Options) -> Iterator[Subject]:
    """The network comes back as it was when the context ends."""
    x = inputs.x
    rows = _sample(encode_labels(inputs.labels)[0][-1], options.limit)
    unlabelled = np.zeros(len(rows), np.int64)
    examples: Examples
    if isinstance(x, Pixels):
        x.check(rows)
        examples = LazyExamples(torch.empty(len(rows), 0), torch.from_numpy(unlabelled), pixels=x, rows=rows)
    else:
        examples = Examples.from_texts([x[row] for row in rows.tolist()], unlabelled)

    with borrowed(network.module, copy_weights=isinstance(x, Pixels)):
        names = options.classes or network.names
        if isinstance(network.module, Classifier):
            model = network.module
        elif isinstance(x, Pixels):
            classes = max(2, len(names or ()) or class_count(inputs.labels))
            model = UserClassifier(network.module, x.shape, classes, x.layout, sure=network.in_memory)
        else:
            from bench.text.models import output_names, wrap_text_model

            model = wrap_text_model(network.module, network.tokenizer, settings.max_length)
            names = names or output_names(network.module)

        declared = bool(options.classes or network.record)
        match = match_labels(inputs.labels, Outputs(_count_outputs(model, examples), names, declared))
        examples = replace(examples, labels=torch.from_numpy(match.labels[rows]))
        yield Subject(
            model, examples, match.class_names, rows.tolist(), inputs.origin, match.how, network.record
        )


def _sample(labels: Indices, limit: int | None) -> Indices:
    """A fixed sample in the classes' proportions. Files are often sorted by class, so no prefix would do."""
    groups = rows_by_class(labels, int(labels.max()) + 1, np.random.default_rng(0))
    return np.sort(interleave(groups, balanced=False)[:limit])


def _count_outputs(model: Classifier, examples: Examples) -> int:
    batch = model.batch(model.encode(examples[:2]))
    with torch.no_grad(), seeded("outputs"):
        return int(model(batch.x, batch.mask).shape[1])
