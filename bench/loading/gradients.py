"""Input gradients of a model that someone else wrote, for attacks that call `torch.autograd.grad`."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

Way = Literal["plain", "backward", "forced", "none"]
Call = Callable[[Tensor], Tensor]

WAY_WORDS: dict[Way, str] = {
    "plain": "",
    "backward": "Its gradients come from .backward().",
    "forced": "It switches gradients off, and attacks switch them on.",
    "none": "It has no gradient.",
}


def differentiable(way: Way, network: nn.Module, call: Call, x: Tensor) -> Tensor:
    """`call(x)`, which runs `network`, with whatever gradient can be had in this `way`."""
    if way == "plain" or not (x.requires_grad and torch.is_grad_enabled()):
        return call(x)
    if way == "backward":
        weights = [each for each in network.parameters() if each.is_floating_point()]
        result: Tensor = _ByBackward.apply(call, x, *weights)
        return result
    if way == "forced":
        with _ForcedGradients():
            return call(x)
    return call(x.detach())


def find_way(network: nn.Module, call: Call, x: Tensor) -> Way:
    """The least intrusive way in which `call` has a gradient at `x`."""
    ways: tuple[Way, ...] = ("plain", "backward", "forced")
    for way in ways:
        with suppress(Exception), torch.enable_grad():  # The user's code may fail in any way.
            leaf = x.clone().requires_grad_()
            torch.autograd.grad(differentiable(way, network, call, leaf).sum(), leaf)
            return way
    return "none"


class _ByBackward(torch.autograd.Function):
    """Differentiates as a training loop does: by `.backward()`, and with no weight frozen.

    Reentrant checkpointing needs the first, and hand-written checkpointing often the second.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.call = call
        ctx.leaf = x.detach().requires_grad_()
        ctx.weights = weights
        with _thawed(weights):
            output = call(ctx.leaf)
        ctx.unused = [output]
        return output.detach().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        def run() -> tuple[Tensor | None, ...]:
            # A GPU's own autograd thread is the one that waits for us.
            with _thawed(ctx.weights), torch.autograd.set_multithreading_enabled(False):
                # Such graphs may not survive a backward pass, and some attacks make one for each class.
                output = ctx.unused.pop() if ctx.unused else ctx.call(ctx.leaf)
                ctx.leaf.grad = None
                output.backward(gradient)
                return (None, ctx.leaf.grad, *(weight.grad for weight in ctx.weights))

        # torch refuses reentrant checkpoints anywhere under `autograd.grad`, and knows that by the thread.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(run).result()


@contextmanager
def _thawed(weights: tuple[Tensor, ...]) -> Iterator[None]:
    """Each weight asks for a gradient and has none yet. Afterwards it is as it was."""
    before = [(weight, weight.requires_grad, weight.grad) for weight in weights]
    try:
        for weight in weights:
            weight.requires_grad_()
            weight.grad = None
        with torch.enable_grad():
            yield
    finally:
        for weight, asked, gradient in before:
            weight.requires_grad_(asked)
            weight.grad = gradient


class _ForcedGradients(TorchFunctionMode):
    """Undoes `torch.no_grad`, `torch.inference_mode` and `.detach()` inside a model, as an attacker would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.detach, torch.detach):
            return args[0]
        with torch.inference_mode(False), torch.enable_grad():
            return func(*args, **(kwargs or {}))
