"""A user's own images: an .npz file, a folder of classes, a table, or a Hub data set."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from bench._util.hashing import digest_arrays
from bench.core.examples import Examples, Source
from bench.errors import BenchError
from bench.images.data_sets import IMAGE_NAMES, load_published
from bench.images.torchvision_layouts import LAYOUTS
from bench.loading.image_files import File, file_pixels, is_image_name
from bench.loading.image_folders import class_of, find_images
from bench.loading.labels import Column, encode_owners, training_labels
from bench.loading.pixels import Archive, Pixels, label_values, pixels_in_memory
from bench.loading.repeats import without_repeats
from bench.loading.splits import TEST_NAMES, TRAIN_NAMES, train_and_test, unused_note, with_test_data
from bench.loading.table_files import LABEL_NAMES, Table
from bench.loading.tables import client_column, label_column, locate, open_tables
from bench.settings import Settings

_IMAGE_COLUMNS = ("image", "img", "file_name", "image_path", "file_path", "path", "file")
_INPUT_ARRAYS = ("x", "images", "data")


@dataclass(frozen=True)
class ImageSplit:
    pixels: Pixels
    labels: Column
    clients: Column | None = None
    notes: tuple[str, ...] = ()


def load_user_images(settings: Settings) -> Source:
    test_splits = open_images(settings.test_data, settings) if settings.test_data else None
    splits = with_test_data(open_images(settings.data, settings, clients=True), test_splits)
    labels, class_names = training_labels(settings.data, [split.labels for split in splits])
    if splits[0].pixels.shape != splits[-1].pixels.shape:
        raise BenchError(
            f"The training images are {splits[0].pixels.shape} and the test images "
            f"{splits[-1].pixels.shape}, as channels, height and width. They must agree."
        )
    owners = encode_owners(splits[0].clients) if splits[0].clients else None
    # Putting them in order makes a second copy.
    splits[0].pixels.check_memory(
        sum(split.pixels.size for split in splits), 2 * splits[0].pixels.value_bytes
    )
    images = [torch.from_numpy(split.pixels.load()) for split in splits]
    if images[0].dtype != images[-1].dtype:  # Repeats are found by their bytes.
        images = [x / 255 if x.dtype == torch.uint8 else x for x in images]
    train = Examples(images[0], torch.from_numpy(labels[0]))
    test = Examples(images[1], torch.from_numpy(labels[1])) if splits[1:] else None
    notes = tuple(dict.fromkeys(splits[0].notes + splits[-1].notes))
    source = without_repeats(Source(train, test, class_names, "", owners, notes), settings.data)

    arrays = [] if source.owners is None else [source.owners]
    for examples in filter(None, (source.train, source.test)):
        arrays += [examples.inputs.numpy(), examples.labels.numpy()]
    return replace(source, hash=digest_arrays(*arrays))


def open_images(data: str, settings: Settings, *, clients: bool = False) -> list[ImageSplit]:
    """The training and test splits, or the only one. No image is read yet."""
    settings = settings if clients else settings.model_copy(update={"client_column": None})
    if splits := open_image_files(data, settings):
        return splits
    return [table_images(table, data, settings) for table in open_tables(data, settings)]


def open_image_files(data: str, settings: Settings) -> list[ImageSplit] | None:
    """None if `data` is a table, a folder of tables or a Hub id."""
    path = locate(data, IMAGE_NAMES)
    if path and path.is_file() and path.suffix.lower() == ".npz":
        return _archive(Archive(path), settings)
    if not path or not path.is_dir() or (path / "metadata.csv").is_file():
        return None
    splits = _published(path) or _class_folders(path, settings)
    if splits and settings.client_column:
        raise BenchError(
            f"client_column needs a table: put a metadata.csv with the columns file_name, label and "
            f"{settings.client_column} in {path}."
        )
    return splits


def source_splits(origin: str, source: Source) -> list[ImageSplit]:
    def split(name: str, examples: Examples) -> ImageSplit:
        labels = Column(examples.labels.tolist(), lambda row: f"{name}, row {row + 1}", source.class_names)
        return ImageSplit(pixels_in_memory(name, examples.inputs, "chw"), labels)

    if source.test is None:
        return [split(origin, source.train)]
    return [split(f"{origin} (train)", source.train), split(f"{origin} (test)", source.test)]


def image_column(table: Table, settings: Settings) -> str | None:
    """The column of images, or of their files' names."""

    def holds_images(column: str) -> bool:
        if type(table.feature(column)).__name__ == "Image":
            return True
        return is_image_name(str(table.values(column)[0]).strip())

    if settings.input_columns:
        candidates = [table.require(name) for name in settings.input_columns[:1]]
    else:
        named = [column for name in _IMAGE_COLUMNS if (column := table.find([name]))]
        candidates = named or [column for column in table.columns if hasattr(table.feature(column), "decode")]
    return next(filter(holds_images, candidates), None)


