"""The flat, validated settings of a run."""

import math
import re
from collections.abc import Iterable
from enum import Enum, auto
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from bench.core.modality import MODALITIES, modality_named, modality_of
from bench.errors import BenchError


def parse_fraction(value: object) -> object:
    """Reads `8/255` exactly as Python computes 8 / 255."""
    if not isinstance(value, str):
        return value
    try:
        if re.search(r"e[-+]?[\d_]{4}", value, re.IGNORECASE):  # Fraction would write out all of its digits.
            raise OverflowError
        numerator, slash, denominator = value.partition("/")
        return float(Fraction(numerator) / Fraction(denominator if slash else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ValueError("expected a number, or a fraction such as 8/255") from None


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _as_list(value: object) -> object:
    """On the command line, `100` and `100,125` are lists too."""
    if isinstance(value, str):
        return value.split(",")
    return [value] if type(value) is int else value


Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=100_000_000)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(parse_fraction)]
Radius = Annotated[float, Field(ge=0), BeforeValidator(parse_fraction)]
NormName = Annotated[Literal["linf", "l2"], BeforeValidator(_lower)]

Counts = Annotated[tuple[Count, ...], Field(min_length=1), BeforeValidator(_as_list)]


class Role(Enum):
    """Marks a field of `Settings`. A field with none of the first three is part of the training's protocol."""

    TUNABLE = auto()
    """A method may tune it, and still be ranked with the others."""
    INCIDENTAL = auto()
    """It changes what is logged or how memory and time are used, and not what is measured."""
    EVALUATION = auto()
    """Changing it never trains again."""
    TRACKING = auto()
    """It shapes the training curves, and is part of the protocol once those choose the checkpoint."""
    LOADING = auto()
    """It decides what is read from the data's files."""
    OWN_DATA = auto()
    """It does nothing on a built-in data set."""
    SPLIT = auto()
    """It decides which examples go to which client, and to the test."""


_DECAY_FACTOR = 0.1


