"""A row: the records of one protocol, method, hyperparameters and code, over seeds."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from bench._util.hashing import digest, digest_arrays
from bench.records.identity import Identity
from bench.records.record import Credit, Record
from bench.records.scores import score
from bench.settings import INCIDENTAL, TUNABLE

Key = tuple[str, ...]
"""A path into `Scores`, such as ("attacks", "fgsm")."""


@dataclass(frozen=True)
class Stat:
    mean: float
    spread: float | None = None
    """The sample standard deviation over seeds; None for one seed."""

    @staticmethod
    def over(values: Sequence[float | None]) -> "Stat | None":
        """None unless every seed has a value: a mean over some of them would pass for one over all."""
        known = [value for value in values if value is not None]
        if not known or len(known) < len(values):
            return None
        return Stat(_mean(known), _spread(known))


@dataclass(eq=False)
class Row:
    protocol: str
    examples: str
    """A hash of the test labels. Only an edited record differs here from the others of its protocol."""
    identity: str
    records: list[Record]
    """One per seed, in order."""
    shipped: bool = False
    label: str = ""

    @property
    def first(self) -> Record:
        return self.records[0]

    @property
    def seeds(self) -> list[int]:
        return [record.seed for record in self.records]

    @cached_property
    def scores(self) -> list[dict[str, Any]]:
        return [
            score(record.evaluation).model_dump(mode="json", exclude={"flags"}) for record in self.records
        ]

    @cached_property
    def missing(self) -> list[str]:
        """The protocol's attacks that some seed lacks."""
        return [name for name in self.first.settings.attacks if not all(has(r, name) for r in self.records)]

    @property
    def overrides(self) -> dict[str, Any]:
        return {key: value for key, value in self.first.overrides.items() if key not in INCIDENTAL}

    @property
    def flags(self) -> dict[str, str]:
        """Each finding of any seed, with the first such seed's detail."""
        found: dict[str, str] = {}
        for record in self.records:
            prefix = f"Seed {record.seed}: " if len(self.records) > 1 else ""
            for flag in record.evaluation.flags:
                found.setdefault(flag.name, prefix + flag.detail)
        return found

    @property
    def is_degenerate(self) -> bool:
        """Whether it hardly tells the classes apart, which leaves an attack little to break."""
        return bool(self.flags.keys() & {"class-collapse", "at-chance", "below-chance"})

    @property
    def credit(self) -> Credit:
        return next((record.credit for record in self.records if record.credit != Credit()), Credit())

    @cached_property
    def passes(self) -> float | None:
        """Through the model, for each training example in a round."""
        counts = [entry.passes for record in self.records for entry in record.history]
        known = [count for count in counts if count is not None]
        return fmean(known) if known else None

    @cached_property
    def cost(self) -> dict[str, float]:
        return {
            "training_seconds": fmean(math.fsum(each.seconds for each in r.history) for r in self.records),
            "bytes_per_round": fmean(
                sum(each.bytes_sent for each in r.history) / max(1, len(r.history)) for r in self.records
            ),
        }

    @cached_property
    def checkpoints(self) -> dict[str, dict[str, Stat]]:
        """The round and the accuracies of the last and the best checkpoint, if every seed kept both."""
        if not all(record.checkpoints for record in self.records):
            return {}
        found: dict[str, dict[str, Stat]] = {}
        for which in self.first.checkpoints:
            seeds = [record.checkpoints[which] for record in self.records]
            columns = {
                "round": [float(each.round) for each in seeds],
                "natural": [float(each.clean.mean()) for each in seeds],
                "robust": [float(each.robust.mean()) for each in seeds],
            }
            found[which] = {name: Stat(_mean(values), _spread(values)) for name, values in columns.items()}
        return found

    def stat(self, *key: str) -> Stat | None:
        return Stat.over([look_up(scores, key) for scores in self.scores])

    def mean(self, *key: str) -> Any:
        """The mean over seeds of a number, or of each number in a nest of them."""
        values = [look_up(scores, key) for scores in self.scores]
        return values[0] if len(values) == 1 else _across(values, _mean)

    def worst_class(self, column: str) -> tuple[str, float] | None:
        names, shares = self.first.evaluation.class_names, self.mean("per_class", column) or []
        known = [(name, share) for name, share in zip(names, shares, strict=False) if share is not None]
        return min(known, key=lambda pair: pair[1], default=None)

    def as_json(self) -> dict[str, Any]:
        first = self.first
        headline = ("natural", "attacks", "worst_case", "robust_avg", "groups")
        details = ("asr", "intervals", "group_intervals", "paired", "per_class")
        spreads = {key: _across([each[key] for each in self.scores], _spread) for key in headline}
        return {
            "suite": first.suite,
            "profile": first.profile,
            "method": first.method,
            "label": self.label,
            "seeds": self.seeds,
            "n": len(first.evaluation.labels),
            **{key: self.mean(key) for key in headline},
            "flags": list(self.flags),
            "flag_details": self.flags,
            "missing": self.missing,
            "spread": spreads if len(self.records) > 1 else None,
            **{key: self.mean(key) for key in details},
            "worst_class": {
                column: list(self.worst_class(column) or ()) for column in self.mean("per_class")
            },
            "class_names": first.evaluation.class_names,
            "checkpoints": {
                which: {name: stat.mean for name, stat in stats.items()}
                for which, stats in self.checkpoints.items()
            },
            "protocol": self.protocol,
            "split": first.settings.split,
            "overrides": self.overrides,
            "hyperparameters": first.hyperparameters,
            "code_hash": first.code_hash,
            "cost": {**self.cost, "passes_per_example": self.passes},
            "credit": self.credit.model_dump(),
        }


