"""Reaching Dask workers: those of a running scheduler, or new ones on this machine."""

import logging
import os
import re
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import Any

import dask.config
import torch
from distributed import Client, Nanny, Scheduler, Security, SpecCluster

from bench.errors import BenchError
from bench.progress import Progress
from bench.runs.environment import device_name
from bench.runs.plan import default_profile

# Always named, since without a host Dask picks an interface that other machines can reach.
_LOOPBACK = "127.0.0.1"
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:]+\]):(?P<port>\d{1,5})")
_CONNECT_SECONDS = 10
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LOCAL_CONFIG = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Tasks are long, so none should queue behind another on a worker.
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.scheduler.work-stealing-interval": "100ms",
    "distributed.deploy.lost-worker-timeout": "10 minutes",
    "distributed.worker.daemon": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}


@dataclass
class RemoteCluster:
    address: str
    progress: Progress

    def __post_init__(self) -> None:
        match = _ADDRESS.fullmatch(self.address)
        if not match or not 0 < int(match["port"]) < 2**16:
            raise BenchError(f"--cluster takes an address such as tcp://HOST:8786, but got '{self.address}'.")
        if dask.config.get("distributed.comm.require-encryption") and not self.address.startswith("tls://"):
            raise BenchError(f"Dask is set to require encryption, so write '{self.address}' with tls://.")

    @property
    def where(self) -> str:
        return f"the cluster at {self.address}"

    def default_profile(self) -> str:
        """The workers' hardware decides, since a login node seldom has a GPU."""
        with self.connect() as client:
            if not client.nthreads():
                self.progress.say("Waiting for a worker, whose hardware decides the default profile.")
            while not (profiles := set(client.run(default_profile).values())):
                client.wait_for_workers(1)
        if len(profiles) > 1:
            raise BenchError("Only some of the cluster's workers have a GPU. Give --profile.")
        return str(profiles.pop())

    @contextmanager
    def connect(self) -> Iterator[Client]:
        try:
            client = Client(self.address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, RuntimeError, TypeError) as error:  # The last two are how missing TLS keys show.
            raise BenchError(f"Cannot reach a Dask scheduler at {self.address}: {error}") from error
        with _client_silenced(), client:
            yield client


@dataclass
class LocalWorkers:
    count: int

    @property
    def where(self) -> str:
        return f"{self.count} workers, {device_name()}"

    def default_profile(self) -> str:
        return default_profile()

    @contextmanager
    def connect(self) -> Iterator[Client]:
        """The cluster has a one-off TLS key, or any user of this machine could run code through its port."""
        security = Security.temporary()
        server = {
            "host": _LOOPBACK,
            "port": 0,
            "protocol": "tls",
            "security": security,
            "dashboard": False,
            "dashboard_address": f"{_LOOPBACK}:0",  # Dask opens an HTTP port even with nothing to serve.
        }
        worker = {**server, "nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
        workers = {
            index: {"cls": Nanny, "options": {**worker, "env": variables}}
            for index, variables in enumerate(gpu_variables(self.count, torch.cuda.device_count()))
        }
        with ExitStack() as stack:
            stack.enter_context(_environment_kept())
            stack.enter_context(dask.config.set({**_LOCAL_CONFIG, **self._thread_config()}))
            with _interrupts_blocked():
                cluster = SpecCluster(
                    workers,
                    {"cls": Scheduler, "options": server},
                    security=security,
                    silence_logs=logging.CRITICAL,
                )
                stack.enter_context(cluster)
                client = stack.enter_context(Client(cluster, set_as_default=False))
            yield client

    def _thread_config(self) -> dict[str, Any]:
        """Workers share the cores, unless OMP_NUM_THREADS says how many each one has.

        This replaces Dask's variables, among them a malloc setting that slows torch down.
        """
        threads = os.environ.get("OMP_NUM_THREADS") or max(1, torch.get_num_threads() // self.count)
        return {"distributed.nanny.pre-spawn-environ": dict.fromkeys(_THREAD_VARIABLES, threads)}


def gpu_variables(workers: int, gpus: int) -> list[dict[str, str]]:
    """Deals the visible GPUs to the workers in turn."""
    if not gpus:
        return [{} for _ in range(workers)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = visible.split(",") if visible else [str(index) for index in range(gpus)]
    return [{"CUDA_VISIBLE_DEVICES": cards[index % gpus].strip()} for index in range(workers)]


@contextmanager
def _client_silenced() -> Iterator[None]:
    """Dask logs a traceback for a lost scheduler, which the command reports in one line of its own."""
    logger = logging.getLogger("distributed.client")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _environment_kept() -> Iterator[None]:
    """Dask sets its workers' variables in the process that starts them."""
    before = set(os.environ)
    try:
        yield
    finally:
        for name in {*_THREAD_VARIABLES, "PYTHONHASHSEED"} - before:
            os.environ.pop(name, None)


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Threads and processes started in here never see Ctrl-C, so that only this one answers it."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # Starting it later would unblock the signal.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
