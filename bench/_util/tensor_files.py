"""Tensors on disk: safetensors, written atomically, with a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from bench._util.files import write_atomically
from bench.errors import BenchError

_KEY = "fedrobustbench"


def digest_tensors(tensors: Mapping[str, Tensor]) -> str:
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        hasher.update(f"{name}:{tensor.dtype}:{tuple(tensor.shape)}".encode())
        hasher.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], details: Any = None) -> None:
    """`details` is any JSON value to keep beside the tensors."""
    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    # One metadata key, because safetensors writes several in no fixed order and the file's hash would vary.
    header = json.dumps({"format": 1, "checksum": digest_tensors(plain), "details": details})
    write_atomically(path, save(plain, {_KEY: header}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            header = json.loads((file.metadata() or {})[_KEY])
        if header["checksum"] != digest_tensors(tensors):
            raise ValueError("its checksum does not match")
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise BenchError(f"The checkpoint {path} is damaged or is not ours: {error}") from error
    return tensors, header["details"]
