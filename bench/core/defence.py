"""The interface of a defence: a local loss and, optionally, what clients send and what the server does."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench.core.classifier import Classifier, eval_mode, frozen
from bench.core.examples import Batch, Examples
from bench.core.losses import log_odds
from bench.core.slicing import Slicer
from bench.core.threat import Rows, Threat
from bench.settings import Settings

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Client:
    """One client in one round."""

    index: int
    examples: Examples
    counts: Tensor
    """Its training examples per class."""
    round: int
    """From 0."""
    threat: Threat
    settings: Settings
    slicer: Slicer = field(default_factory=Slicer)

    @property
    def progress(self) -> float:
        """The share of the rounds that is already done."""
        return self.round / self.settings.rounds

    @property
    def log_counts(self) -> Tensor:
        """The log of its class counts, an absent class counted as 1."""
        return self.counts.clamp_min(1).log()

    def attack(
        self,
        model: Classifier,
        batch: Batch,
        loss: Callable[[Tensor, Rows], Tensor] | None = None,
        *,
        start: Tensor | None = None,
        first_gradient: Tensor | None = None,
    ) -> Tensor:
        """Adversarial inputs from the suite's training attack, with the model in evaluation mode.

        It raises `loss(logits, rows)`, by default the cross-entropy, where `rows` index the batch. Without
        a `start`, images begin at a random point (Madry et al.) and embeddings at δ = 0 (fedEAT). With both
        a `loss` and a `start`, the first step is taken in float32 even under mixed precision.
        """

        def objective(x: Tensor, rows: Rows, offset: Tensor | None = None) -> Tensor:
            logits = model(x, batch.mask_of(rows))
            if offset is not None:
                logits = logits + offset[rows]
            return loss(logits, rows) if loss else log_odds(logits, batch.y[rows])

        steps = self.settings.train_steps
        share = self.settings.train_step_size
        ascend = partial(
            self.threat.maximise,
            x=batch.x,
            step_size=self.threat.step_size(steps) if share is None else share * self.threat.eps,
            mask=batch.mask,
            slicer=self.slicer,
        )
        # A divergence from the clean prediction starts so near 0 that bf16 rounds its gradient away.
        delicate_start = loss is not None and start is not None and first_gradient is None
        is_image = self.settings.modality == "image"
        if start is None and first_gradient is None and is_image:
            start = self.threat.random_point(batch.x)
        with eval_mode(model), frozen(model):
            if delicate_start and is_image and self.settings.precision == "bf16":
                rounded = model(batch.x).detach()
                with torch.autocast(batch.x.device.type, enabled=False):
                    # The loss knows the clean logits as bf16 gave them, and that error must not steer the step.
                    offset = rounded - model(batch.x).detach()
                    start = ascend(partial(objective, offset=offset), steps=1, start=start)
                steps -= 1
            return ascend(objective, steps=steps, start=start, first_gradient=first_gradient)


@dataclass(frozen=True)
class Update:
    """What one client sends."""

    client: int
    weight: float
    """Its share in an average: the client's size, or 1 under uniform averaging."""
    loss: float
    """The mean of its local loss."""
    weights: Tensors
    message: Tensors


@dataclass
class Server:
    """All that lasts from one round to the next. Both dictionaries are saved with each round."""

    weights: Tensors
    """The global model, named as in `Classifier.shared`."""
    state: Tensors = field(default_factory=dict)
    """The defence's own tensors."""
    round: int = 0


class Average:
    """A running weighted mean of named tensors, so that memory does not grow with the number of clients."""

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self._weights: dict[str, float] = {}
        self._types: dict[str, torch.dtype] = {}

    def add(self, tensors: Mapping[str, Tensor], weight: float = 1.0) -> None:
        for name, tensor in tensors.items():
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(tensor, dtype=torch.float64)
                self._weights[name], self._types[name] = 0.0, tensor.dtype
            self._sums[name].add_(tensor, alpha=weight)
            self._weights[name] += weight

    def result(self) -> Tensors:
        """Each name's mean over those who sent it. Integers, such as BatchNorm's counter, stay integers."""
        means = {name: total / self._weights[name] for name, total in self._sums.items()}
        return {
            name: (mean if self._types[name].is_floating_point else mean.round()).to(self._types[name])
            for name, mean in means.items()
        }


@dataclass
class Defence:
    """Subclass this, give it a `name`, and override what differs from FedAvg. Fields are hyperparameters.

    Keep what must outlast a round in `server.state`, never on `self`: only the server is saved. Use torch's
    global random generator, which is seeded for each round and client.
    """

    name: ClassVar[str]

    def setup(self, model: Classifier, server: Server) -> None:
        """Fills `server.state` before the first round."""

    def message(self, model: Classifier, client: Client, server: Server) -> Tensors:
        """What a client sends beside its weights. `model` is the global one, before local training."""
        return {}

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        """The local loss of one batch. Gradients that this has already accumulated count in the step."""
        return cross_entropy(model(batch.x, batch.mask), batch.y)

    def aggregate(self, updates: Iterable[Update], server: Server) -> None:
        """Sets `server.weights`. Each client trains as its update is drawn, so iterate once, to the end."""
        average = Average()
        for update in updates:
            average.add(update.weights, update.weight)
        server.weights = average.result()

    def deploy(self, server: Server) -> Tensors:
        """The weights that are evaluated."""
        return server.weights
