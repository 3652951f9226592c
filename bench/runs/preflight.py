"""What is checked, merged and announced before any job trains."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench._util.progress import Progress
from bench.core.examples import Source
from bench.core.modality import load_source
from bench.data.split import Split, make_split
from bench.errors import BenchError
from bench.records.record import Record
from bench.runs.examination import Examiner
from bench.runs.folders import Place
from bench.runs.plan import Job
from bench.runs.run import Run
from bench.settings import Role, Settings, keys_with

_CLASSES_SHOWN = 20
_NOT_FOR_LOADING = frozenset(Settings.model_fields) - keys_with(Role.LOADING)


@dataclass(frozen=True)
class Planned:
    """One record to make. Several may share a folder, and so a training."""

    job: Job
    place: Place
    signature: str
    log: Path
    record: Record | None
    """Set if an earlier command has done all of the work."""
    summary: str

    @property
    def folder(self) -> Path:
        return self.place.folder


class Loader:
    """Makes runs, and keeps the last data set for the next one."""

    def __init__(self, runs: Path, progress: Progress) -> None:
        self.runs = runs
        self.progress = progress
        self._examiner = Examiner()
        self._last: dict[str, Source] = {}

    def source(self, job: Job) -> Source:
        key = _source_key(job)
        if key not in self._last:
            self._last.clear()
            self._last[key] = load_source(job.settings)
        return self._last[key]

    def run(self, job: Job, *, wait: bool = False, place: Place | None = None) -> Run:
        split = make_split(self.source(job), job.settings, job.seed)
        return Run(job, self.runs, self.progress, split, wait=wait, examiner=self._examiner, place=place)


def preflight(jobs: Sequence[Job], loader: Loader, where: str) -> list[Planned]:
    """Checks every job's data and model, merges jobs that share a record, and prints the plan."""
    by_source: dict[str, list[int]] = {}
    for index, job in enumerate(jobs):
        by_source.setdefault(_source_key(job), []).append(index)
    planned: dict[int, Planned] = {}
    claims: dict[int, Callable[[], None]] = {}
    warnings: list[str] = []
    firsts: dict[Path, int] = {}
    missing: dict[str, list[str]] = {}
    for indices in by_source.values():
        tried: set[str] = set()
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
                run = loader.run(replace(job, attacks=tuple(dict.fromkeys((*job.attacks, *run.job.attacks)))))
            if run.store.folder.is_dir():
                run.claim()
            planned[first] = _describe(run)
            claims[first] = partial(run.place.claim, run.job, run.findings)
            if not planned[first].record:
                warnings += [f"{run.job.method}: {note}" for note in run.findings.warnings]
                for message in _missing_for_attacks(run, tried):
                    missing.setdefault(message, []).append(run.job.suite)
    if missing:
        raise _missing_data(missing, [job.suite for job in jobs])

    for claim in claims.values():
        claim()
    ordered = [planned[index] for index in sorted(planned)]
    if ordered:
        loader.progress.say(_plan_text(ordered, where))
    for note in warnings:
        loader.progress.warn(note)
    return ordered


def _source_key(job: Job) -> str:
    return json.dumps(job.settings.without(_NOT_FOR_LOADING))


def _describe(run: Run) -> Planned:
    job = run.job
    split = run.split
    summary = (
        f"{job.settings.model}, {job.settings.rounds} rounds, {len(split.train)} examples on "
        f"{len(split.clients)} clients; {', '.join(job.attacks)} on {len(split.test)} "
        f"{job.settings.split} examples"
    )
    lines = [summary, _classes(split), *(note for note in run.notes if note not in run.findings.warnings)]
    if run.place.reason:
        lines.append(run.place.reason)
    log = run.store.log(run.protocol)
    return Planned(job, run.place, run.signature, log, run.finished(), "\n    ".join(lines))


def _classes(split: Split) -> str:
    tested = split.test.labels.bincount(minlength=len(split.class_names)).tolist()
    counts = zip(split.class_names, split.train_counts, tested, strict=True)
    words = [f"{name!r:.40} {train}/{test}" for name, train, test in counts]
    if len(words) > _CLASSES_SHOWN:
        words[_CLASSES_SHOWN - 3 : -2] = ["…"]
    return f"{len(tested)} classes, with training/test examples: {', '.join(words)}"


def _missing_for_attacks(run: Run, tried: set[str]) -> Iterator[str]:
    for name, attack in run.attacks.items():
        if name not in tried:
            tried.add(name)
            try:
                attack.check_data(run.job.settings, run.split.class_names)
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
    trainings = len({each.folder for each in planned})
    finished = sum(bool(each.record) for each in planned)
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
