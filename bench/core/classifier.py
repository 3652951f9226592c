"""What trainers and attacks know of a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench._util.tensor_files import load_tensors, save_tensors
from bench.core.examples import Batch, Examples
from bench.core.passes import counted
from bench.core.threat import Threat
from bench.errors import BenchError


class Classifier(nn.Module):
    """A model as `head(features(embed(inputs)))`. Attacks act between `embed` and `features`.

    `model(x, mask)` gives the logits of a `Batch`. The defaults suit images. Normalisation belongs inside
    `features`.
    """

    head: nn.Module
    weights_file = "model.safetensors"
    """The file that `save` writes the weights to."""
    called = "The model is called as a Classifier."
    """How the model is called, in whole sentences, for a result to say."""
    unattackable: str | None = None
    """Why nothing can be added to what `embed` gives, if that is so. Edits to a text can still be judged."""
    _pinned: frozenset[str] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in vars(cls).keys() & {"forward", "features"}:
            setattr(cls, name, counted(vars(cls)[name]))

    def encode(self, examples: Examples) -> Examples:
        """Prepares a whole split, once: a text model tokenises here."""
        return examples

    def embed(self, inputs: Tensor) -> Tensor:
        """Takes stored `inputs` to the space where attacks act."""
        return inputs / 255 if inputs.dtype == torch.uint8 else inputs

    def features(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The head's input: one vector for each row of `x`. `mask` is the batch's."""
        raise NotImplementedError

    @counted
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        logits: Tensor = self.head(self.features(x, mask))
        return logits

    def threat(self, norm: str, eps: float, unit: str = "absolute") -> Threat:
        """The threat of this radius in the model's input space."""
        return Threat(norm, eps, box=(0.0, 1.0))

    def facts(self, threat: Threat) -> dict[str, Any]:
        """What a record says of the model."""
        return {
            "parameters": sum(parameter.numel() for parameter in self.parameters()),
            "federated_values": sum(tensor.numel() for tensor in self.shared().values()),
        }

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in (*self.parameters(), *self.buffers())), torch.device("cpu"))

    def batch(self, examples: Examples) -> Batch:
        """Encoded `examples`, embedded and on the model's device."""
        examples = examples.to(self.device)
        with torch.no_grad():
            return Batch(self.embed(examples.inputs), examples.labels, examples.mask)

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def shared(self) -> dict[str, Tensor]:
        """What is federated: the trainable parameters and the buffers. These are live views, not copies."""
        return {
            name: tensor.detach()
            for name, tensor in self.state_dict(keep_vars=True).items()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter) or name in self._pinned
        }

    def pin_shared(self) -> None:
        """What is shared now stays so, even if a defence freezes it."""
        self._pinned = frozenset(self.shared())

    def copy_shared(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.shared().items()}

    def load_shared(self, weights: Mapping[str, Tensor]) -> None:
        """Copies in `weights`, which must have just the names and shapes of `shared()`."""
        shared = self.shared()
        for name in sorted(shared.keys() | weights.keys()):
            if name not in shared or name not in weights or shared[name].shape != weights[name].shape:
                raise BenchError(f"The weights do not fit the model: they differ at '{name}'.")
            shared[name].copy_(weights[name])

    def save(self, folder: Path) -> None:
        """Writes the trained model. `weights_file` comes last, since it marks the checkpoint as whole."""
        save_tensors(folder / self.weights_file, self.shared())

    def load(self, folder: Path) -> None:
        self.load_shared(load_tensors(folder / self.weights_file)[0])


class Wrapper(Classifier):
    """A base for what `Defence.adapt_model` returns. Override `features` or `forward`, or add layers.

    Args:
        inner: The model to wrap. Whatever is not overridden is done by it.
    """

    def __init__(self, inner: Classifier) -> None:
        super().__init__()
        self.inner = inner

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        """A layer that was assigned to `self.head`, or else the inner model's."""
        return self._modules.get("head") or self.inner.head

    def encode(self, examples: Examples) -> Examples:
        return self.inner.encode(examples)

    def embed(self, inputs: Tensor) -> Tensor:
        return self.inner.embed(inputs)

    def features(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.inner.features(x, mask)

    def threat(self, norm: str, eps: float, unit: str = "absolute") -> Threat:
        return self.inner.threat(norm, eps, unit)

    def facts(self, threat: Threat) -> dict[str, Any]:
        return self.inner.facts(threat) | super().facts(threat)


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Freezes a model in evaluation mode, and gives it back with its modes, flags and buffers as they were."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = []
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            buffers.append((module, name, buffer, buffer.clone()))
    try:
        model.eval()
        with frozen(model):
            yield
    finally:
        for module, mode in modes:
            module.training = mode
        for module, name, buffer, saved in buffers:
            if not torch.equal(buffer, saved):
                buffer.detach().copy_(saved)
            setattr(module, name, buffer)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switches every module of `model` to evaluation, and back to the mode that it had."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No weight asks for a gradient, so nothing is kept or computed for one."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
