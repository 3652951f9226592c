"""Backward-pass differentiable approximation (Athalye et al., 2018), for models that round."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bench import Batch, Target

from .aa_fast import AAFast

_ROUNDINGS = ("round", "floor", "ceil", "trunc")


class BPDA(AAFast):
    """`aa-fast`, with the gradient passed straight through each rounding inside the model."""

    name = "bpda"
    version = 1
    gradients_only = False
    audit_roles = {"remedy with gradients": {}}

    def propose(self, target: Target, batch: Batch) -> Tensor:
        return super().propose(replace(target, model=_Smoothed(target.model)), batch)


class _Smoothed(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        with _StraightThrough():
            logits: Tensor = self.model(x, mask)
        return logits


class _StraightThrough(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.removesuffix("_") not in _ROUNDINGS or not args or not args[0].requires_grad:
            return func(*args, **(kwargs or {}))
        x = args[0]
        rounded = func(x.detach().clone(), *args[1:], **(kwargs or {})) + (x - x.detach())
        return x.copy_(rounded) if name.endswith("_") else rounded
