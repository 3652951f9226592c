"""Loading a user's weights, without running pickled code."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from bench.errors import BenchError, unknown
from bench.loading.pixels import Archive

Weights = dict[str, Any]
"""Mostly tensors. Quantised layers and `get_extra_state` put other values in a state dict."""

_WRAPPERS = ("module", "_orig_mod")
_OLD_FORMAT = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_COUNTER = "num_batches_tracked"


def load_weights(network: nn.Module, source: str) -> list[str]:
    """`source` is FILE, or FILE:KEY for one of several models in it. Returns the names left unused."""
    file, _, key = (source, "", "") if Path(source).exists() or ":" not in source else source.rpartition(":")
    path, own = Path(file), network.state_dict()
    if not path.is_file():
        raise BenchError(f"There is no weights file {path}.")
    stored = _plain(dict(_entries(_read(path, list(own)))))
    if key:
        chosen = {
            name.removeprefix(f"{key}."): each for name, each in stored.items() if name.startswith(f"{key}.")
        }
        if not chosen:
            raise unknown(f"entry of {path}", key, {name.split(".")[0] for name in stored})
        stored = chosen
    tensors = [name for name, each in stored.items() if isinstance(each, Tensor)]
    if not tensors:
        raise BenchError(f"{path} holds no tensors. Save the model's state_dict().")

    # The model may be the stored one inside a wrapper, such as Sequential(Normalize(...), net).
    count = len(list(network.parameters()))
    holders = [module for module in network.modules() if len(list(module.parameters())) == count]
    for holder in holders[:1] if not count else holders:
        if prefixes := _prefixes(holder.state_dict(), stored):
            return _load(holder, stored, prefixes, path)
    lacking = next((name for name in _plain(own) if name not in stored), "its weights")
    raise BenchError(f"{path} does not fit the model: it lacks {lacking}, and begins with {tensors[0]}.")


def _read(path: Path, names: list[str]) -> Any:
    if path.suffix.lower() == ".npz":
        return _read_arrays(Archive(path), names)
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start[8:9] == b"{":
            return load_file(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise ValueError(
                        "it is TorchScript. Return torch.jit.load(FILE) from your function instead"
                    )
        # Training scripts keep their options and best accuracy beside the weights. These types are only data.
        numbers = [type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int64)]
        scalar: Any = np.float64(0).__reduce__()[0]
        data_types: list[Any] = [argparse.Namespace, np.dtype, *numbers, scalar]
        with torch.serialization.safe_globals([*data_types, (scalar, "numpy.core.multiarray.scalar")]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        if not named and _OLD_FORMAT in start:
            raise BenchError(
                f"{path} is in the format from before torch 1.6, which torch cannot load without the risk of "
                "running code. If you trust the file, convert it once: "
                'torch.save(torch.load(FILE, map_location="cpu", weights_only=False), NEW_FILE).'
            ) from None
        found = f"holds a pickled object ({named[1]})" if named else "is damaged, or holds a pickled object"
        raise BenchError(
            f"{path} {found}. Loading that could run any code, so it is refused. Save the weights alone, "
            "with torch.save(model.state_dict(), FILE) or safetensors."
        ) from None
    except Exception as error:  # Each format has its own types.
        raise BenchError(f"Cannot read the weights in {path}: {error or type(error).__name__}.") from None


def _read_arrays(archive: Archive, names: list[str]) -> Weights:
    """Named arrays, or Flower's list of them in the order of the state dict."""
    with np.load(archive.path, allow_pickle=False) as arrays:
        try:
            stored = {name: torch.from_numpy(arrays[name]) for name in archive.names}
        except (ValueError, TypeError, zipfile.BadZipFile) as error:
            raise BenchError(f"Cannot read the weights in {archive.path}: {error}.") from None
    if stored.keys() != {f"arr_{index}" for index in range(len(stored))}:
        return stored
    if len(stored) != len(names):
        raise BenchError(f"{archive.path} has {len(stored)} arrays, and the model has {len(names)} tensors.")
    return {name: stored[f"arr_{index}"] for index, name in enumerate(names)}


def _entries(value: object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and depth < 5:
        for key, each in value.items():
            yield f"{prefix}{key}", each
            yield from _entries(each, f"{prefix}{key}.", depth + 1)


def _plain_name(name: str) -> str:
    """The name without what DataParallel and torch.compile add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _plain(weights: Weights) -> Weights:
    return {_plain_name(name): value for name, value in weights.items()}


def _same(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one, other)
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return _same(list(one.items()), list(other.items()))
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(_same, one, other))
    return type(one) is type(other) and one == other


def _prefixes(own: Weights, stored: Weights) -> list[str]:
    """The prefixes under which `stored` has all of the model's tensors. Tied ones need only one name."""
    aliases: dict[object, list[str]] = {}
    for name, value in _plain(own).items():
        if not name.endswith(_COUNTER):
            place = (value.data_ptr() or name, value.shape) if isinstance(value, Tensor) else name
            aliases.setdefault(place, []).append(name)
    first = next(iter(aliases.values()), [])
    tried = dict.fromkeys(
        key.removesuffix(name) for key in stored for name in first if f".{key}".endswith(f".{name}")
    )
    return [
        prefix
        for prefix in tried
        if all(any(prefix + name in stored for name in names) for names in aliases.values())
    ]


def _load(holder: nn.Module, stored: Weights, prefixes: list[str], path: Path) -> list[str]:
    own = holder.state_dict()
    first, *others = (
        {name: stored[key] for name in own if (key := prefix + _plain_name(name)) in stored}
        for prefix in prefixes
    )
    for other in others:
        if not all(_same(value, other.get(name, value)) for name, value in first.items()):
            choices = " or ".join(f"{path}:{prefix.removesuffix('.')}" for prefix in prefixes)
            raise BenchError(f"{path} holds several models that fit. Choose one with --weights {choices}.")
    for name, value in first.items():
        there = tuple(getattr(value, "shape", ()))
        here = tuple(getattr(own[name], "shape", ()))
        if there != here and not name.endswith(_COUNTER):
            raise BenchError(
                f"{path} does not fit the model: {name} is {there} there, and {here} in the model."
            )
    used = {prefix + _plain_name(name) for prefix in prefixes for name in first}
    within_used = tuple(f"{name}." for name in used)
    tensors = (name for name, each in stored.items() if isinstance(each, Tensor))
    unused = [name for name in tensors if name not in used and not name.startswith(within_used)]
    if surplus := [name for name in unused if name.startswith(prefixes[0])]:
        raise BenchError(f"{path} does not fit the model, which has no place for {surplus[0]}.")
    own.update(first)  # It carries the layers' versions, by which quantised ones read their entries.
    try:
        holder.load_state_dict(own, strict=False)
    except Exception as error:  # A layer may load itself, and fail in any way.
        raise BenchError(f"{path} does not fit the model: {error}") from error
    return [name for name in unused if not re.search("optim|schedul|scaler|callback|rng", name)]
