"""A user's own images: an .npz file, a folder of classes, a table, or a Hub data set."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from bench._util.hashing import digest_arrays
from bench.core.examples import Examples, Source
from bench.data.sampling import Indices
from bench.errors import BenchError
from bench.images.data_sets import IMAGE_NAMES, load_published
from bench.images.torchvision_layouts import LAYOUTS
from bench.loading.image_cache import content_order
from bench.loading.labels import Column, check_trainable, encode_labels, encode_owners
from bench.loading.pixels import Archive, Pixels, label_values, pixels_in_memory
from bench.loading.table_files import Table
from bench.loading.tables import (
    LABEL_NAMES,
    TEST_NAMES,
    TRAIN_NAMES,
    client_column,
    label_column,
    locate,
    open_tables,
    train_and_test,
    with_test_data,
)
from bench.settings import Settings

_IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_IMAGE_COLUMNS = ("image", "img", "file_name", "image_path", "file_path", "path", "file")
_INPUT_ARRAYS = ("x", "images", "data")
_GREY_MODES = ("1", "L", "LA", "I;16", "I;16B")

ImageFile = Path | io.BytesIO


@dataclass(frozen=True)
class ImageSplit:
    pixels: Pixels
    labels: Column
    clients: Column | None = None


def load_user_images(settings: Settings) -> Source:
    test_splits = open_images(settings.test_data, settings) if settings.test_data else None
    splits = with_test_data(open_images(settings.data, settings, clients=True), test_splits)
    labels, class_names = encode_labels([split.labels for split in splits])
    check_trainable(settings.data, labels[0], class_names)
    if splits[0].pixels.shape != splits[-1].pixels.shape:
        raise BenchError(
            f"The training images are {splits[0].pixels.shape} and the test images "
            f"{splits[-1].pixels.shape}, as channels, height and width. They must agree."
        )
    owners = encode_owners(splits[0].clients) if splits[0].clients else None
    parts: list[Examples] = []
    arrays = []
    for split, y in zip(splits, labels, strict=True):
        x = split.pixels.load()
        order = content_order(x, y, *([owners] if owners is not None and not parts else []))
        if owners is not None and not parts:
            arrays.append(owners := owners[order])
        arrays += [x := x[order], y[order]]
        parts.append(Examples(torch.from_numpy(x), torch.from_numpy(y[order])))
    return Source(parts[0], parts[1] if parts[1:] else None, class_names, digest_arrays(*arrays), owners)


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
        return str(table.values(column)[0]).strip().lower().endswith(_IMAGE_SUFFIXES)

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
    labels, home = label_column(table, settings), locate(data) or Path()
    home = home.parent if home.is_file() else home
    cells = table.values(column) if table.dataset is None else table.dataset.data.column(column)

    def file(row: int) -> ImageFile:
        cell = cells[row] if table.dataset is None else cells[row].as_py()
        if isinstance(cell, dict):
            return io.BytesIO(cell["bytes"]) if cell.get("bytes") else home / (cell.get("path") or "")
        return home / str(cell).strip().replace("\\", "/")

    pixels = _decoded(table.origin, len(labels.values), file, table.place, settings)
    return ImageSplit(pixels, labels, client_column(table, settings))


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
    splits: list[ImageSplit] = []
    for split, name in train_and_test(str(archive.path), found):
        pixels = Pixels(f"'{name}' in {archive.path}", *archive.reader(name))
        splits.append(ImageSplit(pixels, column(labels, split, pixels.size)))
        if settings.client_column and len(splits) == 1:
            splits[0] = replace(splits[0], clients=column([settings.client_column], split, pixels.size))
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


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(
        path
        for path in folder.glob(pattern)
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    )


def _class_folders(root: Path, settings: Settings) -> list[ImageSplit] | None:
    folders = {folder.name: folder for folder in _visible(root, "*") if folder.is_dir()}
    # A class may be called "train", so a split is a folder that holds folders.
    named = {
        name: folder
        for name, folder in folders.items()
        if name.lower() in TRAIN_NAMES + TEST_NAMES and any(each.is_dir() for each in _visible(folder, "*"))
    }
    splits = [_classes(home, settings) for home in (train_and_test(str(root), named) if named else [root])]
    if not any(splits) and any(file.suffix.lower() in _IMAGE_SUFFIXES for file in _visible(root, "*")):
        raise BenchError(
            f"Put the images of {root} in a folder for each class, or list them in a metadata.csv."
        )
    return [split for split in splits if split] or None


def _classes(home: Path, settings: Settings) -> ImageSplit | None:
    files = [
        (folder.name, file)
        for folder in _visible(home, "*")
        if folder.is_dir()
        for file in _visible(folder, "**/*")
        if file.suffix.lower() in _IMAGE_SUFFIXES
    ]
    if not files:
        return None

    def place(row: int) -> str:
        return str(files[row][1])

    pixels = _decoded(str(home), len(files), lambda row: files[row][1], place, settings)
    return ImageSplit(pixels, Column([name for name, _ in files], place, kind="folders"))


def _decoded(
    origin: str, size: int, file: Callable[[int], ImageFile], place: Callable[[int], str], settings: Settings
) -> Pixels:
    def opened(row: int, use: Callable[[Image.Image], Any]) -> Any:
        try:
            with Image.open(file(row)) as image:
                return use(image)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise BenchError(f"Cannot read the image at {place(row)}: {error}") from None

    grey = all(opened(row, lambda image: image.mode in _GREY_MODES) for row in range(size))

    def decode(row: int) -> NDArray[np.uint8]:
        values: NDArray[np.uint8] = opened(row, lambda image: _array(image, grey, settings.image_size))
        return values

    shape = decode(0).shape

    def read(rows: Indices) -> NDArray[np.uint8]:
        images = np.empty((len(rows), *shape), np.uint8)
        for index, row in enumerate(rows.tolist()):
            if (values := decode(row)).shape != shape:
                raise BenchError(
                    f"The image at {place(row)} is {values.shape[2]}×{values.shape[1]}, and the one at "
                    f"{place(0)} is {shape[2]}×{shape[1]}. Set image_size to resize them all."
                )
            images[index] = values
        return images

    return Pixels(origin, size, read, "chw")


def _array(image: Image.Image, grey: bool, side: int | None) -> NDArray[np.uint8]:
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise ValueError("its values have no fixed range; save it with 8 or 16 bits for each channel")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    image = image.convert("L" if grey else "RGB")
    if side and image.size != (side, side):
        image = ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
