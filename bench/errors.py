"""Errors that a user can act on."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


class BenchError(Exception):
    """Bad input or a failed run. The message names the cause, and the command line prints it alone."""


def unknown(kind: str, name: str, known: Iterable[str]) -> BenchError:
    choices = sorted(known)
    lowered = {choice.lower(): choice for choice in choices}
    close = [lowered[match] for match in get_close_matches(name.lower(), lowered, n=1)]
    hint = f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices) or 'none'}."
    return BenchError(f"Unknown {kind} '{name}'. {hint}")


def invalid(subject: str, error: ValidationError) -> BenchError:
    problems = []
    for problem in error.errors()[:5]:
        key = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        if not key:
            problems.append(reason)
        elif problem["type"] == "missing":
            problems.append(f"{key} is missing")
        else:
            problems.append(f"{key} = {problem['input']!r:.60}: {reason}")
    return BenchError(f"{subject}: {'; '.join(problems)}")


def missing_extra(what: str, extra: str) -> BenchError:
    return BenchError(
        f"{what} needs the [{extra}] extra. In the fedrobustbench checkout, run: pip install '.[{extra}]'"
    )
