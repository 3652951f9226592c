"""What a record says of the code that trained it. Nothing here imports torch."""

import math

from pydantic import BaseModel, ConfigDict

_SAME_ARITHMETIC = 1e-6
# Rounding can turn the sign of an attack's step, so it moves these numbers far more than a single sum.
_OTHER_ARITHMETIC = 0.05


class Behaviour(BaseModel):
    """What a miniature of the run gave."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    arithmetic: str
    """Equal only where the processor and the libraries round alike."""
    numbers: list[float]
    failure: str | None = None
    """The type of the error that ended it early."""

    def matches(self, other: "Behaviour") -> bool:
        if self.failure != other.failure or len(self.numbers) != len(other.numbers):
            return False
        tolerance = _SAME_ARITHMETIC if self.arithmetic == other.arithmetic else _OTHER_ARITHMETIC
        return all(
            math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance * 1e-5)
            for ours, theirs in zip(self.numbers, other.numbers, strict=True)
        )


class Identity(BaseModel):
    model_config = ConfigDict(extra="forbid")

    code: dict[str, str]
    """A hash for each function, value and file of the defence and the model, by its name."""
    behaviour: Behaviour | None
    """None if the miniature does not repeat itself."""
    adapts_model: bool = False
    """Whether the defence is needed in order to rebuild the model."""
    read: dict[str, str] = {}
    """A hash for each further file that the training itself read or imported."""

    def behaves_like(self, other: "Identity") -> bool:
        if any(self.read[name] != other.read[name] for name in self.read.keys() & other.read.keys()):
            return False
        if self.behaviour is None or other.behaviour is None:
            return self.behaviour is other.behaviour
        return self.behaviour.matches(other.behaviour)

    def changes_since(self, earlier: "Identity") -> str | None:
        """Says what differs, if anything does."""
        if changed := changed_names(earlier.code, self.code):
            return f"{changed} changed"
        if not self.behaves_like(earlier):
            return "a miniature of it gives other numbers, so something that its code uses has changed"
        return None


def changed_names(before: dict[str, str], after: dict[str, str]) -> str:
    names = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    shown = ", ".join(f"`{name}`" for name in names[:5])
    return shown if len(names) <= 5 else f"{shown} and {len(names) - 5} more"
