"""The only place where verdicts are given."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from bench._util.seeding import seeded
from bench.core.attack import Attack, EditAttack, PairedSet, Target, Trial
from bench.core.classifier import Classifier, untouched
from bench.core.examples import Batch, Examples, Text, plain
from bench.core.slicing import slicer_for
from bench.core.threat import Threat
from bench.errors import BenchError
from bench.evaluation.float32 import may_round_float32, true_float32
from bench.records.record import Paired, Verdicts
from bench.settings import Settings
from bench.speed.agreement import compiled
from bench.speed.rewrite import rewritten

ATTACK_DRAWS = 8
SCORING_DRAWS = 32
_GOLDEN = (5**0.5 - 1) / 2


class _Metered(nn.Module):
    """Counts passes, and averages the logits over `draws` of a random model."""

    def __init__(self, model: nn.Module, draws: int) -> None:
        super().__init__()
        self.model = model
        self.draws = draws
        self.forward_passes = 0
        self.gradient_passes = 0
        self.training = False

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        differentiated = x.requires_grad and torch.is_grad_enabled()
        if differentiated:
            self.gradient_passes += len(x) * self.draws
        else:
            self.forward_passes += len(x) * self.draws
        logits: Tensor = self.model(x, mask)
        if self.draws > 1:
            logits = torch.stack([logits, *(self.model(x, mask) for _ in range(self.draws - 1))]).mean(0)
        if differentiated and not logits.requires_grad:
            # A model that cuts its gradient has a zero one; libraries would crash on none.
            logits = logits + 0 * x.flatten(1)[:, :1]
        return logits


def _coarseness(model: Classifier) -> float:
    """A few rounding errors of an attack's search, as a share of the logits. On CUDA it may use TF32."""
    if any(each.dtype in (torch.bfloat16, torch.float16) for each in model.parameters()):
        return 5e-2
    return 0.0 if model.device.type == "cpu" else 2e-3


