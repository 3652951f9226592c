"""Watching a real training for what its miniature could not show."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.plugins.fingerprint import Fingerprint
from bench.plugins.imports import modules_within
from bench.plugins.reading import watching_files
from bench.records.identity import changed_names
from bench.runs.examination import Findings, shared_variable
from bench.runs.folders import Place
from bench.training.miniature import Miniature


class Watcher:
    """Notes the files that it reads, and refuses a variable that it changes and depends on."""

    def __init__(self, place: Place, findings: Findings, miniature: Miniature, read: set[Path]) -> None:
        """`read` is shared by the command's runs of this defence, as a later one may find a file in a cache."""
        self._place = place
        self._findings = findings
        self._miniature = miniature
        self._read = read
        self._written: set[Path] = set()
        self._defence = miniature.make_defence()
        self._at_the_start = Fingerprint(type(self._defence))
        self._changed = ""

    @contextmanager
    def watching(self, round_number: int = 0) -> Iterator[None]:
        """Around a round, or anything else that calls the defence. A round is saved only after this."""
        self._findings.check_files()
        loaded = set(sys.modules)
        with watching_files() as watch:
            yield
        self._findings.check_files()
        self._read |= watch.read - self._findings.stamps.keys()
        self._written |= watch.written
        if self._at_the_start.is_indirect:
            self._read |= modules_within(self._at_the_start.folders, loaded)
        self._place.note_inputs(self._read - self._written, self._written)
        if round_number and self._at_the_start.parts:
            self._check_variables(round_number)

    def _check_variables(self, round_number: int) -> None:
        now = Fingerprint(type(self._defence))
        changed = changed_names(self._at_the_start.parts, now.parts)
        behaviour = self._findings.identity.behaviour
        # A log changes in every round, and a check costs a miniature, so checks of the same names grow rarer.
        is_due = changed != self._changed or round_number.bit_count() == 1
        is_due |= round_number == self._miniature.settings.rounds
        self._changed = changed
        if changed and behaviour and is_due:
            try:
                if not self._miniature.run().matches(behaviour):
                    raise shared_variable(self._defence.name, changed)
            finally:
                now.undo.restore()
