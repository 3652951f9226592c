"""The test data of an evaluation, from files or from memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, Dataset

from bench.core.examples import Text
from bench.errors import BenchError
from bench.images.data_sets import IMAGE_NAMES, load_image_set
from bench.images.own_data import ImageSplit, image_column, open_image_files, source_splits, table_images
from bench.loading.hub_data import local_folder
from bench.loading.labels import Column, check_characters
from bench.loading.pixels import Pixels, label_values, pixels_in_memory
from bench.loading.tables import label_column, locate, open_tables, texts_of
from bench.loading.torch_datasets import declared_classes, read_dataset
from bench.settings import Settings
from bench.text.data_sets import TEXT_SETS


@dataclass(frozen=True)
class Inputs:
    origin: str
    x: Pixels | Sequence[Text]
    labels: list[Column]
    """Of each split, the test split's last. A training split tells of classes that the test split lacks."""
    notes: tuple[str, ...] = ()

    @property
    def modality(self) -> str:
        return "image" if isinstance(self.x, Pixels) else "text"


def open_inputs(settings: Settings) -> Inputs:
    """The data's test split or, if it has none, all of it."""
    data = settings.data
    if data in IMAGE_NAMES:
        return _images(source_splits(data, load_image_set(data)))
    if spec := TEXT_SETS.get(data):
        # Suites pool the splits, but a model from elsewhere was trained on the official training split.
        hub_id = spec.hub_id + (f":{spec.hub_config}" if spec.hub_config else "")
        data = str(local_folder(data) or hub_id)
    else:
        locate(data, [*IMAGE_NAMES, *TEXT_SETS])
        if splits := open_image_files(data, settings):
            return _images(splits)
    tables = open_tables(data, settings)
    test = tables[-1]
    labels = [label_column(table, settings) for table in tables]
    if image_column(test, settings):
        return Inputs(test.origin, table_images(test, data, settings).pixels, labels, test.notes)
    return Inputs(test.origin, texts_of(test, settings), labels, test.notes)


def inputs_in_memory(x: Any, y: Any, *, texts: bool) -> Inputs:
    """Without `y`, `x` is a Dataset or a DataLoader."""
    names = None
    if y is None:
        names = declared_classes(x)
        x, y = read_dataset(x)
    elif isinstance(x, Dataset | DataLoader):
        raise BenchError(f"A {type(x).__name__} brings its own labels. Leave out y.")
    examples: Pixels | list[Text]
    if texts:
        examples = _texts(x)
    elif isinstance(x, list | tuple) and x and isinstance(x[0], str | tuple):
        raise BenchError("x must hold images. For texts, pass the model's tokenizer as well.")
    else:
        examples = pixels_in_memory("x", x)
    values = label_values("y", y, examples.size if isinstance(examples, Pixels) else len(examples))
    column = Column(values, lambda row: f"y[{row}]")
    if not isinstance(values[0], str):
        column = replace(column, names=names, kind="indices")
    return Inputs("x", examples, [column])


def _images(splits: list[ImageSplit]) -> Inputs:
    pixels = splits[-1].pixels
    return Inputs(pixels.origin, pixels, [split.labels for split in splits], splits[-1].notes)


def _texts(x: Any) -> list[Text]:
    examples = [x] if isinstance(x, str) else x
    texts = [tuple(each) if isinstance(each, list | tuple) else (each,) for each in examples]
    if not texts or not all(isinstance(field, str) for text in texts for field in text):
        raise BenchError("With a tokenizer, x must be a list of texts, or of pairs of texts.")
    for row, text in enumerate(texts):
        check_characters("".join(text), f"x[{row}]")
    return texts