class Judge:
    """Runs attacks and scores their proposals on the model as given. `judging` makes one."""

    def __init__(self, model: Classifier, threat: Threat, probe: Examples, *, compile: bool = False) -> None:
        self.model = model
        self.threat = threat
        self._compile = compile
        with seeded("probe"):
            batch = model.batch(probe[:8])
            self._probe = replace(batch, x=threat.random_point(batch.x, batch.mask))
            self.slicer = slicer_for(model, self._probe[:4])
            first, *others = (self.logits(self._probe) for _ in range(4))
        self.classes = first.shape[1]
        self._rounding = _coarseness(model) * float(first.abs().max())
        self.random = any(bool((first - other).abs().max() > 1e-5 * first.abs().max()) for other in others)

    def logits(self, batch: Batch) -> Tensor:
        """What every verdict rests on, so TF32 is off."""
        with torch.no_grad(), true_float32():
            logits = Target(self.model, self.threat, 0, self.slicer).logits(batch.x, batch.mask)
        if not logits.isfinite().all():
            raise BenchError("The model's logits are not finite (NaN or infinity), so it cannot be scored.")
        return logits

    def right(self, batch: Batch, positions: Tensor) -> Tensor:
        """Whether the model is right on each example, given its position in the test set.

        A random model's share of right draws is compared with a threshold that is fixed for the position and
        uniform over the test set, so the mean of these bits estimates the accuracy of a single query.
        """
        if not self.random:
            return (self.logits(batch).argmax(1) == batch.y).cpu()
        draws = torch.stack([self.logits(batch).argmax(1) == batch.y for _ in range(SCORING_DRAWS)])
        return draws.double().mean(0).cpu() > (positions.double() + 1) * _GOLDEN % 1

    def perturbed(self, attack: Attack, trial: Trial) -> Verdicts:
        started = time.perf_counter()
        batch = self.model.batch(trial.examples)
        misclassified = trial.settings.attack_misclassified or attack.single_step
        right = trial.clean.clone()
        x = batch.x.clone()
        notes: list[str] = []
        meters = []

        def run(rows: Tensor, model: nn.Module, stop_early: bool) -> None:
            if batch.mask is not None:  # Texts of like length share a slice, which then holds little padding.
                rows = rows[(batch.mask[rows] != 0).sum(1).cpu().argsort(stable=True)]
            if not len(rows):
                return
            meters.append(_Metered(model, ATTACK_DRAWS if self.random else 1))
            target = Target(
                model=meters[-1],
                threat=self.threat,
                classes=self.classes,
                slicer=self.slicer,
                random=self.random,
                stop_early=stop_early and not self.random,
                notes=notes,
                rounding=self._rounding,
            )
            proposal = attack.propose(target, batch[rows])
            # Indexed again, so that an attack that writes to its batch cannot move the ball's centre.
            x[rows] = self._within_threat(attack, proposal, batch[rows])
            right[rows] = self.right(replace(batch, x=x)[rows], trial.positions[rows])

        run(trial.clean.nonzero()[:, 0], self._fast, stop_early=True)
        if self._search_is_inexact() and (survivors := right.nonzero()[:, 0]).numel():
            search = Target(self._fast, self.threat, 0, self.slicer)
            with torch.no_grad():
                believed = search.logits(x[survivors], batch.mask_of(survivors)).argmax(1)
            # The search's rounding must not cost an attack its success: try those again as they are judged.
            with true_float32():
                run(survivors[(believed != batch.y[survivors]).cpu()], self.model, stop_early=True)
        if misclassified:
            run((~trial.clean).nonzero()[:, 0], self._fast, stop_early=False)
        if trial.keep:
            trial.keep(x)
        return Verdicts(
            right=right.numpy(),
            misclassified_attacked=misclassified,
            seconds=time.perf_counter() - started,
            forward_passes=sum(meter.forward_passes for meter in meters),
            gradient_passes=sum(meter.gradient_passes for meter in meters),
            notes=list(dict.fromkeys(notes)),
        )

    def edited(self, attack: EditAttack, trial: Trial) -> Verdicts:
        started = time.perf_counter()
        rows = trial.clean.nonzero()[:, 0]
        right = trial.clean.clone()
        notes: list[str] = []
        queries = 0
        idle = True

        def predict(texts: Sequence[Text]) -> Tensor:
            nonlocal queries
            queries += len(texts)
            return self.logits(self._embed(texts, [0] * len(texts))).float().cpu()

        if len(rows):
            texts = attack.propose(predict, trial.examples[rows], notes)
            if len(texts) != len(rows):
                raise BenchError(
                    f"The attack '{attack.name}' returned {len(texts)} texts for {len(rows)} examples."
                )
            idle = list(map(tuple, texts)) == list(trial.examples[rows].texts or ())
            batch = self._embed(texts, trial.examples.labels[rows].tolist())
            right[rows] = self.right(batch, trial.positions[rows])
        seconds = time.perf_counter() - started
        return Verdicts(
            threat="text",
            right=right.numpy(),
            seconds=seconds,
            forward_passes=queries,
            idle=idle,
            notes=notes,
        )

    def paired(self, data: PairedSet) -> Paired:
        texts = data.adversarial.texts or []
        labels = data.adversarial.labels.tolist()
        originals = [original or text for original, text in zip(data.originals, texts, strict=True)]
        has_original = np.array([original is not None for original in data.originals])
        positions = torch.arange(len(labels))
        # AdvGLUE writes one original both as "loss?" and as "loss ?".
        keys = ["".join(plain(text).split()) for text in originals]
        first: dict[str, int] = {}
        return Paired(
            data_hash=data.hash,
            right=self.right(self._embed(texts, labels), positions).numpy(),
            has_original=has_original,
            original_right=self.right(self._embed(originals, labels), positions).numpy() & has_original,
            kinds=data.kinds,
            sources=np.array([first.setdefault(key, row) for row, key in enumerate(keys)]),
        )

    def with_threat(self, threat: Threat) -> "Judge":
        """A judge of the same model under another threat, without probing it again."""
        other = copy.copy(self)
        other.threat = threat
        return other

    @cached_property
    def _fast(self) -> nn.Module:
        if self.random:
            return self.model
        with seeded("probe"):
            faster = rewritten(self.model, self._probe)
            faster = self.model if faster is None else faster
            return compiled(faster, self._probe) if self._compile else faster

    def _search_is_inexact(self) -> bool:
        """Whether the search may stop on an input that the verdict does not find wrong."""
        if self.random:  # The search never stops early.
            return False
        return self._fast is not self.model or may_round_float32(self.model.device)

    def _embed(self, texts: Sequence[Text], labels: Sequence[int]) -> Batch:
        return self.model.batch(self.model.encode(Examples.from_texts(texts, labels)))

    def _within_threat(self, attack: Attack, proposal: object, batch: Batch) -> Tensor:
        if not isinstance(proposal, Tensor) or proposal.shape != batch.x.shape:
            raise BenchError(
                f"The attack '{attack.name}' must return a tensor of shape {tuple(batch.x.shape)}."
            )
        if not proposal.isfinite().all():
            raise BenchError(f"The attack '{attack.name}' returned inputs that are not finite.")
        return self.threat.project(proposal.detach().to(batch.x), batch.x, batch.mask)


@contextmanager
def judging(model: Classifier, examples: Examples, settings: Settings) -> Iterator[Judge]:
    """A judge under the evaluation's threat. The model is frozen meanwhile, and `examples` are encoded for it."""
    threat = model.threat(settings.norm, settings.evaluation_eps, settings.eps_unit)
    with untouched(model):
        yield Judge(model, threat, examples, compile=settings.compile)
