"""The software and hardware that a record names."""

import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch

from bench._util.arithmetic import arithmetic
from bench.core.modality import modality_of
from bench.runs.gpus import default_device
from bench.settings import Settings


def environment(settings: Settings) -> dict[str, str]:
    libraries = ("fedrobustbench", "torch", "numpy", *modality_of(settings).libraries)
    return {
        **{name: version(name) for name in libraries},
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "device": device_name(),
        "arithmetic": arithmetic(),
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
