"""The file that `bench export` writes: every label of an image data set, and only some of its images.

The labels alone decide a split, so it comes out as on the whole data set.
"""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from bench._util.files import atomic
from bench._util.hashing import digest, digest_arrays
from bench.core.examples import Examples, Source
from bench.errors import BenchError

_FORMAT = 1
_KEY = "fedrobustbench"
# Small images compress better when they are stacked into one tall picture.
_IMAGES_PER_STRIP = 100

Arrays = dict[str, NDArray[Any]]


class DamagedExportError(BenchError):
    """The file cannot be read as it was written, so nothing is lost by replacing it."""


class Header(BaseModel):
    data: str
    hash: str
    """Of the whole data set."""
    class_names: list[str]
    image_shape: tuple[int, int, int]
    made_for: list[str]
    """The suites, profiles and seeds whose examples it holds, in words."""


@dataclass(frozen=True)
class ExportedPart:
    """A data set's training or test split."""

    labels: NDArray[np.int64]
    held: NDArray[np.bool_]
    """For each row, whether its image is here."""
    images: NDArray[np.uint8]
    """The images of the held rows, in their order."""


@dataclass(frozen=True)
class Export:
    header: Header
    parts: dict[str, ExportedPart]


class PartialExamples(Examples):
    """Examples of which only some have their image. Asking for any other raises a BenchError."""

    def __init__(self, part: ExportedPart, origin: str) -> None:
        object.__setattr__(self, "labels", torch.from_numpy(part.labels))
        self._images = torch.from_numpy(part.images)
        self._held = torch.from_numpy(part.held)
        self._image_of_row = self._held.cumsum(0) - 1
        self._origin = origin

    @property
    def inputs(self) -> Tensor:
        raise BenchError(f"This needs the whole data set, but {self._origin}.")

    def __getitem__(self, rows: slice | Tensor | NDArray[Any]) -> Examples:
        index = rows if isinstance(rows, slice) else torch.as_tensor(rows, dtype=torch.long)
        held = self._held[index]
        if not held.all():
            raise BenchError(
                f"{int((~held).sum())} of the {len(held)} examples asked for are missing: {self._origin}. "
                "On a machine with the whole data set, run `bench export` with this run's --suite, "
                "--profile, --seed and --set."
            )
        return Examples(self._images[self._image_of_row[index]], self.labels[index])


def export_path(root: Path, data: str) -> Path:
    return root / f"{data}-export.safetensors"


def load_export(path: Path, data: str) -> Source:
    export = read_export(path)
    header = export.header
    if header.data != data:
        raise BenchError(
            f"{path} is an export of '{header.data}', not of '{data}'. Give it its own name back."
        )
    origin = f"{path} holds only the examples of {'; '.join(header.made_for)}"
    train = PartialExamples(export.parts["train"], origin)
    test = PartialExamples(export.parts["test"], origin)
    return Source(train, test, header.class_names, header.hash)


def write_export(path: Path, export: Export) -> None:
    arrays: Arrays = {}
    for name, part in export.parts.items():
        arrays[f"{name}/labels"] = part.labels.astype(np.int32)
        arrays[f"{name}/held"] = part.held
        for start in range(0, len(part.images), _IMAGES_PER_STRIP):
            arrays[f"{name}/images/{start:09d}"] = _encode(part.images[start : start + _IMAGES_PER_STRIP])
    header = export.header.model_dump(mode="json")
    details = {"format": _FORMAT, "header": header, "checksum": _checksum(header, arrays)}
    with atomic(path) as scratch:
        scratch.write_bytes(save(arrays, {_KEY: json.dumps(details)}))
        # The file claims the whole data set's hash, which no reader can check, so check each pixel now.
        for name, part in read_export(scratch).parts.items():
            if not np.array_equal(part.images, export.parts[name].images):
                raise BenchError("Pillow's lossless WebP changed some pixels here. Upgrade Pillow.")


def read_export(path: Path) -> Export:
    header, arrays = _read_checked(path)
    parts = {}
    for name in ("train", "test"):
        strips = [arrays[key] for key in sorted(arrays) if key.startswith(f"{name}/images/")]
        images = [_decode(strip, header.image_shape) for strip in strips]
        no_images = np.empty((0, *header.image_shape), np.uint8)
        labels = arrays[f"{name}/labels"].astype(np.int64)
        parts[name] = ExportedPart(labels, arrays[f"{name}/held"], np.concatenate([no_images, *images]))
    return Export(header, parts)


def _read_checked(path: Path) -> tuple[Header, Arrays]:
    try:
        with safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
            details = json.loads((file.metadata() or {})[_KEY])
        if details["format"] != _FORMAT:
            raise BenchError(
                f"The export {path} has format {details['format']}, and this version reads format {_FORMAT}. "
                "Use one version of fedrobustbench on both machines."
            )
        if details["checksum"] != _checksum(details["header"], arrays):
            raise ValueError("its checksum does not match")
        return Header.model_validate(details["header"]), arrays
    except OSError as error:
        raise BenchError(f"Cannot read the export {path}: {error}") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedExportError(
            f"The export {path} is damaged ({error}). Copy it again, or make it again with `bench export`."
        ) from error


def _checksum(header: dict[str, Any], arrays: Arrays) -> str:
    return digest(header, {name: digest_arrays(array) for name, array in arrays.items()})


def _encode(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    _, channels, _, width = images.shape
    strip = images.transpose(0, 2, 3, 1).reshape(-1, width, channels)
    picture = Image.fromarray(strip[:, :, 0] if channels == 1 else strip)
    file = io.BytesIO()
    # Without loss, `quality` only sets the effort.
    picture.save(file, "WEBP", lossless=True, quality=50)
    return np.frombuffer(file.getvalue(), np.uint8)


def _decode(encoded: NDArray[np.uint8], shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    channels, height, width = shape
    with Image.open(io.BytesIO(encoded.tobytes()), formats=["WEBP"]) as picture:
        strip = np.asarray(picture)[:, :, :channels]  # WebP gives grey back as three equal channels.
    return np.ascontiguousarray(strip.reshape(-1, height, width, channels).transpose(0, 3, 1, 2))
