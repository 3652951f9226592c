"""What is checked, merged and announced before any job trains."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench._util.progress import Progress
from bench.core.attack import PairedAttack
from bench.core.examples import Source
from bench.data.split import make_split
from bench.errors import BenchError
from bench.records.record import Record
from bench.runs.plan import Job
from bench.runs.run import Run
from bench.runs.sources import load_source
from bench.settings import EVALUATION_ONLY, INCIDENTAL, TUNABLE

# The settings that act only once the data is loaded. A key missing here costs time, never correctness.
_AFTER_LOADING = TUNABLE | INCIDENTAL | EVALUATION_ONLY | {
    *("rho", "head_size", "class_order", "train_size", "split", "hold_out", "balanced_test"),
    *("clients", "partition", "beta", "min_client_size", "participation"),
    *("model", "lora_rank", "lora_alpha", "precision", "rounds", "local_epochs", "augment"),
    *("train_steps", "train_step_size", "norm", "eps", "eps_unit"),
}  # fmt: skip


@dataclass(frozen=True)
class Planned:
    """One record to make. Several may share a folder, and so a training."""

    job: Job
    folder: Path
    identity: str
    log: Path
    record: Record | None
    """Set if an earlier command has done all of the work."""
    summary: str


class Loader:
    """Makes runs, and keeps the last data set for the next one."""

    def __init__(self, runs: Path, progress: Progress) -> None:
        self.runs, self.progress = runs, progress
        self._last: dict[str, Source] = {}

    def source(self, job: Job) -> Source:
        key = _source_key(job)
        if key not in self._last:
            self._last.clear()
            self._last[key] = load_source(job.settings)
        return self._last[key]

    def run(self, job: Job, *, wait: bool = False) -> Run:
        split = make_split(self.source(job), job.settings, job.seed)
        return Run(job, self.runs, self.progress, split, wait=wait)


def preflight(jobs: Sequence[Job], loader: Loader, where: str) -> list[Planned]:
    """Checks every job's data and model, merges jobs that share a record, and prints the plan."""
    by_source: dict[str, list[int]] = {}
    for index, job in enumerate(jobs):
        by_source.setdefault(_source_key(job), []).append(index)
    planned: dict[int, Planned] = {}
    firsts: dict[Path, int] = {}
    missing: dict[str, list[str]] = {}
    for indices in by_source.values():
        paired: set[str] = set()
        try:
            loader.source(jobs[indices[0]])
        except BenchError as error:
            missing.setdefault(str(error), []).extend(jobs[index].suite for index in indices)
            continue
        for index in indices:
            run = loader.run(jobs[index])
            first = firsts.setdefault(run.store.record_path(run.protocol), index)
            if first != index:
                job = planned[first].job
                attacks = tuple(dict.fromkeys((*job.attacks, *run.job.attacks)))
                run = Run(replace(job, attacks=attacks), loader.runs, loader.progress, run.split)
            planned[first] = _describe(run)
            if not planned[first].record:
                for message in _paired_problems(run, paired):
                    missing.setdefault(message, []).append(run.job.suite)
    if missing:
        raise _missing_data(missing, [job.suite for job in jobs])
    ordered = [planned[index] for index in sorted(planned)]
    try:
        for each in ordered:
            each.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BenchError(f"Cannot create {error.filename}: {error.strerror}.") from error
    if ordered:
        loader.progress.say(_plan_text(ordered, where))
    return ordered


def _source_key(job: Job) -> str:
    return json.dumps(job.settings.without(_AFTER_LOADING))


def _describe(run: Run) -> Planned:
    job, split = run.job, run.split
    summary = (
        f"{job.settings.model}, {job.settings.rounds} rounds, {len(split.train)} examples on "
        f"{len(split.clients)} clients; {', '.join(job.attacks)} on {len(split.test)} "
        f"{job.settings.split} examples"
    )
    summary = "\n    ".join([summary, *run.notes])
    return Planned(job, run.store.folder, run.identity, run.store.log(run.protocol), run.finished(), summary)


def _paired_problems(run: Run, tried: set[str]) -> Iterator[str]:
    """Loads the fixed test sets that some attacks bring, so that a missing one shows before training."""
    for name, attack in run.attacks.items():
        if isinstance(attack, PairedAttack) and name not in tried:
            tried.add(name)
            try:
                attack.load(run.job.settings, run.split.class_names)
            except BenchError as error:
                yield str(error)


def _missing_data(missing: dict[str, list[str]], suites: list[str]) -> BenchError:
    loaded = [suite for suite in suites if not any(suite in each for each in missing.values())]
    if len(missing) == 1 and not loaded:
        return BenchError(*missing)
    lines = [f"  {', '.join(dict.fromkeys(names))}: {message}" for message, names in missing.items()]
    if loaded:
        options = " or ".join(f"--suite {suite}" for suite in dict.fromkeys(loaded))
        lines.append(f"To run only the cells whose data is here, add {options}.")
    return BenchError("\n".join(["Nothing was started, because data cannot be loaded.", *lines]))


def _plan_text(planned: list[Planned], where: str) -> str:
    trainings, finished = len({each.folder for each in planned}), sum(bool(each.record) for each in planned)
    head = f"Plan: {len(planned)} run{'s' * (len(planned) > 1)}"
    if trainings < len(planned):
        head += f" from {trainings} training{'s' * (trainings > 1)}"
    if finished:
        head += f" ({finished} finished already)"
    lines = [
        f"  {each.job.title}: {'finished' if each.record else each.summary}\n    in {each.folder}"
        for each in planned
    ]
    return "\n".join([f"{head}, profile {planned[0].job.profile}, on {where}", *lines])
