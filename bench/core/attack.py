"""The interfaces of attacks. An attack only proposes inputs; the evaluator gives the verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from bench.core.examples import Batch, Examples, Text
from bench.core.losses import margin
from bench.core.slicing import Slicer
from bench.core.threat import Rows, Threat
from bench.errors import BenchError

if TYPE_CHECKING:
    from bench.evaluation.judge import Judge
    from bench.records.record import Paired, Verdicts
    from bench.settings import Settings


@dataclass(frozen=True)
class Target:
    """What an attack is given beside its examples.

    Attributes:
        model: Frozen and in evaluation mode, and called as `model(x, mask)`. It may be a faster copy or, if
            inference is random, a mean over draws.
        threat: The ball to search.
        classes: The number of the model's outputs.
        slicer: Cuts a batch into slices that fit the memory.
        random: Whether the model answers the same input differently.
        stop_early: Whether an example may be left alone once the model gets it wrong.
        notes: What the record should say about this attack, such as a substitution.
        rounding: How far a logit may move when the same input is run in another batch, beyond float32's error.
    """

    model: nn.Module
    threat: Threat
    classes: int
    slicer: Slicer = field(default_factory=Slicer)
    random: bool = False
    stop_early: bool = True
    notes: list[str] = field(default_factory=list)
    rounding: float = 0.0

    def logits(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The model's output for `x` and the batch's `mask`, computed slice by slice."""

        def of_slice(rows: slice) -> Tensor:
            logits: Tensor = self.model(x[rows], None if mask is None else mask[rows])
            return logits

        return torch.cat(self.slicer.map(of_slice, len(x)))

    def broken(self, logits: Tensor, y: Tensor) -> Tensor:
        """Which examples are done: their `logits` miss the label `y` by more than a rounding error could undo."""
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
        """PGD, which stops at each example's first wrong prediction.

        Args:
            batch: The clean examples.
            loss: `loss(logits, y)` gives the value to raise for each example.
            steps: The number of steps.
            step_size: A length, or a function of the step's number. The default is `threat.step_size(steps)`.
            start: The first point. The default is the clean input.

        Returns:
            Inputs shaped like `batch.x`.
        """

        def objective(x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
            logits = self.model(x, batch.mask_of(rows))
            y = batch.y[rows]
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


@dataclass(frozen=True)
class Trial:
    """Some of the test examples, as any kind of attack is judged on them."""

    examples: Examples
    clean: Tensor
    """Which of them the model gets right."""
    positions: Tensor
    """Their places in the test set."""
    settings: "Settings"
    class_names: list[str]
    keep: Callable[[Tensor], None] | None = None
    """Receives the perturbed inputs that were judged."""

    def __getitem__(self, rows: Tensor) -> "Trial":
        return replace(
            self, examples=self.examples[rows], clean=self.clean[rows], positions=self.positions[rows]
        )


@dataclass
class AnyAttack:
    """What the kinds of attack share. A subclass's fields are its options, which `--set` reaches."""

    name: ClassVar[str]
    """A trailing upper-case word takes an argument: `pgd-K` answers to `pgd-20`."""
    modalities: ClassVar[tuple[str, ...]] = ("image", "text")
    has_radius: ClassVar[bool] = False
    """Whether it stays within the threat's ball."""
    brings_examples: ClassVar[bool] = False
    """Whether it has a test set of its own, and so runs once, and not shard by shard."""
    single_step: ClassVar[bool] = False
    """Single-step attacks also run on misclassified examples, which is how label leaking shows."""
    gradients_only: ClassVar[bool] = False
    """Whether the audit may take this for a strong white-box attack."""
    black_box: ClassVar[bool] = False
    """Whether the audit may take this to include a thorough search without gradients."""
    audit_roles: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """The parts that a built-in attack plays in the audit, each with the values of its fields."""
    argument: str = ""

    def check(self, settings: "Settings") -> None:
        """Raises a BenchError, before any training, if the attack cannot run under these `settings`."""
        if settings.modality not in self.modalities:
            raise BenchError(f"The attack '{self.name}' does not apply to {settings.modality} models.")

    def check_data(self, settings: "Settings", class_names: list[str]) -> None:
        """Raises a BenchError, before any training, if data that the attack needs is missing."""

    def judged_by(self, judge: "Judge", trial: Trial) -> "Verdicts | Paired":
        """Has the judge run this kind of attack. Only a new kind overrides this."""
        raise NotImplementedError


@dataclass
class Attack(AnyAttack):
    """Perturbs pixels or embeddings within the threat. Subclass this, give it a `name`, and write `propose`.

    Example:
        class Noise(Attack):
            name = "noise"

            def propose(self, target, batch):
                return target.threat.random_point(batch.x, batch.mask)
    """

    has_radius = True

    def propose(self, target: Target, batch: Batch) -> Tensor:
        """Searches for inputs that the model gets wrong.

        Args:
            target: The model and the threat.
            batch: The clean examples.

        Returns:
            Inputs shaped like `batch.x`. The evaluator projects them into the threat.
        """
        raise NotImplementedError

    def judged_by(self, judge: "Judge", trial: Trial) -> "Verdicts":
        return judge.perturbed(self, trial)


@dataclass
class EditAttack(AnyAttack):
    """Edits the text itself. Its results are ranked apart from the norm-bounded ones."""

    modalities = ("text",)

    def propose(
        self, predict: Callable[[Sequence[Text]], Tensor], examples: Examples, notes: list[str]
    ) -> list[Text]:
        """Searches for texts that the model gets wrong.

        Args:
            predict: Gives the logits of a batch of texts.
            examples: The clean examples.
            notes: Append what the record should say about this attack.

        Returns:
            One text for each of `examples.texts`.
        """
        raise NotImplementedError

    def judged_by(self, judge: "Judge", trial: Trial) -> "Verdicts":
        return judge.edited(self, trial)


@dataclass(frozen=True)
class PairedSet:
    """A fixed adversarial test set.

    Attributes:
        adversarial: Its texts and labels.
        originals: The clean text that each row was made from, where that is known.
        kinds: The type of each row's perturbation.
        hash: Identifies its content.
    """

    adversarial: Examples
    originals: Sequence[Text | None]
    kinds: list[str]
    hash: str


@dataclass
class PairedAttack(AnyAttack):
    """A fixed set of adversarial texts, with its own examples."""

    modalities = ("text",)
    brings_examples = True

    def load(self, settings: "Settings", class_names: list[str]) -> PairedSet:
        """The set for a run with these `settings`, labelled by positions in `class_names`."""
        raise NotImplementedError

    def check_data(self, settings: "Settings", class_names: list[str]) -> None:
        self.load(settings, class_names)

    def judged_by(self, judge: "Judge", trial: Trial) -> "Paired":
        return judge.paired(self.load(trial.settings, trial.class_names))
