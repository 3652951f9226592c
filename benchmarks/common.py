"""Trained models, real data and measurement, shared by the image benchmarks."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from bench import Classifier, Examples
from bench._util.files import cache_folder
from bench.runs.environment import device_name
from bench.runs.plan import plan
from bench.runs.run import Run

T = TypeVar("T")


def trained(suite: str, method: str, profile: str = "small", **settings: Any) -> tuple[Classifier, Examples]:
    """A model and its test examples. It is trained on first use, and kept in the cache folder."""
    (job,) = plan(suite, profile, methods=[method], overrides=settings)
    run = Run(job, cache_folder() / "benchmark-runs")
    run.store.folder.mkdir(parents=True, exist_ok=True)
    run.train()
    model = run.build_model()
    model.load(run.store.checkpoint)
    return model.eval(), run.split.test


def timed(work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def footer() -> str:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return f"{device_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}; peak memory {peak:.1f} GB"
