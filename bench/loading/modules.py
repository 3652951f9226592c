"""Any `nn.Module` that scores images, as a Classifier."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench._util.seeding import seeded
from bench._util.tensor_files import load_tensors, save_tensors
from bench.core.classifier import Classifier, untouched
from bench.errors import BenchError
from bench.loading.probing import find_convention


class UserClassifier(Classifier):
    """`network` stays whole, so its weights keep their names. Build this inside `borrowed(network)`.

    It is tried on noise, and on `real` images if there are any.
    """

    def __init__(
        self,
        network: nn.Module,
        shape: tuple[int, ...],
        classes: int,
        layout: str = "chw",
        *,
        sure: bool = True,
        real: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.training = network.training if _has_modes(network) else False
        self._device = next((each.device for each in (*network.parameters(), *network.buffers())), None)
        # A frozen or exported graph fails on `.eval()`, so it is kept out of the tree of modules.
        self._graph = [] if _has_modes(network) else [network]
        self.model = nn.Identity() if self._graph else network
        with seeded("user model"):
            probe = torch.rand(8, *shape).to(self.device)
            if real is not None:
                probe = torch.cat([probe, real.to(probe)])
            self.convention = find_convention(network, probe, classes, layout, sure=sure)
            with torch.no_grad():
                self.classes = self(probe[:2]).shape[1]
                self.called = self.convention.words(network, probe[:2])
            self._head_name = self._find_head(probe[:2])

    @property
    def network(self) -> nn.Module:
        return self._graph[0] if self._graph else self.model

    @property
    def device(self) -> torch.device:
        return self._device if self._graph and self._device else super().device

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        """The last linear layer, or the identity if the logits do not come from one."""
        return nn.Identity() if self._head_name is None else self.network.get_submodule(self._head_name)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.convention.logits(self.network, x)

    def features(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self._head_name is None:
            return self.forward(x)

        def head_input(batch: Tensor) -> Tensor:
            with _linear_calls(self.head) as calls:
                self.network(batch)
            return calls[-1][1]

        return self.convention.rows(self.network, head_input, x)

    def save(self, folder: Path) -> None:
        """With the frozen weights, so that the file is the whole model."""
        save_tensors(folder / self.weights_file, self._frozen_weights() | self.shared())

    def load(self, folder: Path) -> None:
        """Frozen weights that the file lacks stay as they were built."""
        stored = load_tensors(folder / self.weights_file)[0]
        for name, weight in self._frozen_weights().items():
            if name in stored and stored[name].shape == weight.shape:
                weight.copy_(stored.pop(name))
        self.load_shared(stored)

    def _frozen_weights(self) -> dict[str, Tensor]:
        weights = self.named_parameters(remove_duplicate=False)
        return {name: weight.detach() for name, weight in weights if not weight.requires_grad}

    def _find_head(self, x: Tensor) -> str | None:
        batch = self.convention.batches(x)[0][0]
        with torch.no_grad():
            with _linear_calls(self.network) as calls:
                logits = self.convention.reading.logits(self.network, batch).log_softmax(1)
            for name, features in reversed(calls):
                own = self.network.get_submodule(name)(features).float()
                if own.shape == logits.shape and torch.allclose(own.log_softmax(1), logits, 1e-4, 1e-5):
                    return name
        return None


@contextmanager
def borrowed(network: object, *, copy_weights: bool = True) -> Iterator[None]:
    """Freezes a user's model in evaluation mode, and gives it back as it was, whatever its code changes."""
    if not isinstance(network, nn.Module):
        raise BenchError(f"The model must be a torch.nn.Module, but it is a {type(network).__name__}.")
    weights = [(each, each.detach().to("cpu", copy=True)) for each in network.parameters() if copy_weights]
    has_modes = _has_modes(network)
    try:
        with torch.inference_mode(False):
            was_training = has_modes and network.training
            with untouched(network if has_modes else nn.ParameterList(network.parameters())):
                try:
                    yield
                finally:
                    if was_training:  # A model may override `train` to do more than set a flag.
                        network.train()
    finally:
        for parameter, saved in weights:
            if not torch.equal(parameter.detach().cpu(), saved):
                parameter.detach().copy_(saved)


def _has_modes(network: nn.Module) -> bool:
    return hasattr(network, "training") and "eval" not in vars(network)


@contextmanager
def _linear_calls(network: nn.Module) -> Iterator[list[tuple[str, Tensor]]]:
    """Each linear layer that runs, by name, with its input."""
    calls: list[tuple[str, Tensor]] = []

    def watch(name: str) -> Any:
        return lambda _, inputs: calls.append((name, inputs[0])) if inputs else None

    hooks = [
        module.register_forward_pre_hook(watch(name))
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear)
    ]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def materialise(network: nn.Module, shape: tuple[int, ...]) -> None:
    """Gives lazy layers, such as `nn.LazyLinear`, their weights."""
    for x in (torch.zeros(2, *shape), torch.zeros(2, *shape).flatten(1)):
        if any(map(nn.parameter.is_lazy, (*network.parameters(), *network.buffers()))):
            with suppress(Exception), torch.no_grad():
                network.eval()(x)
