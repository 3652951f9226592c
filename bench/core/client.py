"""What a defence knows of the client that it is training."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench.core.classifier import Classifier, eval_mode, frozen
from bench.core.examples import Batch, Examples
from bench.core.losses import log_odds
from bench.core.modality import modality_of
from bench.core.server import Server, Tensors
from bench.core.slicing import Slicer
from bench.core.threat import Rows, Threat

if TYPE_CHECKING:
    from bench.settings import Settings


@dataclass(frozen=True)
class Client:
    """One client in one round.

    Attributes:
        index: Which client it is, from 0.
        examples: Its training examples.
        counts: How many of them each class has.
        round: The round, from 0.
        threat: The ball of the training attack.
        settings: The run's settings.
        slicer: Cuts a batch into slices that fit the memory.
        server: The weights and state that the server broadcast for this round. They are read-only.
        state: Tensors that only this client sees. They last over rounds, and are saved with each.
        step: The number of optimiser steps that it has taken in this round.
        seed: The run's seed.
    """

    index: int
    examples: Examples
    counts: Tensor
    round: int
    threat: Threat
    settings: "Settings"
    slicer: Slicer = field(default_factory=Slicer)
    server: Server = field(default_factory=lambda: Server({}))
    state: Tensors = field(default_factory=dict)
    step: int = 0
    seed: int = 0

    @property
    def lr(self) -> float:
        """The learning rate of this round, under the schedule."""
        return self.settings.learning_rate(self.round)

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
        """Runs the suite's training attack, with the model in evaluation mode.

        Args:
            model: The model to attack.
            batch: The clean examples.
            loss: `loss(logits, rows)` gives the value to raise for each of these rows of the batch. The
                default is the cross-entropy.
            start: The first point. By default, images begin at a random point (Madry et al.) and embeddings
                at δ = 0 (fedEAT). With a `loss` too, the first step is in float32 even under mixed precision.
            first_gradient: The gradient at the start, if the caller already has it.

        Returns:
            Adversarial inputs, shaped like `batch.x`.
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
        modality = modality_of(self.settings)
        if start is None and first_gradient is None and modality.random_start:
            start = self.threat.random_point(batch.x)
        with eval_mode(model), frozen(model):
            if delicate_start and modality.mixes_precision(self.settings):
                rounded = model(batch.x).detach()
                with torch.autocast(batch.x.device.type, enabled=False):
                    # The loss knows the clean logits as bf16 gave them, and that error must not steer the step.
                    offset = rounded - model(batch.x).detach()
                    start = ascend(partial(objective, offset=offset), steps=1, start=start)
                steps -= 1
            return ascend(objective, steps=steps, start=start, first_gradient=first_gradient)
