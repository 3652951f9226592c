"""Holding torch to float32. By default, cuDNN rounds a float32 convolution's inputs to TF32's 10 bits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

# torch makes these attributes at run time, so they have no types.
_backends: Any = torch.backends
_CUDA_OPERATIONS = (_backends.cudnn.conv, _backends.cudnn.rnn, _backends.cuda.matmul)
_CPU_OPERATIONS = (_backends.mkldnn.conv, _backends.mkldnn.rnn, _backends.mkldnn.matmul)


def may_round_float32(device: torch.device) -> bool:
    """Whether torch's flags let it compute in TF32 or bf16 on float32 tensors."""
    operations = _CPU_OPERATIONS if device.type == "cpu" else _CUDA_OPERATIONS
    return any(_may_round(operation) for operation in operations)


@contextmanager
def true_float32() -> Iterator[None]:
    """Forbids TF32 and bf16 arithmetic on float32 tensors, and then gives the user's flags back."""
    operations = (*_CUDA_OPERATIONS, *_CPU_OPERATIONS)
    with ExitStack() as undo:
        for operation in operations:
            undo.callback(_restore, operation, operation.fp32_precision)
        # Parts of torch still read these two older flags, and fail if they disagree with the operations'.
        # Reading one fails too, if the user's own flags already disagree.
        with suppress(RuntimeError):
            if _backends.cudnn.allow_tf32:
                undo.callback(setattr, _backends.cudnn, "allow_tf32", True)
                _backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision()
            if precision != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        for operation in filter(_may_round, operations):
            operation.fp32_precision = "ieee"
        yield


def _may_round(operation: Any) -> bool:
    return operation.fp32_precision not in ("ieee", "none")


def _restore(operation: Any, precision: str) -> None:
    """Tries "none" first, which lets the operation go on following `torch.backends.fp32_precision`."""
    for value in ("none", precision):
        if operation.fp32_precision != precision:
            operation.fp32_precision = value
