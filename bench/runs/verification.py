"""What `bench verify` checks for one record, and what it says. Only a replay imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError
from bench.records.record import Record, load_record
from bench.records.submission import LEADERBOARDS, departures, inconsistencies, missing_attacks
from bench.records.weights import download_weights, entry_folder, find_weights, has_stored_weights, is_run

_RECORD_ONLY = "the record is consistent, and its verdicts were not checked"


@dataclass(frozen=True)
class Verifier:
    """The options of `bench verify`."""

    checkpoint: Path | None
    download: bool
    sample: int
    seed: int
    plugins: Sequence[Path]

    def verify(self, path: Path, *, named: bool) -> list[str]:
        """A summary, then a line for each check. A contradiction raises a BenchError.

        An entry is attacked again from the weights beside it only if it was `named`, and not found in a
        folder, so that checking a whole leaderboard stays quick.
        """
        record = load_record(path)
        checks = _check_record(record, path)
        stored = has_stored_weights(path)
        if stored:
            find_weights(record, entry_folder(path))
            checks.append("The weights beside it have its hash.")

        if self.checkpoint:
            return self._replay(record, self.checkpoint, checks)
        if is_run(path.parent):
            return self._replay(record, path.parent, checks)
        if stored and named:
            return self._replay_if_possible(record, entry_folder(path), checks)
        if stored:
            advice = f"To check its verdicts, run: bench verify {path}"
        elif record.weights_url and self.download:
            return self._replay(record, download_weights(record), checks)
        elif record.weights_url:
            advice = "Its weights are at a URL. Checking its verdicts needs --download or --checkpoint."
        else:
            advice = "It has no weights. Checking its verdicts needs --checkpoint."
        return [_RECORD_ONLY, *checks, advice]

    def _replay_if_possible(self, record: Record, weights: Path, checks: list[str]) -> list[str]:
        """Nobody asked for these weights to be used, so a machine without the data is no fault of the entry."""
        from bench.runs.replay import UnavailableError

        try:
            return self._replay(record, weights, checks)
        except UnavailableError as error:
            return [_RECORD_ONLY, *checks, f"Its verdicts cannot be checked on this machine. {error}"]

    def _replay(self, record: Record, weights: Path, checks: list[str]) -> list[str]:
        from bench._util.progress import Progress
        from bench.runs.replay import replay

        replayed = replay(record, weights, self.sample, self.seed, self.plugins, Progress(True))
        summary = "verified"
        if replayed.skipped:
            summary = f"partly verified, without {', '.join(replayed.skipped)}"
        return [summary, *checks, *replayed.checks]


def _check_record(record: Record, path: Path) -> list[str]:
    if problems := inconsistencies(record):
        raise BenchError(f"{'; '.join(problems)}.")
    checks = ["Its numbers follow from its verdicts."]
    if not (problems := departures(record)):
        checks.append(f"It follows the protocol of {record.suite}, profile {record.profile}.")
    elif path.resolve().parent.parent.name == LEADERBOARDS:
        raise BenchError(f"{'; '.join(problems)}.")
    else:
        checks.append(f"It could not be submitted: {'; '.join(problems)}.")
    if missing := missing_attacks(record):
        checks.append(
            f"It is incomplete, and so not ranked: it lacks {', '.join(missing)}. "
            f"To complete it, run: bench attack {path}"
        )
    return checks
