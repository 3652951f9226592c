"""CIFAR, Fashion-MNIST and SVHN in the files that their authors publish and torchvision keeps."""

import gzip
import math
import pickle
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.errors import BenchError
from bench.loading.image_cache import Decoded, Part

FASHION_CLASSES = [
    *(
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    )
]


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
            decoded = self.read(files)
            for images, labels in filter(None, (decoded.train, decoded.test)):
                if images.dtype != np.uint8 or images.ndim != 4 or labels.shape != (len(images),):
                    raise ValueError("the images and the labels do not match")
                if labels.max() >= len(decoded.class_names or ()):
                    raise ValueError(f"there is a label of {labels.max()}")
        except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, zlib.error) as error:
            raise BenchError(f"The data in {files[0].parent} is damaged: {error}") from error
        return decoded


def _plain_or_gzipped(path: Path) -> Path:
    gzipped = path.with_name(f"{path.name}.gz")
    return gzipped if gzipped.is_file() and not path.is_file() else path


def _idx(path: Path) -> NDArray[np.uint8]:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    shape = np.frombuffer(content, ">u4", content[3], 4).tolist()
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    if len(values) != math.prod(shape):
        raise ValueError(f"{path.name} holds {len(values)} values, not {math.prod(shape)}")
    return values.reshape(shape)


def _fashion_mnist(files: Sequence[Path]) -> Decoded:
    train, test = ((_idx(x)[:, None], _idx(y).astype(np.int64)) for x, y in (files[:2], files[2:]))
    return Decoded(train, test, FASHION_CLASSES)


class _Inert:
    """Stands in for NumPy's constructors, and only keeps what the pickle passes to them."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: Any) -> None:
        self.parts = state


class _DataOnly(pickle.Unpickler):
    """CIFAR's batches are pickles. This reads their data, and calls nothing that they name."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return {_text(key): value for key, value in _DataOnly(file, encoding="bytes").load().items()}
    except (pickle.UnpicklingError, EOFError) as error:
        raise BenchError(f"{path} is not a CIFAR batch: {error}.") from None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _cifar(labels_key: str, names_key: str) -> Callable[[Sequence[Path]], Decoded]:
    def pixels(array: _Inert) -> NDArray[np.uint8]:
        content = next(part for part in array.parts if isinstance(part, bytes | bytearray))
        return np.frombuffer(content, np.uint8).reshape(-1, 3, 32, 32)

    def join(files: Sequence[Path]) -> Part:
        batches = [_unpickle(file) for file in files]
        labels = np.array([label for batch in batches for label in batch[labels_key]], np.int64)
        return np.concatenate([pixels(batch["data"]) for batch in batches]), labels

    def read(files: Sequence[Path]) -> Decoded:
        *train, test, meta = files
        return Decoded(join(train), join([test]), [_text(name) for name in _unpickle(meta)[names_key]])

    return read


def _svhn(files: Sequence[Path]) -> Decoded:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    def read(path: Path) -> Part:
        try:
            content = loadmat(path, variable_names=["X", "y"])
        except (MatReadError, NotImplementedError, IndexError, OSError, ValueError) as error:
            raise ValueError(f"{path.name}: {error}") from error
        labels = content["y"].reshape(-1).astype(np.int64)
        return content["X"].transpose(3, 2, 0, 1), np.where(labels == 10, 0, labels)

    return Decoded(read(files[0]), read(files[1]), list("0123456789"))


LAYOUTS = {
    "cifar10": Layout(
        ("cifar-10-batches-py",),
        (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"),
        _cifar("labels", "label_names"),
    ),
    "cifar100": Layout(
        ("cifar-100-python",), ("train", "test", "meta"), _cifar("fine_labels", "fine_label_names")
    ),
    "fashion_mnist": Layout(
        ("FashionMNIST/raw", "fashion-mnist"),
        tuple(
            f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
        ),
        _fashion_mnist,
    ),
    "svhn": Layout(("", "SVHN"), ("train_32x32.mat", "test_32x32.mat"), _svhn),
}
