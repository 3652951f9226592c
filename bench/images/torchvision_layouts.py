"""CIFAR, Fashion-MNIST and SVHN in the files that their authors publish and torchvision keeps."""

import gzip
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.errors import BenchError
from bench.loading.image_cache import Decoded


@dataclass(frozen=True)
class Layout:
    homes: tuple[str, ...]
    """Where the files lie, under a torchvision root."""
    names: tuple[str, ...]
    read: Callable[[Sequence[Path]], Decoded]

    def find(self, root: Path, *, named: bool) -> list[Path] | None:
        """The files under `root`. If it is `named` for this data set, they may also lie in it or in raw/."""
        for folder in (root / home for home in (*self.homes, *(("", "raw") if named else ()))):
            files = [_plain_or_gzipped(folder / name) for name in self.names]
            if files[0].is_file():
                for file in files:
                    if not file.is_file():
                        raise BenchError(f"{folder} holds {files[0].name}, but {file.name} is missing.")
                return files
        return None

    def decode(self, files: Sequence[Path]) -> Decoded:
        try:
            return self.read(files)
        except RuntimeError:  # What torchvision raises for a wrong checksum.
            raise BenchError(
                f"The files in {files[0].parent} are not the published ones: a checksum differs. "
                "Download them again, or save your own version as an .npz file."
            ) from None
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise BenchError(f"The data in {files[0].parent} is damaged: {error}") from error


def _plain_or_gzipped(path: Path) -> Path:
    gzipped = path.with_name(f"{path.name}.gz")
    return gzipped if gzipped.is_file() and not path.is_file() else path


def _idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """torchvision's own reader cannot open gzipped files, which are all that Debian installs."""
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if content[:4] != bytes([0, 0, 8, dimensions]):
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    shape = np.frombuffer(content, ">u4", dimensions, 4).tolist()
    return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def _fashion_mnist(files: Sequence[Path]) -> Decoded:
    from torchvision.datasets import FashionMNIST

    parts = []
    for images_file, labels_file in (files[:2], files[2:]):
        images = _idx(images_file, 3)
        labels = _idx(labels_file, 1)
        if len(images) != len(labels) or labels.max() >= len(FashionMNIST.classes):
            raise ValueError(f"{labels_file.name} does not have one of ten labels for each image")
        parts.append((images[:, None], labels.astype(np.int64)))
    return Decoded(parts[0], parts[1], FashionMNIST.classes)


def _cifar(name: str, files: Sequence[Path]) -> Decoded:
    """The batches are pickles. torchvision opens one only if it has the published checksum."""
    from torchvision import datasets

    in_any_folder = type(name, (getattr(datasets, name),), {"base_folder": ""})
    splits = [in_any_folder(files[0].parent, train=train) for train in (True, False)]
    parts = [(split.data.transpose(0, 3, 1, 2), np.array(split.targets, np.int64)) for split in splits]
    return Decoded(parts[0], parts[1], splits[0].classes)


def _svhn(files: Sequence[Path]) -> Decoded:
    from torchvision.datasets import SVHN

    train = SVHN(files[0].parent, "train")
    test = SVHN(files[0].parent, "test")
    return Decoded((train.data, train.labels), (test.data, test.labels), list("0123456789"))


LAYOUTS = {
    "cifar10": Layout(
        ("cifar-10-batches-py",),
        (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"),
        partial(_cifar, "CIFAR10"),
    ),
    "cifar100": Layout(("cifar-100-python",), ("train", "test", "meta"), partial(_cifar, "CIFAR100")),
    "fashion_mnist": Layout(
        ("FashionMNIST/raw", "fashion-mnist"),
        tuple(
            f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
        ),
        _fashion_mnist,
    ),
    "svhn": Layout(("", "SVHN"), ("train_32x32.mat", "test_32x32.mat"), _svhn),
}
