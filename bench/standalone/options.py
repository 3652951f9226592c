"""The options of `bench eval` and `bench.evaluate`, checked before any long work."""

import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from bench.core.modality import modality_of
from bench.errors import BenchError, invalid
from bench.loading.matching import read_class_names
from bench.plugins.registry import Plugin, Registry
from bench.runs.routing import attack_fields
from bench.settings import Radius, Settings
from bench.standalone.assessment import Request

_FIGURES = (".png", ".pdf", ".svg")


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/eval.md explains each. None stands for the run's value, or else the default."""

    eps: float | str | None
    norm: str | None
    eps_unit: str | None
    max_length: int | None
    attacks: Sequence[str]
    plugins: Sequence[Plugin]
    limit: int | None
    classes: Sequence[str] | None
    sweep: Sequence[float | str]
    save: str | Path | None
    sheet: str | Path | None
    plot: str | Path | None
    seed: int | None
    overrides: Mapping[str, Any] | None = None
    weights: str | None = None
    input_columns: Sequence[str] | None = None
    label_column: str | None = None
    image_size: int | None = None


def class_list(given: Sequence[object] | str | Path | None) -> list[str] | None:
    """The names of the model's outputs, from a list or from a file."""
    if isinstance(given, str | Path):
        return read_class_names(Path(given))
    if isinstance(given, Mapping | Set):
        raise BenchError(
            f"class_names must list the model's outputs in order, but it is a {type(given).__name__}."
        )
    return None if given is None else [str(name) for name in given]


def make_settings(base: Settings | None = None, **values: Any) -> Settings:
    """Values of None keep those of `base`, or the defaults."""
    given = {key: value for key, value in values.items() if value is not None}
    try:
        return Settings.model_validate((base.model_dump() if base else {}) | given)
    except ValidationError as error:
        raise invalid("Cannot evaluate", error) from None


def make_request(settings: Settings, options: Options, seed: int) -> Request:
    if options.limit is not None and options.limit < 1:
        raise BenchError(f"limit must be at least 1, but it is {options.limit}.")
    registry = Registry(options.plugins)
    names = options.attacks or settings.attacks
    fields = attack_fields(options.overrides or {}, names, settings, registry)
    settings = settings.model_copy(update={"attack_fields": fields, "attacks": tuple(names)})
    attacks = {name: registry.attack(name, fields) for name in names}
    for attack in attacks.values():
        attack.check(settings)
    radii = _radii(settings, options)
    if radii and not any(attack.has_radius for attack in attacks.values()):
        raise BenchError("Accuracy against ε needs an attack that has a radius, such as pgd-20.")
    files = {}
    for kind, file in {"save": options.save, "sheet": options.sheet, "plot": options.plot}.items():
        if file is not None:
            files[kind] = Path(file)
            _check_output(kind, Path(file), settings, options.weights)
    return Request(settings, registry, attacks, seed, radii, files)


def _radii(settings: Settings, options: Options) -> list[float]:
    modality = modality_of(settings)
    try:
        radii = TypeAdapter(list[Radius]).validate_python(list(options.sweep))
        if not np.isfinite(radii).all():
            raise ValueError("each ε must be finite")
        modality.check_radius(settings.norm, max(radii, default=0))
    except ValidationError as error:
        raise invalid("The sweep", error) from None
    except ValueError as error:
        raise BenchError(f"The sweep: {error}") from None
    if options.plot and not radii:
        radii = [share * settings.evaluation_eps for share in (0.25, 0.5, 1.5, 2)]
        radii = [eps for eps in radii if eps <= 1 or settings.norm != "linf" or not modality.has_pixels]
    return sorted({0.0, settings.evaluation_eps, *radii}) if radii else []


def _check_output(kind: str, path: Path, settings: Settings, weights: str | None) -> None:
    suffixes = (".npz",) if kind == "save" else _FIGURES
    if kind != "plot" and not modality_of(settings).has_pixels:
        raise BenchError(f"{kind} applies to images: a text's adversarial examples are embeddings.")
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise BenchError(f"{kind} takes a file name that ends in {' or '.join(suffixes)}, but got '{path}'.")
    for what, file in {"data": settings.data, "weights": weights}.items():
        if file and path.resolve() == Path(file).resolve():
            raise BenchError(f"{kind} would overwrite the {what} in {path}. Choose another file.")
    home = next(folder for folder in path.resolve().parents if folder.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise BenchError(f"Cannot write {path}: {home} is not a folder that can be written to.")
