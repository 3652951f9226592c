"""Users' images, checked, and read a few at a time so that memory does not grow with their number."""

import math
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.core.examples import Examples
from bench.data.sampling import Indices
from bench.errors import BenchError, unknown
from bench.loading.table_files import column_key

Reader = Callable[[Indices], NDArray[Any]]

_ROUNDING = 1e-5
_VALUES_AT_ONCE = 1 << 21
_CHANNELS = (1, 3, 4)


class Pixels:
    """Images as N×C×H×W, whatever their `layout` as given: chw, hwc, hw, or flat for N×D."""

    def __init__(self, origin: str, size: int, read: Reader, layout: str | None = None) -> None:
        if not size:
            raise BenchError(f"{origin} holds no examples.")
        self.origin = origin
        self.size = size
        self._read = read
        first = read(np.arange(1))
        self.given = given = first.shape[1:]
        if first.dtype.kind not in "buif" or len(given) not in (1, 2, 3) or not first.size:
            raise BenchError(
                f"{origin} must hold numbers as N×C×H×W, but it is {first.dtype} of shape {(size, *given)}."
            )
        self._whole = first.dtype.kind in "ui"
        self.value_bytes = 1 if self._whole else 4
        channels_last = given[-1] in _CHANNELS and given[0] not in _CHANNELS
        self.layout = layout or ("flat", "hw", "hwc" if channels_last else "chw")[len(given) - 1]
        self.shape = tuple(self[np.arange(1)].shape[1:])

    def __getitem__(self, rows: Indices) -> Tensor:
        values = self._read(rows)
        x = torch.from_numpy(np.array(values, np.uint8 if self._whole else np.float32, order="C"))
        x = x if self._whole else x.clamp_(0, 1)
        if self.layout == "hwc":
            return x.permute(0, 3, 1, 2).contiguous()
        if self.layout == "flat":  # As square as it can be, for attacks that work on patches.
            height = max(n for n in range(1, math.isqrt(x.shape[1]) + 1) if x.shape[1] % n == 0)
            return x.view(len(x), 1, height, -1)
        return x[:, None] if self.layout == "hw" else x

    def as_given(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1) if self.layout == "hwc" else x.reshape(len(x), *self.given)

    def chunks(self, rows: Indices) -> Iterator[Indices]:
        step = max(1, _VALUES_AT_ONCE // math.prod(self.given))
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def check_memory(self, images: int, bytes_per_value: int) -> None:
        """Refuses at once what would otherwise be decoded for minutes, until the system ends the process."""
        needed = images * math.prod(self.shape) * bytes_per_value
        memory = psutil.virtual_memory().total
        if needed > memory:
            raise BenchError(
                f"{images} images of {self.origin}, at {self.shape[2]}×{self.shape[1]}, need {needed / 1e9:.0f} GB "
                f"of memory, and this machine has {memory / 1e9:.0f} GB. Lower image_size, or use fewer images."
            )

    def check(self, rows: Indices) -> None:
        """Refuses values that are not pixels. Clamping those would attack other inputs than the user's."""
        ranges = np.array([(part.min(), part.max()) for part in map(self._read, self.chunks(rows))], float)
        least, most = ranges.min(), ranges.max()
        if not np.isfinite(ranges).all():
            raise BenchError(f"{self.origin} holds values that are not finite (NaN or infinity).")
        span = f"{self.origin} spans [{least:.4g}, {most:.4g}]"
        if self._whole:
            if least < 0 or not 1 < most <= 255:
                raise BenchError(
                    f"{span} in whole numbers, which are read as pixels from 0 to 255. Give floats in [0, 1]."
                )
        elif least >= 0 and 8 < most <= 255:
            raise BenchError(f"{span}. Pixels must be floats in [0, 1], or uint8: divide them by 255.")
        elif least < -_ROUNDING or most > 1 + _ROUNDING:
            raise BenchError(
                f"{span}, so it seems to be normalised already. Give pixels in [0, 1] and normalise inside "
                "the model: ε and the box that attacks stay in are measured in pixels."
            )

    def load(self) -> NDArray[Any]:
        """All of them. Floats that are exactly k/255 become uint8, so that either copy has one hash."""
        self.check(rows := np.arange(self.size))
        parts = [self[chunk] for chunk in self.chunks(rows)]
        if not self._whole and all((part - (part * 255).round() / 255).abs().max() < 1e-6 for part in parts):
            parts = [(part * 255).round().to(torch.uint8) for part in parts]
        return torch.cat(parts).numpy()


@dataclass(frozen=True, kw_only=True)
class LazyExamples(Examples):
    """Examples whose images are read when rows are taken."""

    pixels: Pixels
    rows: Indices

    def __getitem__(self, rows: slice | Tensor | NDArray[Any]) -> Examples:
        index = rows if isinstance(rows, slice) else np.asarray(rows)
        return Examples(self.pixels[self.rows[index]], self.labels[index])


def pixels_in_memory(origin: str, x: Any, layout: str | None = None) -> Pixels:
    """`x` is a tensor or an array, which is not copied."""
    if isinstance(x, list | tuple) and len(x) and hasattr(x[0], "getbands"):
        raise BenchError(
            f"{origin} holds PIL images. Convert them as the model takes them, as ToTensor does."
        )
    if isinstance(x, list | tuple) and len(x) and isinstance(x[0], Tensor | np.ndarray):
        if len({tuple(each.shape) for each in x}) > 1:
            raise BenchError(f"The images of {origin} differ in size.")
        x = torch.stack([torch.as_tensor(each) for each in x])
    if not isinstance(x, Tensor | np.ndarray) or x.ndim == 0:
        raise BenchError(f"{origin} must be a tensor or an array of N×C×H×W, but it is a {type(x).__name__}.")

    def read(rows: Indices) -> NDArray[Any]:
        if isinstance(x, np.ndarray):
            return np.asarray(x[rows])
        part = x.detach()[torch.from_numpy(rows)].cpu()
        values: NDArray[Any] = (part.float() if part.is_floating_point() else part).numpy()
        return values

    return Pixels(origin, len(x), read, layout)


class Archive:
    """An .npz file. Object arrays are pickles, and are refused."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                self.names = [name.removesuffix(".npy") for name in archive.namelist()]
        except (OSError, zipfile.BadZipFile) as error:
            raise BenchError(f"{path} is not an .npz file: {error}. Write it with numpy.savez.") from None

    def find(self, *names: str) -> str | None:
        keys = {column_key(name): name for name in self.names}
        return next((keys[column_key(name)] for name in names if column_key(name) in keys), None)

    def require(self, name: str) -> str:
        if (found := self.find(name)) is None:
            if name.endswith(("_train", "_test")) and (whole := self.find(name.rpartition("_")[0])):
                raise BenchError(f"{self.path} is split into train and test, so '{whole}' must be '{name}'.")
            raise BenchError(f"{self.path}: {unknown('array', name, self.names)}")
        return found

    def whole(self, name: str) -> NDArray[Any]:
        size, read = self.reader(name)
        return read(np.arange(size))

    def reader(self, name: str) -> tuple[int, Reader]:
        """The array's length, and a function that reads rows of it from an unpacked copy on disk."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115  It lasts as long as the reader.
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as member:
                is_first = np.lib.format.read_magic(member) == (1, 0)
                header = (
                    np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
                )
                shape, fortran, dtype = header(member)
                if dtype.hasobject:
                    raise ValueError("it holds pickled objects, which are never loaded; save a plain array")
                shutil.copyfileobj(member, copy)
            if not shape or not 0 < math.prod(shape) * dtype.itemsize == copy.tell():
                raise ValueError(f"it is empty or cut short (shape {shape})")
            copy.flush()
        except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            copy.close()
            raise BenchError(f"Cannot read '{name}' in {self.path}: {error}.") from None

        def read(rows: Indices) -> NDArray[Any]:
            # Mapped anew each time, since the pages of a lasting map would add up to the whole file.
            return np.asarray(np.memmap(copy, dtype, "r", 0, shape, "F" if fortran else "C")[rows])

        weakref.finalize(read, copy.close)
        return shape[0], read


def label_values(origin: str, y: Any, size: int) -> list[Any]:
    """One label for each of `size` examples, from a vector, a column or one-hot rows."""
    values = np.asarray(y.detach().cpu().tolist() if isinstance(y, Tensor) else y)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.shape != (size,):
        raise BenchError(
            f"{origin} must hold one label for each of {size} examples, but has shape {values.shape}."
        )
    return list((values.astype(int) if values.dtype == bool else values).tolist())
