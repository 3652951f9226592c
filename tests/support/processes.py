"""Commands, schedulers and workers as real processes, forked from one that has done the slow imports."""

import asyncio
import multiprocessing
import os
import resource
import runpy
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from bench.records.record import load_record, record_paths

HERE = Path(__file__).parent
GUARD = HERE / "loopback"
ROUNDS, SHARDS = 4, 4
SETTINGS = {
    "rounds": ROUNDS,
    "clients": 3,
    "batch_size": 32,
    "train_steps": 1,
    "test_size": 30 * SHARDS,
    "shard_size": 30,
    "track_every": 2,
    "track_attack": "fgsm",
}
QUICK = ["run", "--suite", "digits-lt", "--profile", "small"]
QUICK += [word for key, value in SETTINGS.items() for word in ("--set", f"{key}={value}")]
PLUGIN = ["--plugin", str(HERE / "watched" / "watched.py")]
WATCHED = [*QUICK, *PLUGIN, "--method", "watched", "--attack", "noise", "--attack", "pgd-2"]
SERVER = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("bench.cli", "bench.report.rendering", "bench.runs.launch", "bench.runs.on_dask"),
        *("bench.trainers.fedcart", "bench.attacks.autoattack", "sklearn.datasets", "torch._dynamo"),
    ]
)
STEPS = ROUNDS + SHARDS
IN_TRAINING, IN_EVALUATION = 3, ROUNDS + 3
SEEDS = ["--seed", "0", "--seed", "1", "--seed", "2"]
CLUSTERED = pytest.mark.parametrize("on_cluster", [False, True], ids=["alone", "cluster"])


def numbers(runs):
    """All that the records under `runs` say, but for clocks."""
    found = {}
    for path in record_paths(Path(runs)):
        record = load_record(path).model_dump(mode="json", exclude={"created"})
        for timed in (*record["history"], *record["evaluation"]["attacks"].values()):
            del timed["seconds"]
        found[str(path.relative_to(runs))] = record
    return found


def journal(folder):
    """The steps that the watched plug-in has begun, each with its process."""
    path = folder / "journal"
    lines = path.read_text().splitlines() if path.exists() else []
    return [(name, int(pid)) for name, pid in map(str.split, lines)]


def steps(folder):
    return [name for name, _ in journal(folder)]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Process:
    def __init__(self, folder, name, target, *arguments):
        self._log = folder / f"{name}.log"
        self._log.touch()
        self._process = _context.Process(target=_main, args=(folder, self._log, target, arguments))
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self._log.read_text()

    @property
    def alive(self):
        return self._process.is_alive()

    def wait(self, seconds=180):
        self._process.join(seconds)
        return self._process.exitcode

    def succeeds(self):
        assert self.wait() == 0, self.output
        return self.output

    def kill(self):
        self._process.kill()
        return self.wait()


class Processes:
    """Starts processes in one folder, and ends those that are left."""

    def __init__(self, folder):
        self.folder, self._started = folder, []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._started:
            process.kill()
        assert not [each.output for each in self._started if "Left loopback" in each.output]

    def bench(self, *arguments, file_limit=None, cores=None):
        """With `cores`, the command sees so many, and takes every run to be long enough for workers."""
        return self._start(_bench, [str(each) for each in arguments], file_limit, cores)

    def scheduler(self):
        """The process and its address."""
        process = self._start(_scheduler)
        return process, self._address(process)

    def worker(self, address, threads=1):
        process = self._start(_worker, address, threads)
        self._address(process)
        return process

    def _address(self, process):
        def announced():
            assert process.alive, process.output
            return [line for line in process.output.splitlines() if line.startswith("tcp://")]

        return until(announced)[0]

    def _start(self, target, *arguments):
        name = f"{target.__name__.lstrip('_')}-{len(self._started)}"
        self._started.append(Process(self.folder, name, target, *arguments))
        return self._started[-1]


def _main(folder, log, target, arguments):
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.setsid()
    multiprocessing.set_start_method(None, force=True)  # As in a command that a shell has started.
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    runpy.run_path(str(GUARD / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = str(GUARD)
    target(*arguments)


def _bench(arguments, file_limit, cores):
    import torch

    from bench.cli.app import main
    from bench.runs import cores as choosing

    if cores:
        os.environ["OMP_NUM_THREADS"] = str(cores)
        torch.get_num_threads = choosing._allowed_cores = lambda: cores
        choosing._memory = lambda: (64 << 30, 64 << 30)
        choosing._SECONDS_WORTH_WORKERS = 1e-9
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.argv = ["bench", *arguments]
    main()


def _scheduler():
    from distributed import Scheduler

    asyncio.run(_serve(lambda: Scheduler(**SERVER)))


def _worker(address, threads):
    from distributed import Worker

    scratch = Path(f"worker-{os.getpid()}").absolute()
    options = {"nthreads": threads, "memory_limit": 0, "local_directory": str(scratch), **SERVER}
    asyncio.run(_serve(lambda: Worker(address, **options)))


async def _serve(make):
    async with make() as server:
        print(server.address, flush=True)
        await server.finished()


def cluster(processes, workers=2, threads=1):
    """The option that names a new cluster, and its workers."""
    _, address = processes.scheduler()
    return ["--cluster", address], [processes.worker(address, threads) for _ in range(workers)]


@contextmanager
def held(folder, step):
    """Stops the watched plug-in at its `step`th round or shard. Yields a function that waits for it."""
    (folder / f"hold-{step}").touch()
    try:
        yield lambda count=step: until(lambda: len(journal(folder)) >= count)
    finally:
        (folder / f"hold-{step}").unlink()


def leftovers(runs):
    patterns = ("*.partial", "shards/*", "*.log")
    return [path for pattern in patterns for path in runs.rglob(pattern)]
