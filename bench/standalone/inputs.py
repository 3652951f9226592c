"""The test data of an evaluation, from files or from memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bench.core.examples import Text
from bench.errors import BenchError
from bench.images.data_sets import IMAGE_NAMES, load_image_set
from bench.images.own_data import ImageSplit, image_column, open_image_files, source_splits, table_images
from bench.loading.hub_data import local_folder
from bench.loading.labels import Column
from bench.loading.pixels import Pixels, label_values, pixels_in_memory
from bench.loading.tables import label_column, locate, open_tables, texts_of
from bench.settings import Settings
from bench.text.data_sets import TEXT_SETS


@dataclass(frozen=True)
class Inputs:
    origin: str
    x: Pixels | Sequence[Text]
    labels: list[Column]
    """Of each split, the test split's last. A training split tells of classes that the test split lacks."""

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
        return Inputs(test.origin, table_images(test, data, settings).pixels, labels)
    return Inputs(test.origin, texts_of(test, settings), labels)


def inputs_in_memory(x: Any, y: Any, *, texts: bool) -> Inputs:
    examples: Pixels | list[Text]
    if texts:
        examples = _texts(x)
    elif isinstance(x, list | tuple) and x and isinstance(x[0], str | tuple):
        raise BenchError("x must hold images. For texts, pass the model's tokenizer as well.")
    else:
        examples = pixels_in_memory("x", x)
    values = label_values("y", y, examples.size if isinstance(examples, Pixels) else len(examples))
    column = Column(
        values, lambda row: f"y[{row}]", kind="values" if isinstance(values[0], str) else "indices"
    )
    return Inputs("x", examples, [column])


def _images(splits: list[ImageSplit]) -> Inputs:
    pixels = splits[-1].pixels
    return Inputs(pixels.origin, pixels, [split.labels for split in splits])


def _texts(x: Any) -> list[Text]:
    examples = [x] if isinstance(x, str) else x
    texts = [tuple(each) if isinstance(each, list | tuple) else (each,) for each in examples]
    if not texts or not all(isinstance(field, str) for text in texts for field in text):
        raise BenchError("With a tokenizer, x must be a list of texts, or of pairs of texts.")
    return texts
