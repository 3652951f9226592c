"""Reading what someone else's model returns as logits, whose largest is always the model's own answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.errors import BenchError

Key = str | int | None
Network = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Reading:
    key: Key = None
    """Where the scores are in a tuple or a dictionary."""
    probabilities: bool = False

    def scores(self, network: Network, x: Tensor) -> Tensor:
        """The model's own, as N×K."""
        found = candidates(network(x), x)
        # In training mode a model may add auxiliary outputs, or wrap its logits.
        return found[next(key for key in (self.key, "logits", *found) if key in found)]

    def unsquashed(self, network: Network, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scores and, if on this batch they are one softmax or sigmoid of something, that."""
        with _Squashings() as squashings:
            scores = self.scores(network, x)
        sources = [each for each in squashings.inputs if _squashes_to(each, scores)]
        return scores, sources[0].reshape(scores.shape) if len(sources) == 1 else None

    def logits(self, network: Network, x: Tensor) -> Tensor:
        if not self.probabilities:
            return _two_or_more(self.scores(network, x))
        scores, source = self.unsquashed(network, x)
        own = _logarithms(scores.float())
        if source is None:
            return own
        # Confident probabilities have no gradient left. Where they round to a tie, that is still the answer.
        inner = _two_or_more(source)
        agrees = inner.argmax(1, keepdim=True) == own.argmax(1, keepdim=True)
        return torch.where(agrees, inner, own.data + (inner - inner.data))

    def words(self, columns: int) -> str:
        place = "" if self.key is None else f" under {self.key!r}"
        if columns == 1:
            kind = "one probability, cut at 0.5" if self.probabilities else "one logit, cut at 0"
            return f"It returns{place} {kind}."
        return f"It returns{place} {'probabilities' if self.probabilities else 'logits'}."


def candidates(answer: object, x: Tensor) -> dict[Key, Tensor]:
    """Whatever in the model's answer to the batch `x` could be scores, as N×K."""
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
        if value.shape[:1] == x.shape[:1] and _is_rows(value):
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


def _is_rows(value: Tensor) -> bool:
    return sum(side > 1 for side in value.shape[1:]) <= 1


def _two_or_more(logits: Tensor) -> Tensor:
    logits = logits.float()
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def _logarithms(scores: Tensor) -> Tensor:
    if scores.shape[1] == 1:
        if scores.min() < -1e-3 or scores.max() > 1 + 1e-3:
            raise BenchError(
                "The model's one output lay in [0, 1] at first, as a probability does, and has now left it. "
                "Return a score for each of the two classes."
            )
        scores = torch.cat([1 - scores, scores], 1)
    logarithms = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
    return torch.where(scores.amax(1, keepdim=True) > 0, logarithms, scores)


def _squashes_to(source: Tensor, scores: Tensor) -> bool:
    if source.numel() != scores.numel() or source.device != scores.device:
        return False
    if scores.requires_grad and not source.requires_grad:  # It lies inside a custom autograd function.
        return False
    coarsest = max(torch.finfo(source.dtype), torch.finfo(scores.dtype), key=lambda each: each.eps)
    rows = source.data.reshape(scores.shape).to(scores.dtype)
    forms = [rows.sigmoid(), rows.softmax(1)] if rows.shape[1] > 1 else [rows.sigmoid()]
    return any(torch.allclose(form, scores.data, 8 * coarsest.eps, coarsest.tiny) for form in forms)


class _Squashings(TorchFunctionMode):
    """Keeps the inputs of the softmaxes and sigmoids that could give class scores."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        squashes = args and getattr(func, "__name__", "") in ("softmax", "sigmoid")
        if squashes and args[0].is_floating_point() and _is_rows(args[0]):
            self.inputs.append(args[0])
        return func(*args, **(kwargs or {}))
