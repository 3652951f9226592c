"""The standard evaluation of one model, outside any run."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from bench._util.progress import Progress
from bench._util.seeding import seeded
from bench.core.attack import AnyAttack
from bench.core.classifier import Classifier
from bench.core.examples import Examples
from bench.core.modality import modality_of
from bench.evaluation.evaluator import Evaluator
from bench.loading.pixels import LazyExamples
from bench.plugins.registry import Registry
from bench.records.record import Evaluation, Record
from bench.settings import Settings
from bench.standalone.result import Result

_SHARD_VALUES = 1 << 22


@dataclass(frozen=True)
class Subject:
    """A model, and the examples to attack it on."""

    model: Classifier
    examples: Examples
    class_names: list[str]
    rows: list[int]
    data: str
    matched: str
    """How the data's classes were matched to the model's outputs."""
    record: Record | None = None
    """Of the run that trained the model."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """What to measure and what to write."""

    settings: Settings
    registry: Registry
    attacks: dict[str, AnyAttack]
    seed: int
    sweep: list[float]
    files: dict[str, Path]


def assess(subject: Subject, request: Request, progress: Progress) -> Result:
    settings = request.settings
    record = subject.record
    files = request.files
    examples = subject.examples
    kept = None
    if not record and modality_of(settings).has_pixels:
        # An attack's loops are paid once per shard, so small images go in larger ones.
        fitting = _SHARD_VALUES // examples[:1].inputs.numel()
        settings = settings.model_copy(update={"shard_size": min(max(fitting, settings.shard_size), 1000)})
    with ExitStack() as stack:
        if files:
            from bench.standalone import saving
        if files.keys() & {"save", "sheet"}:
            assert isinstance(examples, LazyExamples)
            kept = stack.enter_context(closing(saving.Adversarials(examples)))
        opened = Evaluator.open(
            subject.model,
            examples,
            subject.class_names,
            settings,
            seed=request.seed,
            keep=kept,
            progress=progress,
        )
        evaluator = stack.enter_context(opened)
        evaluation = evaluator.evaluate(request.attacks, record.evaluation.train_counts if record else None)
        if kept and "save" in files:
            kept.save(files["save"], evaluation, subject.rows)
        if kept and "sheet" in files:
            with seeded(request.seed, "sheet"):
                kept.draw(files["sheet"], evaluation, evaluator.judge)
        curve = _sweep(evaluator, evaluation, request)
    result = Result(
        model=record.method if record else settings.model,
        data=subject.data,
        norm=settings.norm,
        eps=settings.evaluation_eps,
        eps_unit=settings.eps_unit,
        seed=request.seed,
        evaluation=evaluation,
        rows=subject.rows,
        classes_matched=subject.matched,
        model_called="The model is called as in its run." if record else subject.model.called,
        precision=_precision(subject.model),
        curve=curve,
        data_notes=subject.notes,
        suite=record.suite if record else None,
        profile=record.profile if record else None,
    )
    if "plot" in files:
        saving.plot_curve(files["plot"], result)
    return result


def _precision(model: Classifier) -> str:
    """The types of the weights. A quantised layer keeps its type as an entry of its own."""
    values = model.state_dict().values()
    dtypes = {each.dtype for each in model.parameters()}
    dtypes |= {each for each in values if isinstance(each, torch.dtype)}
    dtypes |= {each.dtype for each in values if isinstance(each, torch.Tensor) and each.is_quantized}
    return " and ".join(sorted(str(each).removeprefix("torch.") for each in dtypes)) or "unknown"


def _sweep(evaluator: Evaluator, evaluation: Evaluation, request: Request) -> dict[float, float]:
    """A ball holds the smaller ones, so each radius attacks only the examples that are still standing."""
    settings = request.settings
    attacks = {
        name: request.registry.attack(name, settings.attack_fields) for name in evaluation.norm_attacks()
    }
    trial = evaluator.whole(evaluation.clean)
    standing = trial.clean.clone()
    curve = {}
    for eps in request.sweep:
        if eps == settings.evaluation_eps:
            standing &= torch.from_numpy(np.asarray(evaluation.worst_case()))
        elif eps > 0:
            judge = evaluator.judge.with_threat(
                evaluator.judge.model.threat(settings.norm, eps, settings.eps_unit)
            )
            with evaluator.progress.task(f"ε = {eps:.4g}", len(standing)) as advance:
                for rows in torch.arange(len(standing)).split(settings.shard_size):
                    for name, attack in attacks.items():
                        if len(left := rows[standing[rows]]):
                            with seeded(request.seed, "sweep", name, eps, int(rows[0])):
                                verdicts = attack.judged_by(judge, trial[left])
                            standing[left] = torch.from_numpy(verdicts.right)
                    advance(len(rows))
        curve[eps] = int(standing.sum()) / len(standing)
    return curve
