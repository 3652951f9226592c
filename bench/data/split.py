"""From a data set to a run's clients and test examples."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bench._util.hashing import derive_seed, digest_arrays
from bench.core.examples import Examples, Source
from bench.data.partition import partition, rows_by_owner
from bench.data.sampling import Indices, interleave, long_tail_counts, rows_by_class
from bench.errors import BenchError
from bench.records.record import Data
from bench.settings import Settings

_VALIDATION_SHARE = 0.2
_VALIDATION_PER_CLASS = 200


@dataclass(frozen=True)
class Tracked:
    """The examples behind the training curves. They are never test examples."""

    examples: Examples
    kind: Literal["validation", "training"]
    """`validation` if no client trains on them. Only then can they choose the best checkpoint."""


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
    tracked: Tracked | None = None
    test_rows: Indices | None = None
    """Each test example's row in the data as it was given."""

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
    unused = pool
    if settings.max_examples:
        pool = _stratified(pool, labels, settings.max_examples)
    if source.test is None:
        held_from = source.train
        held, pool = _take(pool, [round(len(rows) * settings.test_share) for rows in pool])
    else:
        held_from = source.test
        held = rows_by_class(source.test.labels.numpy(), classes, fixed)

    if source.test is None:
        unused = _without(unused, np.concatenate(held))
    counts = _train_counts(pool, settings, source.class_names)
    validation = None
    if settings.split == "validation" or settings.hold_out:
        sizes = [_validation_size(len(rows), n) for rows, n in zip(pool, counts, strict=True)]
        validation, pool = _take(pool, sizes)
        if settings.split == "validation":
            held_from = source.train
            held = validation
    kept, _ = _take([rng.permutation(rows) for rows in pool], counts)
    train_rows = np.sort(interleave(kept, balanced=False)[: settings.train_size])
    test_rows = _test_rows(held, settings)[: settings.test_size]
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
    tracked = None
    notes = source.notes
    if settings.track_every:
        spare = validation or _without(unused, train_rows)
        trained = [rows[np.isin(rows, train_rows)] for rows in kept]
        tracked, note = _tracked(source, spare, trained, settings)
        notes = (*notes, note) if note else notes
    file_rows = source.train_rows if held_from is source.train else source.test_rows
    given_rows = test_rows if file_rows is None else file_rows[test_rows]
    test = held_from[test_rows]
    return Split(
        source.train[train_rows], clients, test, source.class_names, data, notes, tracked, given_rows
    )


def _tracked(
    source: Source, spare: list[Indices], kept: list[Indices], settings: Settings
) -> tuple[Tracked, str | None]:
    """Validation examples from the rows that training leaves over, and what the record should say of them."""
    trained = [label for label, rows in enumerate(kept) if len(rows)]
    lacking = [label for label in trained if not len(spare[label])]
    if 2 * len(lacking) >= len(trained):
        rows = interleave(kept, balanced=settings.balanced_test)[: settings.track_size]
        note = (
            "Training leaves too few examples over for validation, so the curves are on training examples, "
            "and no best checkpoint is kept. hold_out = true sets some aside."
        )
        return Tracked(source.train[rows], "training"), note
    rows = interleave(spare, balanced=settings.balanced_test)[: settings.track_size]
    tracked = Tracked(source.train[rows], "validation")
    if not lacking:
        return tracked, None
    names = ", ".join(f"'{source.class_names[label]}'" for label in lacking[:5]) + ", …" * (len(lacking) > 5)
    return tracked, f"The validation examples include none of {names}, of which training leaves none over."


def _without(groups: list[Indices], rows: Indices) -> list[Indices]:
    is_taken = np.zeros(1 + max(int(each.max(initial=0)) for each in (*groups, rows)), bool)
    is_taken[rows] = True
    return [group[~is_taken[group]] for group in groups]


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
