"""The standard evaluation of one model, outside any run."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError

from bench._util.progress import Progress
from bench._util.seeding import seeded
from bench.core.attack import AnyAttack, Attack
from bench.core.classifier import Classifier
from bench.core.examples import Examples
from bench.errors import BenchError, invalid
from bench.evaluation.evaluator import Evaluator
from bench.evaluation.judge import Judge, untouched
from bench.loading.pixels import LazyExamples
from bench.plugins.registry import Plugin, Registry
from bench.records.record import Evaluation, Record
from bench.settings import Radius, Settings, check_pixel_radius
from bench.standalone.result import Result

TEXT_ATTACKS = ("fgsm", "pgd-20", "cw")
_SHARD_VALUES = 1 << 22
_FIGURES = (".png", ".pdf", ".svg")


@dataclass(frozen=True)
class Subject:
    """A model, and the examples to attack it on."""

    model: Classifier
    examples: Examples
    class_names: list[str]
    rows: list[int]
    data: str
    record: Record | None = None
    """Of the run that trained the model."""


@dataclass(frozen=True)
class Request:
    """What to measure and what to write. `make_request` checks it before any long work."""

    settings: Settings
    registry: Registry
    attacks: dict[str, AnyAttack]
    seed: int
    sweep: list[float]
    files: dict[str, Path] = field(default_factory=dict)


def make_settings(base: Settings | None = None, **values: Any) -> Settings:
    """Values of None keep those of `base`, or the defaults."""
    given = {key: value for key, value in values.items() if value is not None}
    try:
        return Settings.model_validate((base.model_dump() if base else {}) | given)
    except ValidationError as error:
        raise invalid("Cannot evaluate", error) from None


def make_request(
    settings: Settings,
    attacks: Sequence[str],
    plugins: Sequence[Plugin],
    seed: int,
    sweep: Sequence[float | str],
    files: Mapping[str, str | Path | None],
) -> Request:
    """`files` has the paths for `save`, `sheet` and `plot`."""
    registry = Registry(plugins)
    chosen = {name: registry.attack(name) for name in attacks or settings.attacks}
    for attack in chosen.values():
        attack.check(settings)
    try:
        radii = TypeAdapter(list[Radius]).validate_python(list(sweep))
        if not np.isfinite(radii).all():
            raise ValueError("each ε must be finite")
        if radii and settings.modality == "image":
            check_pixel_radius(settings.norm, max(radii))
    except ValidationError as error:
        raise invalid("The sweep", error) from None
    except ValueError as error:
        raise BenchError(f"The sweep: {error}") from None

    paths = {kind: Path(path) for kind, path in files.items() if path is not None}
    if "plot" in paths and not radii:
        radii = [share * settings.evaluation_eps for share in (0.25, 0.5, 1.5, 2)]
        radii = [eps for eps in radii if eps <= 1 or settings.norm != "linf" or settings.modality == "text"]
    if radii and not any(isinstance(attack, Attack) for attack in chosen.values()):
        raise BenchError("Accuracy against ε needs an attack that has a radius, such as pgd-20.")
    for kind, path in paths.items():
        _check_output(kind, path, settings)
    radii = sorted({0.0, settings.evaluation_eps, *radii}) if radii else []
    return Request(settings, registry, chosen, seed, radii, paths)


def assess(subject: Subject, request: Request, progress: Progress) -> Result:
    model, settings, record, files = subject.model, request.settings, subject.record, request.files
    examples, kept = model.encode(subject.examples), None
    if not record and settings.modality == "image":
        # An attack's loops are paid once per shard, so small images go in larger ones.
        fitting = _SHARD_VALUES // examples[:1].inputs.numel()
        settings = settings.model_copy(update={"shard_size": min(max(fitting, settings.shard_size), 1000)})
    with ExitStack() as stack:
        stack.enter_context(untouched(model))
        if files:
            from bench.standalone import saving
        if files.keys() & {"save", "sheet"}:
            assert isinstance(examples, LazyExamples)
            kept = stack.enter_context(closing(saving.Adversarials(examples)))
        threat = model.threat(settings.norm, settings.evaluation_eps, settings.eps_unit)
        judge = Judge(model, threat, examples, compile=settings.compile)
        evaluator = Evaluator(
            judge, examples, subject.class_names, settings, request.seed, keep=kept, progress=progress
        )
        evaluation = evaluator.evaluate(request.attacks, record.evaluation.train_counts if record else None)
        if kept and "save" in files:
            kept.save(files["save"], evaluation)
        if kept and "sheet" in files:
            with seeded(request.seed, "sheet"):
                kept.draw(files["sheet"], evaluation, judge)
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
        curve=curve,
        suite=record.suite if record else None,
        profile=record.profile if record else None,
    )
    if "plot" in files:
        saving.plot_curve(files["plot"], result)
    return result


def _check_output(kind: str, path: Path, settings: Settings) -> None:
    suffixes = (".npz",) if kind == "save" else _FIGURES
    if kind != "plot" and settings.modality == "text":
        raise BenchError(f"{kind} applies to images: a text's adversarial examples are embeddings.")
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise BenchError(f"{kind} takes a file name that ends in {' or '.join(suffixes)}, but got '{path}'.")
    if path.resolve() == Path(settings.data).resolve():
        raise BenchError(f"{kind} would overwrite the data in {path}. Choose another file.")
    home = next(folder for folder in path.resolve().parents if folder.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise BenchError(f"Cannot write {path}: {home} is not a folder that can be written to.")


def _sweep(evaluator: Evaluator, evaluation: Evaluation, request: Request) -> dict[float, float]:
    """A ball holds the smaller ones, so each radius attacks only the examples that are still standing."""
    settings, model, curve = request.settings, evaluator.judge.model, {}
    attacks = {name: request.registry.attack(name) for name in evaluation.norm_attacks()}
    standing = torch.from_numpy(evaluation.clean.copy())
    for eps in request.sweep:
        if eps == settings.evaluation_eps:
            standing &= torch.from_numpy(np.asarray(evaluation.worst_case()))
        elif eps > 0:
            judge = evaluator.judge.with_threat(model.threat(settings.norm, eps, settings.eps_unit))
            with evaluator.progress.task(f"ε = {eps:.4g}", len(standing)) as advance:
                for rows in torch.arange(len(standing)).split(settings.shard_size):
                    for name, attack in attacks.items():
                        if isinstance(attack, Attack) and len(left := rows[standing[rows]]):
                            with seeded(request.seed, "sweep", name, eps, int(rows[0])):
                                batch = model.batch(evaluator.examples[left])
                                verdicts, _ = judge.attack(attack, batch, standing[left], left)
                            standing[left] = torch.from_numpy(verdicts.right)
                    advance(len(rows))
        curve[eps] = int(standing.sum()) / len(standing)
    return curve
