"""Working through a batch in slices that fit the cache or the accelerator's memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from bench.core.examples import Batch
from bench.errors import BenchError

T = TypeVar("T")

_CPU_BYTES = 16 << 20
_ACCELERATOR_BYTES = 4 << 30
_SIZES = (8, 1024)
# Only torch's own GPU allocator raises an error with a class of its own.
_OUT_OF_MEMORY = (
    "out of memory",  # The CUDA runtime, ROCm and Apple's MPS.
    "_ALLOC_FAILED",  # cuBLAS, cuFFT, cuSOLVER and cuDNN 8.
    "_ALLOCATION_FAILED",  # cuDNN 9.
    "can't allocate memory",  # The CPU.
    "not enough memory",  # The CPU, on Windows.
    "bad_alloc",  # C++.
    "bad allocation",  # C++, on Windows.
)


@dataclass
class Slicer:
    size: int = _SIZES[1]

    def map(self, work: Callable[[slice], T], n: int) -> list[T]:
        """Calls `work` on consecutive slices of range(n), and halves their size for good when memory runs out."""
        results: list[T] = []
        start = 0
        while start < n:
            slices_left = -(-(n - start) // self.size)
            stop = start - (start - n) // slices_left
            try:
                results.append(work(slice(start, stop)))
                start = stop
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if stop - start == 1:
                    raise BenchError(
                        "Out of memory on a single example. Use a smaller model or input."
                    ) from error
                self.size = (stop - start) // 2
        return results


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(words in str(error) for words in _OUT_OF_MEMORY)


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and each step then pays for their page faults again.

    Freeing one block just under its 32 MB ceiling raises the size that it keeps (mallopt(3), M_MMAP_THRESHOLD).
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def slicer_for(model: nn.Module, probe: Batch) -> Slicer:
    """Sizes slices by the activations that a backward pass keeps. No clock is read, so runs repeat exactly."""
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.parameters()}
    kept: dict[int, int] = {}

    def measure(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
        model(probe.x.clone().requires_grad_(), probe.mask)
    if probe.x.is_cpu:
        _keep_freed_memory()
    budget = _CPU_BYTES if probe.x.device.type == "cpu" else _ACCELERATOR_BYTES
    if probe.mask is None:  # Each slice reads all the weights again, which a small one does not repay.
        budget = max(budget, min(2 * sum(each.nbytes for each in model.parameters()), 8 * _CPU_BYTES))
    fitting = max(1, budget * len(probe) // max(sum(kept.values()), probe.x.nbytes))
    return Slicer(min(max(1 << (fitting.bit_length() - 1), _SIZES[0]), _SIZES[1]))
