"""The interfaces of attacks. An attack only proposes inputs; the evaluator gives the verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn

from bench.core.examples import Batch, Examples, Text
from bench.core.losses import margin
from bench.core.slicing import Slicer
from bench.core.threat import Rows, Threat
from bench.errors import BenchError
from bench.settings import Settings


@dataclass(frozen=True)
class Target:
    """The model under attack, frozen and in evaluation mode, and the threat."""

    model: nn.Module
    """Called as `model(x, mask)`. It may be a faster copy or, if inference is random, a mean over draws."""
    threat: Threat
    classes: int
    slicer: Slicer = field(default_factory=Slicer)
    random: bool = False
    stop_early: bool = True
    """Whether an example may be left alone once the model gets it wrong."""
    notes: list[str] = field(default_factory=list)
    """What the record should say about this attack, such as a substitution."""
    rounding: float = 0.0
    """How far a logit may move when the same input is run in another batch, beyond float32's error."""

    def logits(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The model's output, computed slice by slice."""
        return torch.cat(
            self.slicer.map(lambda rows: self.model(x[rows], None if mask is None else mask[rows]), len(x))
        )

    def broken(self, logits: Tensor, y: Tensor) -> Tensor:
        """Which examples are done: wrong by more than a rounding error could undo."""
        logits = logits.detach()
        if not self.stop_early:
            return torch.zeros_like(y, dtype=torch.bool)
        return margin(logits, y) > 1e-5 * logits.abs().amax(1) + self.rounding

    def ascend(
        self,
        batch: Batch,
        loss: Callable[[Tensor, Tensor], Tensor],
        *,
        steps: int,
        step_size: float | Callable[[int], float] | None = None,
        start: Tensor | None = None,
    ) -> Tensor:
        """PGD on the per-example `loss(logits, y)`, which stops at each example's first wrong prediction."""

        def objective(x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
            logits, y = self.model(x, batch.mask_of(rows)), batch.y[rows]
            return loss(logits, y), self.broken(logits, y)

        return self.threat.maximise(
            objective,
            batch.x,
            steps=steps,
            step_size=step_size,
            start=start,
            mask=batch.mask,
            slicer=self.slicer,
        )


@dataclass
class AnyAttack:
    """What the three kinds of attack share."""

    name: ClassVar[str]
    """A trailing upper-case word takes an argument: `pgd-K` answers to `pgd-20`."""
    modalities: ClassVar[tuple[str, ...]] = ("image", "text")
    argument: str = ""

    def check(self, settings: Settings) -> None:
        """Raises a BenchError, before any training, if the attack cannot run."""
        if settings.modality not in self.modalities:
            raise BenchError(f"The attack '{self.name}' does not apply to {settings.modality} models.")


@dataclass
class Attack(AnyAttack):
    """Perturbs pixels or embeddings within the threat."""

    single_step: ClassVar[bool] = False
    """Single-step attacks also run on misclassified examples, which is how label leaking shows."""
    gradients_only: ClassVar[bool] = False
    """Whether the audit may take this for a strong white-box attack."""

    def propose(self, target: Target, batch: Batch) -> Tensor:
        """Inputs shaped like `batch.x`. The evaluator projects them into the threat."""
        raise NotImplementedError


@dataclass
class EditAttack(AnyAttack):
    """Edits the text itself. Its results are ranked apart from the norm-bounded ones."""

    modalities = ("text",)

    def propose(
        self, predict: Callable[[Sequence[Text]], Tensor], examples: Examples, notes: list[str]
    ) -> list[Text]:
        """One text for each of `examples.texts`. `predict` gives the logits of a batch of texts."""
        raise NotImplementedError


@dataclass(frozen=True)
class PairedSet:
    adversarial: Examples
    originals: Sequence[Text | None]
    kinds: list[str]
    hash: str


@dataclass
class PairedAttack(AnyAttack):
    """A fixed set of adversarial texts, with its own examples."""

    modalities = ("text",)

    def load(self, settings: Settings, class_names: list[str]) -> PairedSet:
        raise NotImplementedError
