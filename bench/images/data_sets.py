"""The built-in image data sets, decoded once and cached."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from bench._util.hashing import digest_arrays
from bench.core.examples import Examples, Source
from bench.errors import BenchError
from bench.images.export_file import export_path, load_export
from bench.images.torchvision_layouts import LAYOUTS
from bench.loading.hub_data import data_root, load_splits, local_folder
from bench.loading.image_cache import Decoded, cached_images, decode_column, fingerprint


@dataclass(frozen=True)
class ImageSet:
    hub_id: str
    image_column: str
    label_column: str = "label"
    hub_config: str | None = None


IMAGE_SETS = {
    "cifar10": ImageSet("uoft-cs/cifar10", "img"),
    "cifar100": ImageSet("uoft-cs/cifar100", "img", "fine_label"),
    "fashion_mnist": ImageSet("zalando-datasets/fashion_mnist", "image"),
    "svhn": ImageSet("ufldl-stanford/svhn", "image", hub_config="cropped_digits"),
}
IMAGE_NAMES = ("digits", *IMAGE_SETS)
SYSTEM_DATA = Path("/usr/share/datasets")


def load_image_set(name: str) -> Source:
    if name == "digits":
        return _digits()
    if export := _export_in_use(name):
        return load_export(export, name)
    if files := _published_files(name):
        return load_published(name, files)
    folder = local_folder(name)
    origin = fingerprint(folder) if folder else IMAGE_SETS[name].hub_id
    return cached_images(f"{name}:{origin}", lambda: _decode(name))


def load_published(name: str, files: list[Path]) -> Source:
    return cached_images(
        f"{name}:{[fingerprint(file) for file in files]}", lambda: LAYOUTS[name].decode(files)
    )


def _export_in_use(name: str) -> Path | None:
    """What `bench export` wrote to BENCH_DATA, unless the whole data set is there too."""
    root = data_root()
    if root is None or not export_path(root, name).is_file():
        return None
    if local_folder(name) or LAYOUTS[name].find(root, named=False):
        return None
    return export_path(root, name)


def _published_files(name: str) -> list[Path] | None:
    """In BENCH_DATA/NAME, else with BENCH_DATA as a torchvision root, else where Debian installs it."""
    if folder := local_folder(name):
        return LAYOUTS[name].find(folder, named=True)
    found = (LAYOUTS[name].find(root, named=False) for root in (data_root(), SYSTEM_DATA) if root)
    return next(filter(None, found), None)


def _decode(name: str) -> Decoded:
    spec = IMAGE_SETS[name]
    splits = load_splits(name, spec.hub_id, spec.hub_config, wanted=("train", "test"))
    for split in ("train", "test"):
        if split not in splits or {spec.image_column, spec.label_column} - set(splits[split].column_names):
            raise BenchError(
                f"The data set '{name}' needs a '{split}' split with the columns "
                f"'{spec.image_column}' and '{spec.label_column}'."
            )
    parts = {
        split: (decode_column(table, spec.image_column), np.array(table[spec.label_column], np.int64))
        for split, table in splits.items()
    }
    names = getattr(splits["train"].features[spec.label_column], "names", None)
    return Decoded(parts["train"], parts["test"], names)


def _digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images: NDArray[np.float32] = (digits.images[:, None] / 16).astype(np.float32)
    labels = digits.target.astype(np.int64)
    examples = Examples(torch.from_numpy(images), torch.from_numpy(labels))
    return Source(examples, None, list("0123456789"), digest_arrays(images, labels))
