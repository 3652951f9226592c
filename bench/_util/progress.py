"""Progress and messages, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

_LOG_EVERY_SECONDS = 30


def _console(quiet: bool = False) -> Console:
    return Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)


class Progress:
    """Shows nothing unless `visible`. Away from a terminal, a bar is a line every half minute."""

    def __init__(self, visible: bool = False) -> None:
        self.console = _console(quiet=not visible)
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("left"),
            bars.TimeRemainingColumn(),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=24 * 3600,
            disable=not (visible and self.console.is_terminal),
        )
        self._warned: set[str] = set()

    def say(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    def warn(self, message: str) -> None:
        """Shown even when nothing else is, and only once."""
        if message not in self._warned:
            self._warned.add(message)
            console = _console() if self.console.quiet else self.console
            console.print(f"Warning: {message}", soft_wrap=True)

    @contextmanager
    def task(self, description: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
        """Yields a function that advances the bar."""
        if not self._bars.tasks and not self._bars.disable:
            self._bars.start()
        task = self._bars.add_task(description, total=total, completed=completed)
        done = completed
        started = logged = time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, logged
            done += amount
            self._bars.advance(task, amount)
            if self._bars.disable and done > completed and time.monotonic() - logged > _LOG_EVERY_SECONDS:
                logged = time.monotonic()
                left = timedelta(seconds=round((logged - started) * (total - done) / (done - completed)))
                self.say(f"  {description}: {done}/{total}, {left} left")

        try:
            yield advance
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks and not self._bars.disable:
                self._bars.stop()
