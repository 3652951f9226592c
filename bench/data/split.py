"""From a data set to a run's clients and test examples."""

from dataclasses import dataclass

import numpy as np

from bench.data.examples import Examples, Source
from bench.data.partition import partition, rows_by_owner
from bench.data.sampling import Indices, interleave, long_tail_counts, rows_by_class
from bench.errors import BenchError
from bench.hashing import derive_seed, digest_arrays
from bench.record import Data
from bench.settings import Settings

_VALIDATION_SHARE = 0.2
_VALIDATION_PER_CLASS = 200


@dataclass(frozen=True)
class Split:
    train: Examples
    clients: list[Indices]
    """Each client's rows of `train`."""
    test: Examples
    """Ordered so that any prefix has the classes of the whole."""
    class_names: list[str]
    data: Data
    notes: tuple[str, ...] = ()
    tracked: Examples | None = None
    """The test examples behind the training curves, whatever `test_size` is."""

    @property
    def train_counts(self) -> list[int]:
        return [sum(column) for column in zip(*self.data.client_counts, strict=True)]


def make_split(source: Source, settings: Settings, seed: int) -> Split:
    """The test examples depend on `split_seed`; the long tail and the clients on the run's seed."""
    classes = len(source.class_names)
    labels = source.train.labels.numpy()
    fixed = np.random.default_rng(settings.split_seed)
    rng = np.random.default_rng(derive_seed(seed, "split"))

    pool = rows_by_class(labels, classes, fixed)
    if settings.max_examples:
        pool = _stratified(pool, labels, settings.max_examples)
    if source.test is None:
        held_from = source.train
        held, pool = _take(pool, [round(len(rows) * settings.test_share) for rows in pool])
    else:
        held_from, held = source.test, rows_by_class(source.test.labels.numpy(), classes, fixed)

    counts = _train_counts(pool, settings, source.class_names)
    if settings.split == "validation":
        held_from = source.train
        held, pool = _take(
            pool, [_validation_size(len(rows), n) for rows, n in zip(pool, counts, strict=True)]
        )
    kept, _ = _take([rng.permutation(rows) for rows in pool], counts)
    train_rows = np.sort(interleave(kept, balanced=False)[: settings.train_size])
    held_rows = _test_rows(held, settings)
    test_rows = held_rows[: settings.test_size]
    if not len(train_rows) or not len(test_rows):
        raise BenchError(f"'{settings.data}' has too few examples for both a training and a test split.")

    if source.owners is None:
        clients = partition(labels[train_rows], classes, settings, rng)
    else:
        clients = rows_by_owner(source.owners[train_rows], int(source.owners.max()) + 1)
    data = Data(
        hash=source.hash,
        size=len(source.train) + len(source.test or ()),
        split_hash=digest_arrays(*(train_rows[rows] for rows in clients), test_rows),
        client_counts=[np.bincount(labels[train_rows[rows]], minlength=classes).tolist() for rows in clients],
    )
    tracked = held_from[held_rows[: settings.track_size]] if settings.track_every else None
    train, test = source.train[train_rows], held_from[test_rows]
    return Split(train, clients, test, source.class_names, data, source.notes, tracked)


def _take(groups: list[Indices], counts: list[int]) -> tuple[list[Indices], list[Indices]]:
    pairs = list(zip(groups, counts, strict=True))
    return [rows[:n] for rows, n in pairs], [rows[n:] for rows, n in pairs]


def _stratified(groups: list[Indices], labels: Indices, size: int) -> list[Indices]:
    chosen = interleave(groups, balanced=False)[:size]
    return _take(groups, np.bincount(labels[chosen], minlength=len(groups)).tolist())[0]


def _train_counts(pool: list[Indices], settings: Settings, names: list[str]) -> list[int]:
    available = [len(rows) for rows in pool]
    if settings.rho is None and settings.head_size is None:
        return available
    order = settings.class_order or range(len(pool))
    if len(order) != len(pool):
        raise BenchError(f"class_order lists {len(order)} classes, but the data has {len(pool)}.")
    counts = long_tail_counts(settings.head_size or max(available), settings.rho or 1, order)
    for name, wanted, held in zip(names, counts, available, strict=True):
        if not 0 < wanted <= held:
            raise BenchError(
                f"The long tail with rho = {settings.rho or 1:g} gives class '{name}' {wanted} training "
                f"examples; it must have at least 1, and the data holds {held}. Change rho, head_size or "
                'class_order, or set rho = "null" to keep the data\'s own class sizes.'
            )
    return counts


def _validation_size(available: int, wanted_for_training: int) -> int:
    """Examples that the long tail would drop come first; at most a fifth of the rest is given up."""
    spare = available - wanted_for_training
    return min(_VALIDATION_PER_CLASS, max(spare, int(available * _VALIDATION_SHARE)))


def _test_rows(groups: list[Indices], settings: Settings) -> Indices:
    if settings.balanced_test:
        smallest = min((len(rows) for rows in groups if len(rows)), default=0)
        groups = [rows[:smallest] for rows in groups]
    return interleave(groups, balanced=settings.balanced_test)
