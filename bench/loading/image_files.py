"""Image files as pixels, at the depth that they were saved in."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

from bench.data.sampling import Indices
from bench.errors import BenchError
from bench.loading.pixels import Pixels

File = Path | io.BytesIO

# Pillow knows these, but cannot decode them, or runs another program to do so.
_OTHER_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_WHITE_16 = 65535


def is_image_name(name: str) -> bool:
    suffix = "." + name.rpartition(".")[2].lower()
    return "." in name and Image.registered_extensions().get(suffix) in _formats()


def file_pixels(
    origin: str, size: int, file: Callable[[int], File], place: Callable[[int], str], side: int | None
) -> Pixels:
    """One channel if all the files are grey, and floats if any has 16 bits. `side` resizes them."""

    @contextmanager
    def opened(row: int) -> Iterator[ImageFile.ImageFile]:
        try:
            with Image.open(file(row), formats=_formats()) as image:
                yield image
        except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
            raise BenchError(f"Cannot read the image at {place(row)}: {error}") from None

    grey = True
    deep_rows = set()
    for row in range(size):
        with opened(row) as image:
            grey &= image.mode in ("1", "L", "LA") or image.mode.startswith("I")
            if _has_16_bits(image):
                deep_rows.add(row)

    def decode(row: int) -> NDArray[Any]:
        if row in deep_rows:
            with opened(row) as image, opened(row) as again:
                return _from_16_bits(image, again, grey, side)
        with opened(row) as image:
            values = _from_8_bits(image, grey, side)
        return values / np.float32(255) if deep_rows else values

    first = decode(0)

    def read(rows: Indices) -> NDArray[Any]:
        images = np.empty((len(rows), *first.shape), first.dtype)
        for index, row in enumerate(rows.tolist()):
            values = decode(row)
            if values.shape != first.shape:
                raise BenchError(
                    f"The image at {place(row)} is {values.shape[2]}×{values.shape[1]}, and the one at "
                    f"{place(0)} is {first.shape[2]}×{first.shape[1]}. Set image_size to resize them all."
                )
            images[index] = values
        return images

    return Pixels(origin, size, read, "chw")


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _OTHER_FORMATS]


def _has_16_bits(image: ImageFile.ImageFile) -> bool:
    """Refuses the depths that Pillow would cut to 8 bits, and that cannot be had in another way."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return True
    if image.mode in ("I", "F"):
        raise ValueError("its values have no fixed range; save it with 8 or 16 bits for each channel")
    stored = image.tile[0][3] if image.tile else None
    if image.format == "PNG" and stored in ("RGB;16B", "RGBA;16B"):
        return True
    deep_ppm = image.format == "PPM" and isinstance(stored, tuple) and int(stored[-1] or 0) > 255
    if deep_ppm or any(f";16{order}" in str(stored) for order in "BLN"):
        raise ValueError("Pillow would cut it to 8 bits; save it as an RGB PNG, or as floats in an .npz file")
    return False


def _from_8_bits(file: Image.Image, grey: bool, side: int | None) -> NDArray[np.uint8]:
    image = ImageOps.exif_transpose(file)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = _fitted(image.convert("L" if grey else "RGB"), side)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _from_16_bits(
    image: ImageFile.ImageFile, again: ImageFile.ImageFile, grey: bool, side: int | None
) -> NDArray[np.float32]:
    """`again` is the same file, opened once more."""
    values: NDArray[Any] = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image), np.float32))
    if image.mode.startswith("RGB"):
        # Pillow keeps the high byte of each colour. Told that the bytes are swapped, it gives the low one.
        again.tile = [ImageFile._Tile(*again.tile[0][:3], f"{image.mode};16L")]
        values = 256 * values + np.asarray(ImageOps.exif_transpose(again))
    values = values / _WHITE_16
    if image.mode == "RGBA":
        opacity = values[..., 3:]
        values = values[..., :3] * opacity + (1 - opacity)
    channels = [np.asarray(_fitted(Image.fromarray(channel), side)) for channel in values.transpose(2, 0, 1)]
    return np.stack(channels if grey or len(channels) == 3 else channels * 3)


def _fitted(image: Image.Image, side: int | None) -> Image.Image:
    if side is None or image.size == (side, side):
        return image
    return ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)