class Settings(BaseModel):
    """docs/suites.md explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: Count = 1

    # A modality's name among a field's marks means that it applies to no other.
    data: Annotated[str, Role.LOADING]
    modality: Annotated[Literal["image", "text"], Role.LOADING] = "image"
    test_data: Annotated[str | None, Role.LOADING, Role.OWN_DATA] = None
    input_columns: Annotated[tuple[str, ...] | None, Role.LOADING, Role.OWN_DATA] = None
    label_column: Annotated[str | None, Role.LOADING, Role.OWN_DATA] = None
    client_column: Annotated[str | None, Role.LOADING, Role.OWN_DATA] = None
    image_size: Annotated[int | None, Field(ge=1, le=4096), Role.LOADING, Role.OWN_DATA, "image"] = None
    max_examples: Annotated[Count | None, Role.SPLIT] = None
    test_share: Annotated[float, Field(gt=0, lt=1), Role.SPLIT] = 0.2
    split_seed: Annotated[int, Field(ge=0), Role.SPLIT] = 42
    rho: Annotated[float | None, Field(ge=1), Role.SPLIT] = None
    head_size: Annotated[Count | None, Role.SPLIT] = None
    class_order: Annotated[tuple[int, ...] | None, Role.SPLIT] = None
    train_size: Annotated[Count | None, Role.SPLIT] = None
    split: Annotated[Literal["test", "validation"], Role.SPLIT] = "test"
    hold_out: Annotated[bool, Role.SPLIT] = False
    test_size: Annotated[Count | None, Role.EVALUATION] = None
    balanced_test: Annotated[bool, Role.SPLIT] = False

    clients: Annotated[int, Field(ge=1, le=100_000), Role.SPLIT] = 5
    partition: Annotated[Literal["dirichlet", "capped-dirichlet", "iid"], Role.SPLIT] = "dirichlet"
    beta: Annotated[Positive, Role.SPLIT] = 0.5
    min_client_size: Annotated[int, Field(ge=0), Role.SPLIT] = 1
    participation: Annotated[float, Field(gt=0, le=1), Role.SPLIT] = 1.0

    model: str
    max_length: Annotated[Count, "text"] = 256
    lora_rank: Annotated[Count, "text"] = 8
    lora_alpha: Annotated[Positive, "text"] = 32
    lora_targets: Annotated[tuple[str, ...] | None, Field(min_length=1), "text"] = None
    precision: Literal["fp32", "bf16"] = "fp32"
    gradient_checkpointing: Annotated[bool, Role.INCIDENTAL, "text"] = False
    compile: Annotated[bool, Role.INCIDENTAL, "image"] = False

    rounds: Annotated[int, Field(ge=1, le=100_000)] = 20
    local_epochs: Annotated[int, Field(ge=1, le=1000)] = 1
    batch_size: Annotated[Count, Role.TUNABLE] = 64
    optimizer: Annotated[Literal["sgd", "adamw"], Role.TUNABLE] = "sgd"
    lr: Annotated[Positive, Role.TUNABLE] = 0.01
    schedule: Annotated[Literal["constant", "cosine", "linear", "step"], Role.TUNABLE] = "constant"
    decay_rounds: Annotated[Counts | None, Role.TUNABLE] = None
    decay_factor: Annotated[float, Field(gt=0, lt=1), Role.TUNABLE] = _DECAY_FACTOR
    warmup_rounds: Annotated[int, Field(ge=0, le=100_000), Role.TUNABLE] = 0
    momentum: Annotated[float, Field(ge=0, lt=1), Role.TUNABLE] = 0.9
    weight_decay: Annotated[float, Field(ge=0), Role.TUNABLE] = 0.0
    clip_norm: Annotated[Positive | None, Role.TUNABLE] = None
    averaging: Annotated[Literal["weighted", "uniform"], Role.TUNABLE] = "weighted"
    augment: Annotated[Literal["none", "crop", "crop-flip"], "image"] = "none"
    train_steps: Annotated[int, Field(ge=1, le=1000)] = 10
    train_step_size: Positive | None = None

    norm: NormName = "linf"
    eps: Radius
    eps_unit: Annotated[Literal["absolute", "rms"], "text"] = "absolute"
    attack_eps: Annotated[Radius | None, Role.EVALUATION] = None
    attacks: Annotated[tuple[str, ...], Field(min_length=1), Role.EVALUATION] = ("fgsm", "pgd-20", "cw", "aa")
    attack_fields: Annotated[dict[str, dict[str, Any]], Role.EVALUATION] = {}
    attack_misclassified: Annotated[bool, Role.EVALUATION] = False
    checkpoint: Annotated[Literal["last", "best"], Role.EVALUATION] = "last"
    shard_size: Annotated[Count, Role.EVALUATION, Role.INCIDENTAL] = 250

    track_every: Annotated[Count | None, Role.TRACKING, Role.INCIDENTAL] = None
    track_size: Annotated[Count, Role.TRACKING, Role.INCIDENTAL] = 200
    track_attack: Annotated[str, Role.TRACKING, Role.INCIDENTAL] = "pgd-10"

    @model_validator(mode="before")
    @classmethod
    def _fill_the_modalitys_defaults(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("modality") in MODALITIES:
            return {**modality_named(values["modality"]).defaults, **values}
        return values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.train_step_size and self.train_step_size * self.train_steps < 0.5:
            raise ValueError(
                f"train_step_size = {self.train_step_size:g} is a share of eps, and {self.train_steps} such steps "
                "do not reach half of it. For steps of 2/255 at eps = 8/255, write 0.25"
            )
        if self.schedule != "step" and (self.decay_rounds or self.decay_factor != _DECAY_FACTOR):
            raise ValueError(f"decay_rounds and decay_factor need schedule = 'step', not '{self.schedule}'")
        if self.checkpoint == "best" and not self.track_every:
            raise ValueError("checkpoint = 'best' chooses among the tracked rounds, so set track_every too")
        modality_of(self).check_radius(self.norm, max(self.eps, self.evaluation_eps))
        return self

    @property
    def evaluation_eps(self) -> float:
        return self.eps if self.attack_eps is None else self.attack_eps

    def learning_rate(self, rounds_done: int) -> float:
        """The rate of the round that starts after `rounds_done` others."""
        progress = rounds_done / self.rounds
        decay_rounds = self.decay_rounds or (self.rounds / 2, 3 * self.rounds / 4)
        decay = {
            "constant": 1,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "step": self.decay_factor ** sum(rounds_done >= each for each in decay_rounds),
        }
        warmup = min(1, (rounds_done + 1) / max(1, self.warmup_rounds))
        return self.lr * decay[self.schedule] * warmup

    def refuse_own_data_keys(self) -> None:
        """Call it for a built-in data set, on which these keys would do nothing."""
        for key in sorted(keys_with(Role.OWN_DATA)):
            if getattr(self, key) is not None:
                raise BenchError(f"{key} applies to your own data, and '{self.data}' is built in.")

    def refuse_unused(self, given: Iterable[str], *, stored: bool = False) -> None:
        """Refuses another modality's settings, and those of the `given` keys that would only name a new board.

        A record may hold such values. So of `stored` settings, it looks only at the `given` keys.
        """
        changed = self.without(frozenset(Settings.model_fields) - set(given) if stored else frozenset())
        for modality in MODALITIES:
            if modality != self.modality:
                for key in sorted(keys_with(modality) & changed.keys()):
                    raise BenchError(f"{key} = {changed[key]} applies to {modality} models only.")
        reasons = {}
        if self.partition == "iid":
            reasons["beta"] = "partition is 'iid'"
        if self.client_column:
            dealing = ("clients", "partition", "beta", "min_client_size")
            reasons |= dict.fromkeys(dealing, "client_column names the clients")
        if self.rho is None and self.head_size is None:
            reasons["class_order"] = "there is no long tail without rho or head_size"
        for key in sorted(reasons.keys() & changed.keys() & set(given)):
            raise BenchError(f"{key} would do nothing, as {reasons[key]}. Leave it out.")

    def without(self, keys: frozenset[str] = frozenset()) -> dict[str, Any]:
        """The values that differ from the defaults, so that a new key leaves stored hashes as they are."""
        return self.model_dump(mode="json", exclude=set(keys), exclude_defaults=True)


def keys_with(mark: Role | str) -> frozenset[str]:
    return frozenset(key for key, field in Settings.model_fields.items() if mark in field.metadata)


TUNABLE = keys_with(Role.TUNABLE)
INCIDENTAL = keys_with(Role.INCIDENTAL)
TRACKING = keys_with(Role.TRACKING)
EVALUATION_ONLY = keys_with(Role.EVALUATION)
