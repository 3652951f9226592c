"""Fails unless this environment holds each library at its lower bound. The arguments name extras.

A resolver passes over a release that conflicts with another bound, which would leave that bound untested.
"""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import Specifier


def is_at_its_bound(requirement: Requirement) -> bool:
    """A bound of 1.11 is met by any 1.11.x, since the first of them may have been withdrawn."""
    for specifier in requirement.specifier:
        if specifier.operator in (">=", "=="):
            return version(requirement.name) in Specifier(f"=={specifier.version}.*")
    return False


def main() -> None:
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = list(project["dependencies"])
    for extra in sys.argv[1:]:
        lines += project["optional-dependencies"][extra]
    untested = [each for each in map(Requirement, lines) if not is_at_its_bound(each)]
    for each in untested:
        print(f"pyproject.toml asks for {each}, but the lowest that installs is {version(each.name)}.")
    sys.exit(1 if untested else 0)


if __name__ == "__main__":
    main()
