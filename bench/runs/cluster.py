"""Reaching Dask workers: those of a running scheduler, or new ones on this machine."""

import asyncio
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
from distributed.core import Status

from bench._util.progress import Progress
from bench.errors import BenchError
from bench.runs.environment import device_name
from bench.runs.gpus import usable_gpus, why_no_gpu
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
    # A suspended command or a sleeping laptop has not lost its workers.
    "distributed.scheduler.worker-ttl": None,
    "distributed.worker.daemon": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}


class CannotStartError(BenchError):
    """No worker has been given any work."""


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
            if profiles == {"small"}:
                for reason in sorted(set(client.run(why_no_gpu).values())):
                    self.progress.say(f"On the workers: {reason}")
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
    threads: int | None = None
    """Of each worker. By default OMP_NUM_THREADS, or else an equal share of the cores."""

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
        spawning = asyncio.Lock()
        workers = {
            index: {"cls": _Nanny, "options": {**worker, "env": variables, "spawning": spawning}}
            for index, variables in enumerate(gpu_variables(self.count, usable_gpus()))
        }
        with ExitStack() as stack:
            stack.enter_context(dask.config.set({**_LOCAL_CONFIG, **self._thread_config()}))
            with _interrupts_blocked(), _failure_to_start_named():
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
        """This replaces Dask's variables, among them a malloc setting that slows torch down."""
        equal_share = max(1, torch.get_num_threads() // self.count)
        threads = self.threads or os.environ.get("OMP_NUM_THREADS") or equal_share
        return {"distributed.nanny.pre-spawn-environ": dict.fromkeys(_THREAD_VARIABLES, threads)}


class _Nanny(Nanny):
    """Starts its worker with `env` already set.

    Dask would set it only after the worker has imported the user's script, which may have started CUDA.
    """

    def __init__(self, *arguments: Any, spawning: asyncio.Lock, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._spawning = spawning

    async def instantiate(self) -> Status:
        # A new process inherits this one's variables, so only one nanny at a time may set them.
        async with self._spawning:
            with _environment_kept():
                os.environ.update(self.env)
                starting = asyncio.ensure_future(super().instantiate())
                while self.pid is None and not starting.done():
                    await asyncio.sleep(0.01)
        return await starting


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
def _failure_to_start_named() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise CannotStartError(f"Cannot start workers on this machine: {error}") from error


@contextmanager
def _environment_kept() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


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
