"""Decoded images on disk, in an order that does not depend on where they came from."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from bench._util.files import cache_folder, write_atomically
from bench._util.hashing import digest, digest_arrays
from bench.core.examples import Examples, Source
from bench.errors import BenchError

Part = tuple[NDArray[Any], NDArray[np.int64]]
"""Images as N×C×H×W, and their labels."""


@dataclass(frozen=True)
class Decoded:
    train: Part
    test: Part | None
    class_names: list[str] | None = None


def fingerprint(path: Path) -> str:
    """Changes when any file under `path` does."""
    files = sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]
    return digest([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def cached_images(key: str, decode: Callable[[], Decoded]) -> Source:
    path = cache_folder() / "images" / f"{digest(key)}.safetensors"
    if (source := _read(path)) is None:
        _write(path, decode())
        if (source := _read(path)) is None:
            raise BenchError(f"The cache file {path} is damaged as soon as it is written. Check the disk.")
    return source


def decode_column(table: Any, column: str) -> NDArray[np.uint8]:
    """An image column of a `datasets.Dataset`, as N×C×H×W."""
    try:
        chunks = [np.stack(chunk[column]) for chunk in table.select_columns(column).iter(1000)]
        images: NDArray[np.uint8] = np.concatenate(chunks)
    except (OSError, ValueError) as error:
        raise BenchError(f"Cannot decode the column '{column}' as images of one size: {error}") from error
    return images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)


def _write(path: Path, decoded: Decoded) -> None:
    arrays = {}
    for name, part in (("train", decoded.train), ("test", decoded.test)):
        if part is not None:
            arrays[f"{name}_x"], arrays[f"{name}_y"] = _in_content_order(*part)
    labels = np.concatenate([array for name, array in arrays.items() if name.endswith("_y")])
    if labels.min() < 0:
        raise BenchError("The data has labels of -1, which mark examples whose label is withheld.")
    names = decoded.class_names or [str(label) for label in range(labels.max() + 1)]
    write_atomically(path, save(arrays, {"hash": _hash(arrays), "class_names": json.dumps(names)}))


def _read(path: Path) -> Source | None:
    """None for a missing or damaged file, which is then made again."""
    try:
        with safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
            metadata = file.metadata()
    except (OSError, SafetensorError):
        return None
    if _hash(arrays) != metadata["hash"]:
        return None
    parts = {
        name: Examples(torch.from_numpy(arrays[f"{name}_x"]), torch.from_numpy(arrays[f"{name}_y"]))
        for name in ("train", "test")
        if f"{name}_x" in arrays
    }
    return Source(parts["train"], parts.get("test"), json.loads(metadata["class_names"]), metadata["hash"])


def _hash(arrays: dict[str, NDArray[Any]]) -> str:
    return digest_arrays(*(arrays[name] for name in sorted(arrays)))


def _in_content_order(images: NDArray[Any], labels: NDArray[np.int64]) -> Part:
    """Copies of one data set differ in row order; sorted by content, they give the same splits."""
    keys = np.array([hashlib.sha256(image.tobytes()).digest() for image in images])
    order = np.lexsort((labels, keys))
    return np.ascontiguousarray(images[order]), labels[order]
