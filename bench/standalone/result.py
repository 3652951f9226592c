"""What `bench eval` prints and `bench.evaluate` returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tabulate import tabulate

from bench.records.record import Evaluation
from bench.records.scores import GROUPS, Scores, score
from bench.report.words import radius_text


@dataclass(frozen=True, repr=False)
class Result:
    """Accuracies are fractions. Under an attack, an example counts only if it is also right when clean."""

    model: str
    data: str
    norm: str
    eps: float
    eps_unit: str
    seed: int
    evaluation: Evaluation
    """The verdict on each example."""
    rows: list[int]
    """Which of the data's examples those are."""
    classes_matched: str
    """How the data's classes were matched to the model's outputs, such as "by name"."""
    model_called: str
    """What the model was given, and how its answer was read."""
    precision: str
    """Of the model's weights, such as "float32". Verdicts are given at it."""
    curve: dict[float, float]
    """The worst-case accuracy at each ε of a sweep."""
    data_notes: tuple[str, ...] = ()
    suite: str | None = None
    profile: str | None = None

    @cached_property
    def scores(self) -> Scores:
        """Everything that follows from the verdicts, with intervals and per-class accuracy."""
        return score(self.evaluation)

    @property
    def natural(self) -> float:
        return self.scores.natural

    @property
    def attacks(self) -> dict[str, float]:
        return self.scores.attacks

    @property
    def worst_case(self) -> float | None:
        """The share that survives every norm-bounded attack; None if there was none."""
        return self.scores.worst_case

    @property
    def flags(self) -> dict[str, str]:
        """The audit's findings by name, each in plain words."""
        return {flag.name: flag.detail for flag in self.evaluation.flags}

    @property
    def notes(self) -> list[str]:
        notes = list(self.data_notes)
        for name, verdicts in self.evaluation.attacks.items():
            notes += [f"{name}: {note}" for note in verdicts.notes]
        return notes

    def row(self) -> dict[str, Any]:
        """The JSON row, with the keys of `bench report --format json`."""
        return {
            "suite": self.suite,
            "profile": self.profile,
            "method": self.model,
            "seeds": [self.seed],
            **self.scores.model_dump(mode="json"),
            "groups": {group: self.scores.groups.get(group, {}) for group in GROUPS},
            "data": self.data,
            "norm": self.norm,
            "eps": self.eps,
            "eps_unit": self.eps_unit,
            "class_names": self.evaluation.class_names,
            "classes_matched": self.classes_matched,
            "model_called": self.model_called,
            "precision": self.precision,
            "flag_details": self.flags,
            "notes": self.notes,
            "curve": [{"eps": eps, "worst_case": accuracy} for eps, accuracy in self.curve.items()],
        }

    def __repr__(self) -> str:
        scores, lines = self.scores, []
        for name, accuracy in {
            "natural": self.natural,
            **self.attacks,
            "worst_case": self.worst_case,
        }.items():
            if accuracy is not None:
                (low, high), (label, least) = scores.intervals[name], scores.worst_class[name]
                worst = f"{least:.2%} ({_printable(label):.30})"
                lines.append([name.replace("_", " "), f"{accuracy:.2%}", f"{low:.1%} to {high:.1%}", worst])
        for name, paired in scores.paired.items():
            low, high = paired.accuracy_interval
            lines.append(
                [f"{name} (n = {paired.n})", f"{paired.accuracy:.2%}", f"{low:.1%} to {high:.1%}", ""]
            )
        threat = f"{self.norm} ε = {radius_text(self.eps)}{' × RMS' if self.eps_unit == 'rms' else ''}"
        parts = [
            _printable(f"{self.model} on {scores.n} examples of {self.data}, {threat}"),
            _table(lines, ["", "Accuracy", "95% interval", "Worst class"]),
        ]
        if self.curve:
            points = [[radius_text(eps), f"{accuracy:.2%}"] for eps, accuracy in self.curve.items()]
            parts.append(_table(points, ["ε", "Worst case"]))
        audit = [f"Flag {name}: {detail}" for name, detail in self.flags.items()] or [
            "The audit raised no flag."
        ]
        matched = f"Classes were matched to the model's outputs {self.classes_matched}."
        called = f"{self.model_called} The precision of its weights is {self.precision}."
        return "\n\n".join([*parts, "\n".join([called, matched, *audit, *self.notes])])


def _table(lines: list[list[str]], headers: list[str]) -> str:
    return tabulate(lines, headers, disable_numparse=True, colalign=("left", "right"))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
