"""How a command without --workers uses the CPU. Small image models gain little from a second thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch

from bench.core.attack import AnyAttack
from bench.core.examples import Source
from bench.core.modality import modality_of
from bench.evaluation.evaluator import shard_range
from bench.runs.preflight import Loader, Planned
from bench.runs.run import Run

MAX_WORKERS = 256

# Rough costs, from the `light` network on one core. They only have to tell seconds from minutes.
_SECONDS_PER_PIXEL = 5e-8
_FEWEST_PIXELS = 128  # A smaller image is no cheaper.
_PASSES_OF_A_GRADIENT_ATTACK = 20
_PASSES_OF_ANOTHER_ATTACK = 1000
_SECONDS_WORTH_WORKERS = 30

# Generous, since a worker that runs out of memory costs more than an idle core.
_BYTES_FOR_LIBRARIES_AND_WEIGHTS = 3 << 29
_BYTES_PER_PIXEL_OF_A_BATCH = 4096
_SHARE_OF_MEMORY = 0.75


@dataclass(frozen=True)
class Layout:
    workers: int
    """One means the command's own process."""
    threads: int


@dataclass(frozen=True)
class _Cost:
    seconds: float
    seconds_left: float
    shards: int
    memory: int


def choose_layout(planned: Sequence[Planned], loader: Loader) -> Layout:
    """A worker for each core. If there are fewer trainings, or memory for fewer, they share the spare cores.

    Sums round differently with another number of threads, so that number follows from the whole command.
    What is left to do decides only how many workers start, and a resumed command ends on the same numbers.
    """
    alone = Layout(1, torch.get_num_threads())
    trainings = len({each.folder for each in planned})
    jobs = [each.job for each in planned]
    unfinished = [index for index, each in enumerate(planned) if not each.record]
    if not unfinished or min(trainings, alone.threads) < 2:
        return alone
    if any(not modality_of(job.settings).cheap_passes or job.profile == "smoke" for job in jobs):
        return alone

    costs = {}
    # In this order, each data set is loaded once.
    for index in sorted(range(len(jobs)), key=lambda index: jobs[index].settings.data):
        costs[index] = _cost_of(loader.run(jobs[index]), loader.source(jobs[index]))
    if sum(cost.seconds for cost in costs.values()) < _SECONDS_WORTH_WORKERS:
        return alone
    cores = min(alone.threads, _allowed_cores())
    total_memory, free_memory = _memory()
    memory_each = max(cost.memory for cost in costs.values())
    places = min(cores, trainings, int(_SHARE_OF_MEMORY * total_memory / memory_each), MAX_WORKERS)
    if places < 2:
        return alone

    left = [costs[index] for index in unfinished]
    workers = min(places, sum(cost.shards for cost in left), free_memory // memory_each)
    if sum(cost.seconds_left for cost in left) < _SECONDS_WORTH_WORKERS:
        workers = 1
    return Layout(max(workers, 1), cores // places)


def _cost_of(run: Run, source: Source) -> _Cost:
    settings = run.job.settings
    split = run.split
    pixels = prod(split.train.inputs.shape[1:])
    seconds_per_pass = _SECONDS_PER_PIXEL * max(pixels, _FEWEST_PIXELS)
    epochs = settings.rounds * settings.local_epochs * settings.participation
    training = seconds_per_pass * len(split.train) * epochs * (settings.train_steps + 1)

    def evaluation(attacks: dict[str, AnyAttack]) -> float:
        return seconds_per_pass * len(split.test) * sum(map(_passes_of, attacks.values()))

    seconds = training + evaluation(run.attacks)
    trained = run.store.load_trained()
    seconds_left = evaluation(run.outstanding(trained)) if trained else seconds
    shards = len(shard_range(len(split.test), settings))

    data = sum(part.inputs.nbytes for part in (source.train, source.test, split.train, split.test) if part)
    batch = _BYTES_PER_PIXEL_OF_A_BATCH * pixels * min(settings.batch_size, len(split.train))
    return _Cost(seconds, seconds_left, shards, _BYTES_FOR_LIBRARIES_AND_WEIGHTS + data + batch)


def _passes_of(attack: AnyAttack) -> int:
    if attack.gradients_only or attack.single_step:
        return _PASSES_OF_A_GRADIENT_ATTACK
    return _PASSES_OF_ANOTHER_ATTACK


def _allowed_cores() -> int:
    """Unlike torch, Dask also heeds a container's quota."""
    from dask.system import cpu_count

    return int(cpu_count())


def _memory() -> tuple[int, int]:
    """The bytes that this process may use, which a container may limit, and those that are free now."""
    import psutil
    from distributed.system import memory_limit

    return memory_limit(), psutil.virtual_memory().available
