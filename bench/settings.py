"""The flat, validated settings of a run."""

import math
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from bench.errors import BenchError


def parse_fraction(value: object) -> object:
    """Reads `8/255` exactly as Python computes 8 / 255."""
    if not isinstance(value, str):
        return value
    try:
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
Norm = Annotated[Literal["linf", "l2"], BeforeValidator(_lower)]

# A method may tune these and still be ranked with the others.
TUNABLE = frozenset(
    {"batch_size", "optimizer", "momentum", "weight_decay", "clip_norm", "averaging"}
    | {"lr", "schedule", "decay_rounds", "decay_factor", "warmup_rounds"}
)
TRACKING = frozenset({"track_every", "track_size", "track_attack"})
# These change what is logged or how memory and time are used, and not what is measured.
INCIDENTAL = TRACKING | {"gradient_checkpointing", "compile", "shard_size"}
# Changing these never trains again.
EVALUATION_ONLY = frozenset(
    {"attacks", "attack_eps", "attack_misclassified", "checkpoint", "test_size", "shard_size"}
)

# What differs for a language model, where the suite does not say: fedEAT's training, and no image attack.
TEXT_DEFAULTS: dict[str, Any] = {
    "attacks": ("fgsm", "pgd-20", "cw"),
    "batch_size": 8,
    "lr": 2e-4,
    "optimizer": "adamw",
    "shard_size": 100,
    "train_steps": 1,
}

_DECAY_FACTOR = 0.1


class Settings(BaseModel):
    """docs/suites.md explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: Count = 1

    data: str
    modality: Literal["image", "text"] = "image"
    test_data: str | None = None
    input_columns: tuple[str, ...] | None = None
    label_column: str | None = None
    client_column: str | None = None
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    max_examples: Count | None = None
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    split_seed: Annotated[int, Field(ge=0)] = 42
    rho: Annotated[float, Field(ge=1)] | None = None
    head_size: Count | None = None
    class_order: tuple[int, ...] | None = None
    train_size: Count | None = None
    split: Literal["test", "validation"] = "test"
    hold_out: bool = False
    test_size: Count | None = None
    balanced_test: bool = False

    clients: Annotated[int, Field(ge=1, le=100_000)] = 5
    partition: Literal["dirichlet", "capped-dirichlet", "iid"] = "dirichlet"
    beta: Positive = 0.5
    min_client_size: Annotated[int, Field(ge=0)] = 1
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0

    model: str
    max_length: Count = 256
    lora_rank: Count = 8
    lora_alpha: Positive = 32
    lora_targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    precision: Literal["fp32", "bf16"] = "fp32"
    gradient_checkpointing: bool = False
    compile: bool = False

    rounds: Annotated[int, Field(ge=1, le=100_000)] = 20
    local_epochs: Annotated[int, Field(ge=1, le=1000)] = 1
    batch_size: Count = 64
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: Positive = 0.01
    schedule: Literal["constant", "cosine", "linear", "step"] = "constant"
    decay_rounds: Annotated[tuple[Count, ...], Field(min_length=1), BeforeValidator(_as_list)] | None = None
    decay_factor: Annotated[float, Field(gt=0, lt=1)] = _DECAY_FACTOR
    warmup_rounds: Annotated[int, Field(ge=0, le=100_000)] = 0
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    clip_norm: Positive | None = None
    averaging: Literal["weighted", "uniform"] = "weighted"
    augment: Literal["none", "crop", "crop-flip"] = "none"
    train_steps: Annotated[int, Field(ge=1, le=1000)] = 10
    train_step_size: Positive | None = None

    norm: Norm = "linf"
    eps: Radius
    eps_unit: Literal["absolute", "rms"] = "absolute"
    attack_eps: Radius | None = None
    attacks: Annotated[tuple[str, ...], Field(min_length=1)] = ("fgsm", "pgd-20", "cw", "aa")
    attack_misclassified: bool = False
    checkpoint: Literal["last", "best"] = "last"
    shard_size: Count = 250

    track_every: Count | None = None
    track_size: Count = 200
    track_attack: str = "pgd-10"

    @model_validator(mode="before")
    @classmethod
    def _fill_text_defaults(cls, values: Any) -> Any:
        is_text = isinstance(values, dict) and values.get("modality") == "text"
        return TEXT_DEFAULTS | values if is_text else values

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
        if self.modality == "text":
            if self.augment != "none":
                raise ValueError("augment applies to images only")
            if self.compile:
                raise ValueError("compile applies to images only")
        elif self.eps_unit == "rms":
            raise ValueError("eps_unit = 'rms' applies to text models only")
        else:
            check_pixel_radius(self.norm, max(self.eps, self.evaluation_eps))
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
        for key in ("test_data", "input_columns", "label_column", "client_column", "image_size"):
            if getattr(self, key) is not None:
                raise BenchError(f"{key} applies to your own data, and '{self.data}' is built in.")

    def without(self, keys: frozenset[str] = frozenset()) -> dict[str, Any]:
        """The values that differ from the defaults, so that a new key leaves stored hashes as they are."""
        return self.model_dump(mode="json", exclude=set(keys), exclude_defaults=True)


def check_pixel_radius(norm: str, eps: float) -> None:
    if norm == "linf" and eps > 1:
        raise ValueError(f"eps = {eps:g} is more than the pixel range [0, 1]. Did you mean {eps:g}/255?")