def table_images(table: Table, data: str, settings: Settings) -> ImageSplit:
    if (column := image_column(table, settings)) is None:
        raise BenchError(
            f"{table.origin} has no column of images or file names, among {', '.join(table.columns)}. "
            'For texts, set modality = "text"; otherwise set input_columns.'
        )
    labels = label_column(table, settings)
    home = locate(data) or Path()
    home = home.parent if home.is_file() else home
    cells = table.values(column) if table.dataset is None else table.dataset.data.column(column)

    def file(row: int) -> File:
        cell = cells[row] if table.dataset is None else cells[row].as_py()
        if isinstance(cell, dict):
            return io.BytesIO(cell["bytes"]) if cell.get("bytes") else home / (cell.get("path") or "")
        return home / str(cell).strip().replace("\\", "/")

    pixels = file_pixels(table.origin, len(labels.values), file, table.place, settings.image_size)
    return ImageSplit(pixels, labels, client_column(table, settings), table.notes)


def _archive(archive: Archive, settings: Settings) -> list[ImageSplit]:
    inputs = settings.input_columns or _INPUT_ARRAYS
    labels = [settings.label_column] if settings.label_column else ["y", *LABEL_NAMES]

    def find(names: Sequence[str], split: str) -> str | None:
        return archive.find(*(each for name in names for each in (name + split, split + name)))

    def column(names: Sequence[str], split: str, size: int) -> Column:
        name = find(names, split) or archive.require(f"{names[0]}_{split}".rstrip("_"))
        origin = f"'{name}' in {archive.path}"
        return Column(label_values(origin, archive.whole(name), size), lambda row: f"{origin}, index {row}")

    found = {
        split or "train": (split, name)
        for split in ("", *TRAIN_NAMES, *TEST_NAMES)
        if (name := find(inputs, split))
    }
    if not found:
        raise BenchError(
            f"{archive.path} has no array named {inputs[0]}, only {', '.join(archive.names) or 'none'}. "
            "Write it with numpy.savez(file, x=images, y=labels)."
        )
    chosen = train_and_test(str(archive.path), found)
    notes = unused_note([name for key, (_, name) in found.items() if key not in chosen])
    splits: list[ImageSplit] = []
    for key in chosen:
        split, name = found[key]
        pixels = Pixels(f"'{name}' in {archive.path}", *archive.reader(name))
        y = column(labels, split, pixels.size)
        if not settings.label_column and "output_names" in archive.names:  # As --save writes them.
            y = replace(y, names=[str(each) for each in archive.whole("output_names")])
        clients = None
        if settings.client_column and not splits:
            clients = column([settings.client_column], split, pixels.size)
        splits.append(ImageSplit(pixels, y, clients, notes))
    return splits


def _published(folder: Path) -> list[ImageSplit] | None:
    found = {name: files for name, layout in LAYOUTS.items() if (files := layout.find(folder, named=True))}
    if len(found) > 1:
        raise BenchError(
            f"{folder} holds {' and '.join(found)}. Set BENCH_DATA to it, and name one as the data."
        )
    for name, files in found.items():
        source = load_published(name, files)
        if name == "fashion_mnist" and "fashion" not in str(files[0].resolve()).lower():
            source = replace(source, class_names=list("0123456789"))  # MNIST has the same file names.
        return source_splits(str(folder), source)
    return None


def _class_folders(root: Path, settings: Settings) -> list[ImageSplit] | None:
    homes, notes = find_images(root)

    def split(home: Path, files: list[Path]) -> ImageSplit:
        def place(row: int) -> str:
            return str(files[row])

        labels = Column([class_of(file, home) for file in files], place, kind="folders")
        pixels = file_pixels(str(home), len(files), files.__getitem__, place, settings.image_size)
        return ImageSplit(pixels, labels, notes=notes)

    return [split(home, files) for home, files in homes.items()] or None
