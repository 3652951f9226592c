"""The software and hardware that a record names."""

import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch

from bench.runs.build import default_device

_IMAGE_LIBRARIES = ("torchvision", "pyautoattack")
_TEXT_LIBRARIES = ("transformers", "peft")


def environment(modality: str) -> dict[str, str]:
    libraries = (
        "fedrobustbench",
        "torch",
        "numpy",
        *(_TEXT_LIBRARIES if modality == "text" else _IMAGE_LIBRARIES),
    )
    return {
        **{name: version(name) for name in libraries},
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "device": device_name(),
        "threads": str(torch.get_num_threads()),
    }


def device_name() -> str:
    if default_device().type == "cuda":
        return torch.cuda.get_device_name()
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return f"CPU: {line.partition(':')[2].strip()}"
    return f"CPU: {platform.processor() or platform.machine()}"