def has(record: Record, attack: str) -> bool:
    return attack in record.evaluation.attacks or attack in record.evaluation.paired


def look_up(scores: Any, key: Key) -> Any:
    for part in key:
        scores = None if scores is None else scores.get(part)
    return scores


def choices(record: Record) -> dict[str, Any]:
    """What, besides the protocol and the method, sets a row apart."""
    tunable = {key: getattr(record.settings, key) for key in sorted(TUNABLE)}
    fields = {f"{record.method}.{key}": value for key, value in record.hyperparameters.items()}
    return tunable | fields | {"code": record.code_hash}


def group_rows(records: Iterable[Record], *, shipped: bool = False) -> list[Row]:
    """A seed counts once, however many copies of its record there are: the fullest, then the newest."""
    groups: dict[tuple[str, str, str], dict[int, Record]] = defaultdict(dict)
    behaviours: dict[str, list[Identity]] = defaultdict(list)
    for record in sorted(records, key=_preference):
        protocol = record.protocol
        identity = digest(protocol, record.method, choices(record))
        if variant := _variant(record.identity, behaviours[identity]):
            identity = digest(identity, variant)
        groups[protocol, digest_arrays(record.evaluation.labels), identity][record.seed] = record
    return [Row(*key, _distinct_trainings(by_seed), shipped) for key, by_seed in sorted(groups.items())]


def _distinct_trainings(by_seed: Mapping[int, Record]) -> list[Record]:
    """One training that is filed under several seeds would make its luck look like certainty."""
    by_weights: dict[str, Record] = {}
    for seed in sorted(by_seed):
        by_weights.setdefault(by_seed[seed].weights_hash, by_seed[seed])
    return list(by_weights.values())


def _variant(identity: Identity | None, known: list[Identity]) -> int:
    """Code of one name may behave in several ways, as after an edit to the core. Each way has its own row."""
    if identity is None:
        return 0
    for index, other in enumerate(known):
        if identity.behaves_like(other):
            return index
    known.append(identity)
    return len(known) - 1


def label_rows(rows: Sequence[Row]) -> None:
    """The method and its overrides; where two rows would share that, also what tells them apart."""
    namesakes = defaultdict(list)
    for row in rows:
        namesakes[row.shipped, _label(row, row.overrides)].append(row)
    for (_, label), group in namesakes.items():
        if len(group) == 1:
            group[0].label = label
            continue
        made = [choices(row.first) for row in group]
        for row, own in zip(group, made, strict=True):
            apart = {key: value for key, value in own.items() if any(o.get(key) != value for o in made)}
            if "code" in apart:
                apart["code"] = apart["code"][:6]
            if made.count(own) > 1:
                apart["trained"] = min(record.created for record in row.records)[:19]
            row.label = _label(row, row.overrides | apart)


def assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_as_text(value)}" for key, value in values.items()]


def _label(row: Row, values: Mapping[str, Any]) -> str:
    prefix = f"{row.first.method}."
    words = [word.removeprefix(prefix) for word in assignments(values)]
    return f"{row.first.method} ({', '.join(words)})" if words else row.first.method


def _as_text(value: object) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _preference(record: Record) -> tuple[int, int, str, str]:
    required = sum(has(record, name) for name in record.settings.attacks)
    ran = len(record.evaluation.attacks) + len(record.evaluation.paired)
    return required, ran, record.created, record.weights_hash


def _mean(values: Sequence[float]) -> float:
    return values[0] if len(set(values)) == 1 else fmean(values)


def _spread(values: Sequence[float]) -> float | None:
    return round(float(np.std(values, ddof=1)), 12) if len(values) > 1 else None


def _across(values: list[Any], combine: Callable[[Sequence[float]], float | None]) -> Any:
    """Combines nests of numbers place by place, keeping what all of them have."""
    if any(value is None for value in values):
        return None
    if isinstance(values[0], dict):
        shared = [key for key in values[0] if all(key in value for value in values)]
        return {key: _across([value[key] for value in values], combine) for key in shared}
    if isinstance(values[0], list):
        return [_across(list(place), combine) for place in zip(*values, strict=False)]
    return combine(values)
