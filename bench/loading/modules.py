"""Any `nn.Module` that scores images, as a Classifier."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bench._util.seeding import seeded
from bench.core.classifier import Classifier, untouched
from bench.errors import BenchError
from bench.loading.probing import find_convention, logits_of


class UserClassifier(Classifier):
    """`network` stays whole, so its weights keep their names. Build this inside `borrowed(network)`."""

    def __init__(
        self,
        network: nn.Module,
        shape: tuple[int, ...],
        classes: int,
        layout: str = "chw",
        *,
        sure: bool = True,
    ) -> None:
        super().__init__()
        self.training = network.training if _has_modes(network) else False
        self._device = next((each.device for each in (*network.parameters(), *network.buffers())), None)
        # A frozen or exported graph fails on `.eval()`, so it is kept out of the tree of modules.
        self._graph = [] if _has_modes(network) else [network]
        self.model = nn.Identity() if self._graph else network
        with seeded("user model"):
            probe = torch.rand(8, *shape).to(self.device)
            self.convention = find_convention(network, probe, classes, layout, sure=sure)
            with torch.no_grad():
                self.classes = self(probe[:2]).shape[1]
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
        return logits_of(self.network, self.convention, x)

    def features(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self._head_name is None:
            return self.forward(x)
        features = []
        for batch, real in self.convention.batches(x):
            with _linear_calls(self.head) as calls:
                self.convention.outputs(self.network, batch)
            features.append(calls[-1][1][:real])
        return torch.cat(features)

    def _find_head(self, x: Tensor) -> str | None:
        batch = self.convention.batches(x)[0][0]
        with torch.no_grad():
            with _linear_calls(self.network) as calls:
                logits = self.convention.logits(self.network, batch).log_softmax(1)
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
