"""FAB sorts every pixel twice in each step. On a CPU, NumPy gives torch's order several times as fast."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FastSort(TorchFunctionMode):
    def around(self, attack: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        def sorting_fast(x: Tensor, y: Tensor) -> Tensor:
            with self:
                return attack(x, y)

        return sorting_fast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.argsort and kwargs == {"dim": 1}:
            (values,) = args
            if values.is_cpu and values.ndim == 2 and values.dtype == torch.float32 and values.min() >= 0:
                return argsort_rows(values)
        return func(*args, **(kwargs or {}))


def argsort_rows(values: Tensor) -> Tensor:
    """A stable argsort of floats that are not negative, whose bits are in the order of their values.

    Each key holds a value's bits and then its column, so that a plain sort of integers does the work.
    """
    keys = values.detach().abs().numpy().view(np.int32).astype(np.int64)  # abs() clears the sign of −0.
    keys <<= 32
    keys |= np.arange(values.shape[1])
    keys.sort()
    keys &= 2**32 - 1
    return torch.from_numpy(keys)
