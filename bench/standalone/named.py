"""`bench eval`: finding the model and the data that its options name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bench._util.progress import Progress
from bench._util.seeding import seeded
from bench.core.classifier import Classifier
from bench.core.examples import Examples
from bench.data.split import Split
from bench.errors import BenchError
from bench.images.data_sets import IMAGE_NAMES, load_image_set
from bench.images.models import call_function, is_hub_model, offered_arguments, user_function
from bench.images.own_data import ImageSplit, image_column, open_image_files, source_splits, table_images
from bench.loading.hub_data import local_folder
from bench.loading.modules import materialise
from bench.loading.pixels import LazyExamples, pixels_in_memory
from bench.loading.table_files import Table
from bench.loading.tables import label_column, locate, open_tables, texts_of
from bench.loading.weight_files import load_weights
from bench.records.record import Record, load_record
from bench.records.submission import records_of
from bench.runs.build import default_device
from bench.runs.replay import recorded_model, recorded_split
from bench.settings import Settings
from bench.standalone.assessment import Subject
from bench.standalone.subjects import image_subject, text_subject
from bench.text.data_sets import TEXT_SETS


@dataclass(frozen=True)
class TrainedRun:
    folder: Path
    record: Record

    def has_data(self, data: str | None) -> bool:
        own = [name for name in (self.record.settings.data, self.record.settings.test_data) if name]
        return data is None or any(
            data == name or Path(data).resolve() == Path(name).resolve() for name in own
        )


def find_run(model: str) -> TrainedRun | None:
    """The run that `model` names by its folder or its record."""
    path = Path(model)
    if not ((path.is_file() and path.suffix == ".json") or (path / "checkpoint").is_dir()):
        return None
    # Under several protocols, prefer the record that departs least from its suite.
    record = min(map(load_record, records_of(path)), key=lambda each: len(each.overrides))
    return TrainedRun(path if path.is_dir() else path.parent, record)


def open_test_data(settings: Settings) -> ImageSplit | Table:
    """The data's test split or, if it has none, all of it. A Table holds texts."""
    data = settings.data
    if data in IMAGE_NAMES:
        return source_splits(data, load_image_set(data))[-1]
    if spec := TEXT_SETS.get(data):
        # Suites pool the splits, but a model from elsewhere was trained on the official training split.
        hub_id = spec.hub_id + (f":{spec.hub_config}" if spec.hub_config else "")
        source = str(local_folder(data) or hub_id)
        return open_tables(source, settings)[-1]
    locate(data, [*IMAGE_NAMES, *TEXT_SETS])
    if splits := open_image_files(data, settings):
        return splits[-1]
    table = open_tables(data, settings)[-1]
    return table_images(table, data, settings) if image_column(table, settings) else table


def own_test_subject(run: TrainedRun, limit: int | None) -> Subject:
    """A run's own test examples, which are never among its training examples."""
    split = recorded_split(run.record, limit)
    model, examples, rows = (
        recorded_model(run.record, run.folder, split),
        split.test,
        np.arange(len(split.test)),
    )
    if examples.texts is None:
        pixels = pixels_in_memory("the test split", examples.inputs, "chw")
        examples = LazyExamples(torch.empty(len(rows), 0), examples.labels, pixels=pixels, rows=rows)
    origin = f"{run.record.settings.data} ({run.record.settings.split})"
    return Subject(model, examples, split.class_names, rows.tolist(), origin, run.record)


@contextmanager
def named_subject(
    settings: Settings,
    data: ImageSplit | Table,
    run: TrainedRun | None,
    weights: str | None,
    classes: Sequence[str] | None,
    limit: int | None,
    progress: Progress,
) -> Iterator[Subject]:
    record = run.record if run else None
    classes = record.evaluation.class_names if record else classes
    if isinstance(data, Table):

        def wrap(names: list[str]) -> Classifier:
            if run:
                return _run_model(run, Examples.from_texts([], []))
            return _text_model(settings, weights, names, progress)

        texts, labels = texts_of(data, settings), label_column(data, settings)
        yield replace(text_subject(wrap, texts, labels, classes, limit, data.origin), record=record)
        return
    if run:
        network: nn.Module = _run_model(run, Examples(data.pixels[np.arange(1)], torch.zeros(1)))
    else:
        network, own_names = _image_model(settings.model, weights, data, classes, progress)
        classes = classes or own_names
    with image_subject(network, data, classes, limit, sure=False) as subject:
        yield replace(subject, record=record)


def _run_model(run: TrainedRun, like: Examples) -> Classifier:
    split = Split(like, [], like, run.record.evaluation.class_names, run.record.data)
    return recorded_model(run.record, run.folder, split)


def _image_model(
    name: str, weights: str | None, data: ImageSplit, classes: Sequence[str] | None, progress: Progress
) -> tuple[nn.Module, list[str] | None]:
    count = len(classes or data.labels.names or set(data.labels.values))
    network, names = _from_function(name, offered_arguments(data.pixels.shape, count)), None
    if network is None:
        from bench.loading.hub_image_models import load_hub_model

        network, names = load_hub_model(name)
    if not isinstance(network, nn.Module):
        raise BenchError(
            f"'{name}' must return a torch.nn.Module, but it returns a {type(network).__name__}."
        )
    materialise(network, data.pixels.shape)
    _load(network, weights, progress)
    return network.to(default_device()), names


def _text_model(settings: Settings, weights: str | None, names: list[str], progress: Progress) -> Classifier:
    from bench.text.models import load_text_classifier, wrap_text_model

    built = _from_function(settings.model, {"num_classes": len(names)})
    if built is None:
        return load_text_classifier(settings.model, names, settings.max_length).to(default_device())
    if not isinstance(built, tuple) or len(built) != 2 or not isinstance(built[0], nn.Module):
        raise BenchError(
            f"The data holds texts, so '{settings.model}' must return a model and its tokeniser."
        )
    _load(built[0], weights, progress)
    return wrap_text_model(built[0].to(default_device()), built[1], names, settings.max_length)


def _from_function(name: str, offered: dict[str, object]) -> Any:
    """What the user's function returns; None for a Hub model."""
    if function := user_function(name):
        with seeded("model"):
            if (built := call_function(name, function, offered, keep_defaults=True)) is None:
                raise BenchError(f"'{name}' returns None. It must return the model.")
        return built
    return None


def check_model_name(name: str, weights: str | None) -> None:
    if user_function(name):
        return
    if Path(name).is_file() or not is_hub_model(name):
        raise BenchError(
            f"'{name}' is not a run's folder, FILE.py:FUNCTION or a Hub id. Weights need their architecture "
            "and its normalisation: write a function that returns the model, and pass the file as --weights."
        )
    if weights:
        raise BenchError("--weights goes with FILE.py:FUNCTION. A Hub model brings its own.")


def _load(network: nn.Module, weights: str | None, progress: Progress) -> None:
    if weights and (unused := load_weights(network, weights)):
        progress.warn(f"The model has no place for these tensors of {weights}: {', '.join(unused[:5])}.")
