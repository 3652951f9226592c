"""Calling a model that someone else wrote: what it takes, and where its logits are in what it returns."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

ARRANGEMENTS: dict[str, Callable[[Tensor], Tensor]] = {
    "chw": lambda x: x,
    "hwc": lambda x: x.permute(0, 2, 3, 1),
    "hw": lambda x: x[:, 0],
    "flat": lambda x: x.flatten(1),
    "rgb": lambda x: x.expand(-1, 3, -1, -1),
}

Key = str | int | None


@dataclass(frozen=True)
class Convention:
    arrangement: str
    dtype: torch.dtype
    batch_size: int | None = None
    """The only one that the model takes, if it is fixed."""
    key: Key = None
    """Where the scores are in a tuple or a dictionary."""
    scores: str = "logits"
    """Or `probabilities`, or `squashed` if the input of the last softmax or sigmoid can be had."""
    gradient: str = "plain"
    """Or `forced` if the model switches gradients off, or `none` if it fails on inputs that need them."""

    def batches(self, x: Tensor) -> list[tuple[Tensor, int]]:
        """Copies of `x` for the model, and how many rows of each are real.

        A lone example is doubled, since `.squeeze()` would drop its batch axis.
        """
        parts = []
        for part in x.split(self.batch_size) if self.batch_size else [x]:
            missing = (self.batch_size or 2) - len(part)
            padded = torch.cat([part, part[:1].expand(missing, *part.shape[1:])]) if missing > 0 else part
            given = ARRANGEMENTS[self.arrangement](padded.detach() if self.gradient == "none" else padded)
            parts.append((given.to(self.dtype, copy=True, memory_format=torch.contiguous_format), len(part)))
        return parts

    def outputs(self, network: Callable[..., Any], x: Tensor) -> dict[Key, Tensor]:
        """Whatever in the model's answer to one batch could be scores, as N×K."""
        squashing = _LastSquashing()
        with ExitStack() as modes:
            if self.gradient == "forced" and x.requires_grad:
                modes.enter_context(_ForcedGradients())
            if self.scores == "squashed":
                modes.enter_context(squashing)
            answer = network(x)
        if self.scores == "squashed":
            return _candidates({self.key: squashing.input}, x)
        return _candidates(answer, x)

    def logits(self, network: Callable[..., Any], x: Tensor) -> Tensor:
        found = self.outputs(network, x)
        # In training mode a model may add auxiliary outputs, or wrap its logits.
        scores = found[
            self.key if self.key in found else "logits" if "logits" in found else next(iter(found))
        ]
        scores = scores.float()
        if self.scores == "probabilities":
            both = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
            return both.clamp_min(torch.finfo(both.dtype).tiny).log()
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


def _candidates(answer: object, x: Tensor) -> dict[Key, Tensor]:
    parts: Mapping[Any, Any]
    if isinstance(answer, Mapping):
        parts = answer
    elif hasattr(answer, "logits"):
        parts = {"logits": answer.logits}
    else:
        parts = dict(enumerate(answer)) if isinstance(answer, tuple | list) else {None: answer}
    found = {}
    for key, value in parts.items():
        value = torch.tensor(value, device=x.device) if isinstance(value, np.ndarray) else value
        if not isinstance(value, Tensor) or not value.is_floating_point():
            continue
        value = value.reshape(1, -1) if len(x) == 1 and value.ndim < 2 else value
        if value.shape[:1] == x.shape[:1] and sum(side > 1 for side in value.shape[1:]) <= 1:
            found[key] = value.reshape(len(x), -1)
    if not found:
        described = ", ".join(
            f"{value.dtype} of shape {tuple(value.shape)}"
            if hasattr(value, "dtype")
            else type(value).__name__
            for value in parts.values()
        )
        raise ValueError(f"it must return a row of class scores for each of {len(x)} inputs, not {described}")
    return found


class _LastSquashing(TorchFunctionMode):
    """Keeps the input of the last softmax or sigmoid. Confident probabilities have no gradient left."""

    input: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and getattr(func, "__name__", "") in ("softmax", "sigmoid"):
            self.input = args[0]
        return func(*args, **(kwargs or {}))


class _ForcedGradients(TorchFunctionMode):
    """Undoes `torch.no_grad`, `torch.inference_mode` and `.detach()` inside a model, as an attacker would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.detach, torch.detach):
            return args[0]
        with torch.inference_mode(False), torch.enable_grad():
            return func(*args, **(kwargs or {}))
