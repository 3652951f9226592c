"""What reports call things."""

from collections.abc import Iterable
from pathlib import PureWindowsPath

from bench.core.modality import modality_of
from bench.records.record import Credit, Record

_COLUMNS = {
    "natural": "Natural",
    "worst_case": "Worst case",
    "robust_avg": "Robust AVG",
    "fgsm": "FGSM",
    "cw": "CW",
    "aa": "AA",
    "square": "Square",
    "bpda": "BPDA",
    "bpda-square": "BPDA+Square",
    "advglue": "AdvGLUE",
}
_FLAGS = {"class-collapse": "Collapse onto few classes", "pgd-gap": "PGD overstates robustness"}
RANKED_ATTACKS = "the protocol's attacks and any that the audit added"
SHIPPED = "†: shipped with fedrobustbench, and not run in this folder."


def column_title(column: str) -> str:
    steps = column.removeprefix("pgd-")
    return f"PGD-{steps}" if steps != column and steps.isdigit() else _COLUMNS.get(column, column)


def flag_title(name: str) -> str:
    return _FLAGS.get(name, name.replace("-", " ").capitalize())


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def model_name(record: Record) -> str:
    """Without the folder of a user's own model."""
    path = PureWindowsPath(record.settings.model)
    return path.name if path.root else record.settings.model


def radius_text(eps: float) -> str:
    """As people write it: 8/255, but 0.2 and not 51/255."""
    levels = round(eps * 255)
    is_decimal = levels % 51 == 0
    return f"{levels}/255" if eps == levels / 255 and not is_decimal else f"{eps:g}"


def threat(record: Record) -> str:
    settings = record.settings
    eps = settings.evaluation_eps
    radius = radius_text(eps) if modality_of(settings).has_pixels else f"{eps:g}"
    unit = " × the embedding RMS" if settings.eps_unit == "rms" else ""
    return f"{'L∞' if settings.norm == 'linf' else 'L2'} ε = {radius}{unit}"


def setup(record: Record) -> str:
    settings = record.settings
    tokens = "" if modality_of(settings).has_pixels else f" on {count(settings.max_length, 'token')} at most"
    examples = f"{'class-balanced ' * settings.balanced_test}{settings.split} example"
    best = "the best checkpoint of " if settings.checkpoint == "best" else ""
    return (
        f"Model {model_name(record)}{tokens}, {best}{count(settings.rounds, 'round')}, "
        f"{count(len(record.data.client_counts), 'client')}; {threat(record)}; "
        f"{count(len(record.evaluation.labels), examples)}."
    )


def degenerate(names: Iterable[str]) -> str:
    return (
        f"At chance or collapsed onto few classes: {', '.join(names)}. "
        "Such a model can score high under attack, since there is little to break."
    )


def credit_links(credit: Credit) -> tuple[tuple[str, str], ...]:
    """Only web addresses become links."""
    given = (("paper", credit.paper), ("code", credit.code))
    return tuple(
        (name, url) for name, url in given if url and url.lower().startswith(("https://", "http://"))
    )


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def size(bytes_: float) -> str:
    return f"{bytes_ / 1e6:,.1f} MB" if bytes_ >= 1e6 else f"{bytes_ / 1e3:.0f} kB"
