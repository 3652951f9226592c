"""What `bench run` does with its options, for the command line and for Python alike."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench._util.progress import Progress
from bench._util.threads import threads_set
from bench.errors import BenchError
from bench.plugins.registry import Plugin
from bench.plugins.versions import begin_command
from bench.runs.cores import MAX_WORKERS, Layout, choose_layout
from bench.runs.curves import require_tensorboard
from bench.runs.environment import device_name
from bench.runs.gpus import usable_gpus, why_no_gpu
from bench.runs.outcome import Outcome
from bench.runs.plan import Job, default_profile, plan
from bench.runs.preflight import Loader, preflight
from bench.runs.scheduler import Here


def launch(
    *,
    suite: str | None = None,
    table: str | None = None,
    profile: str | None = None,
    methods: Sequence[str] = (),
    attacks: Sequence[str] = (),
    seeds: Sequence[int] = (),
    overrides: Mapping[str, Any] | None = None,
    plugins: Sequence[Plugin] = (),
    runs: Path = Path("runs"),
    workers: int | None = 1,
    cluster: str | None = None,
    tensorboard: bool = False,
    progress: Progress | None = None,
) -> Outcome:
    """Runs a suite or a table. One worker means this process, and None one for each GPU or core."""
    begin_command()
    progress = progress or Progress()
    if suite is None and table is None:
        raise BenchError("Give --suite NAME or --table NAME; `bench list` names them.")
    if tensorboard:
        require_tensorboard()
    _check_workers(workers, cluster)
    if cluster is None and profile in (None, "paper") and not torch.cuda.is_available():
        progress.say(why_no_gpu())

    def jobs_for(default: str) -> list[Job]:
        if profile is None and default == "small":
            progress.say("Without a GPU, the profile is `small`: a lighter model than the paper's.")
        if table is None:
            planner = partial(plan, suite or "", default)
        else:
            from bench.runs.cells import plan_table

            planner = partial(plan_table, table, default, suite=suite)
        return planner(methods=methods, seeds=seeds, attacks=attacks, overrides=overrides, plugins=plugins)

    if cluster is None and workers is None:
        workers = usable_gpus() or None
    if cluster is None and workers in (None, 1):
        jobs = jobs_for(profile or default_profile())
        return execute(jobs, runs, progress, tensorboard=tensorboard, use_cores=workers is None)
    from bench.runs.cluster import LocalWorkers, RemoteCluster
    from bench.runs.on_dask import OnDask

    pool = LocalWorkers(workers or 1) if cluster is None else RemoteCluster(cluster, progress)
    jobs = jobs_for(profile or pool.default_profile())
    planned = preflight(jobs, Loader(runs, progress), pool.where)
    return OnDask(planned, runs, progress, tensorboard).run_on(pool)


def _check_workers(workers: int | None, cluster: str | None) -> None:
    if cluster is not None and workers not in (None, 1):
        raise BenchError("Give --workers or --cluster, not both.")
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise BenchError(f"--workers must be between 1 and {MAX_WORKERS}, but is {workers}.")


def execute(
    jobs: Sequence[Job], runs: Path, progress: Progress, *, tensorboard: bool = False, use_cores: bool = False
) -> Outcome:
    """In this process or, with `use_cores`, on workers if they repay their start."""
    loader = Loader(runs, progress)
    planned = preflight(jobs, loader, device_name())
    layout = choose_layout(planned, loader) if use_cores else Layout(1, torch.get_num_threads())
    if layout.workers > 1:
        from bench.runs.cluster import CannotStartError, LocalWorkers
        from bench.runs.on_dask import OnDask

        progress.say(
            f"Starting {layout.workers} workers of {layout.threads} thread{'s' * (layout.threads > 1)} each."
        )
        pool = LocalWorkers(layout.workers, layout.threads)
        try:
            return OnDask(planned, runs, progress, tensorboard).run_on(pool)
        except CannotStartError as error:
            progress.warn(f"{error}\nThe runs take turns in this process.")
    with threads_set(layout.threads):
        return Here(planned, loader, tensorboard).run()
