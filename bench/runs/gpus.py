"""Which GPUs torch can use, and why it can use none."""

import os
import re

import torch

from bench.errors import BenchError

_OTHER_BUILDS = "https://pytorch.org/get-started/locally"


def default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    require_kernels(0)
    return torch.device("cuda")


def usable_gpus() -> int:
    """`device_count` alone also counts the cards of a driver that is too old for torch."""
    if not torch.cuda.is_available():
        return 0
    for index in range(torch.cuda.device_count()):
        require_kernels(index)
    return torch.cuda.device_count()


def require_kernels(index: int) -> None:
    """torch calls a card available even if it was built without code for it, and then fails at first use."""
    if torch.version.cuda is None or index >= torch.cuda.device_count():
        return
    built_for = torch.cuda.get_arch_list()
    major, minor = torch.cuda.get_device_capability(index)
    if built_for and not any(_runs_on(architecture, major, minor) for architecture in built_for):
        raise BenchError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
            f"(compute capability {major}.{minor}), only for {', '.join(built_for)}. Install a build that has "
            f"them ({_OTHER_BUILDS}), or leave the card out of CUDA_VISIBLE_DEVICES."
        )


def _runs_on(architecture: str, major: int, minor: int) -> bool:
    """Machine code, such as sm_86, serves the later cards of its generation; PTX (compute_86) all later ones."""
    built_major, built_minor = divmod(int(re.sub(r"\D", "", architecture)), 10)
    if architecture.startswith("compute_"):
        return (built_major, built_minor) <= (major, minor)
    return built_major == major and built_minor <= minor


def why_no_gpu() -> str:
    """One or two sentences, for a process in which CUDA is not available."""
    if torch.version.cuda is None and torch.version.hip is None:
        return (
            f"torch {torch.__version__} is a build without CUDA. "
            f"If this machine has an NVIDIA GPU, install another build ({_OTHER_BUILDS})."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES is '{visible}', which hides every GPU."
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return _explained(str(error))
    return "torch finds no GPU."


def _explained(failure: str) -> str:
    if "no NVIDIA driver" in failure:
        return "No NVIDIA GPU with a driver was found."
    if too_old := re.search(r"too old \(found version (\d+)\)", failure):
        major, rest = divmod(int(too_old[1]), 1000)
        return (
            f"The NVIDIA driver supports CUDA {major}.{rest // 10}, but this torch needs CUDA "
            f"{torch.version.cuda}. Update the driver, or install a build for an older CUDA ({_OTHER_BUILDS})."
        )
    first_line = failure.partition("\n")[0]
    return f"CUDA does not start: {first_line.rstrip('. ')}."
