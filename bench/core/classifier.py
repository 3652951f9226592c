"""What trainers and attacks know of a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench._util.tensor_files import load_tensors, save_tensors
from bench.core.examples import Batch, Examples
from bench.core.threat import Threat
from bench.errors import BenchError


class Classifier(nn.Module):
    """`head(features(embed(inputs)))`. Attacks act between `embed` and `features`.

    The defaults suit images. Normalisation belongs inside `features`.
    """

    head: nn.Module
    weights_file = "model.safetensors"
    """The file that `save` writes the weights to."""

    def encode(self, examples: Examples) -> Examples:
        """Prepares a whole split, once: a text model tokenises here."""
        return examples

    def embed(self, inputs: Tensor) -> Tensor:
        return inputs / 255 if inputs.dtype == torch.uint8 else inputs

    def features(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        raise NotImplementedError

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
        examples = examples.to(self.device)
        with torch.no_grad():
            return Batch(self.embed(examples.inputs), examples.labels, examples.mask)

    def shared(self) -> dict[str, Tensor]:
        """What is federated: the trainable parameters and the buffers. These are live views, not copies."""
        return {
            name: tensor.detach()
            for name, tensor in self.state_dict(keep_vars=True).items()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        }

    def load_shared(self, weights: Mapping[str, Tensor]) -> None:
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


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switches every module to evaluation, and back to the mode that it had."""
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
