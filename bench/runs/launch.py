"""What `bench run` does with its options, for the command line and for Python alike."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from bench.errors import BenchError, missing_extra
from bench.progress import Progress
from bench.registry import Plugin
from bench.runs.curves import require_tensorboard
from bench.runs.execute import execute
from bench.runs.outcome import Outcome
from bench.runs.plan import Job, default_profile, plan

MAX_WORKERS = 256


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
    """Runs a suite or a table. One worker means this process, and None one worker for each GPU."""
    progress = progress or Progress()
    if suite is None and table is None:
        raise BenchError("Give --suite NAME or --table NAME; `bench list` names them.")
    if tensorboard:
        require_tensorboard()
    workers = _local_workers(workers, cluster, progress)

    def jobs_for(default: str) -> list[Job]:
        if profile is None and default == "small":
            progress.say(
                "No accelerator was found, so the profile is `small`: a lighter model than the paper's."
            )
        options: dict[str, Any] = {
            "methods": methods,
            "seeds": seeds,
            "attacks": attacks,
            "overrides": overrides,
            "plugins": plugins,
        }
        if table is None:
            return plan(suite or "", default, **options)
        from bench.runs.cells import plan_table

        return plan_table(table, default, suite=suite, **options)

    if cluster is None and workers == 1:
        return execute(jobs_for(profile or default_profile()), runs, progress, tensorboard=tensorboard)
    from bench.runs.cluster import LocalWorkers, RemoteCluster
    from bench.runs.dispatch import dispatch

    pool = LocalWorkers(workers) if cluster is None else RemoteCluster(cluster, progress)
    return dispatch(
        jobs_for(profile or pool.default_profile()), runs, progress, pool, tensorboard=tensorboard
    )


def _local_workers(workers: int | None, cluster: str | None, progress: Progress) -> int:
    has_dask = bool(find_spec("distributed"))
    can_start = has_dask and bool(find_spec("cryptography"))
    if cluster is not None:
        if workers not in (None, 1):
            raise BenchError("Give --workers or --cluster, not both.")
        if not has_dask:
            raise missing_extra("--cluster", "cluster")
        return 1
    if workers is None:
        workers = max(1, torch.cuda.device_count())
        if workers > 1 and not can_start:
            progress.say(str(missing_extra(f"One GPU will be used. Using all {workers}", "cluster")))
            return 1
    if not 1 <= workers <= MAX_WORKERS:
        raise BenchError(f"--workers must be between 1 and {MAX_WORKERS}, but is {workers}.")
    if workers > 1 and not can_start:
        raise missing_extra("--workers", "cluster")
    return workers
