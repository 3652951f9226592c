"""Dealing the training examples to clients."""

import numpy as np

from bench.data.sampling import Indices, rows_by_class
from bench.errors import BenchError
from bench.settings import Settings

_MAX_DRAWS = 1000
_MAX_SHARES = 5_000_000


def partition(labels: Indices, classes: int, settings: Settings, rng: np.random.Generator) -> list[Indices]:
    """Each client's rows. Every row goes to exactly one client."""
    clients = settings.clients
    least = settings.min_client_size
    if clients * least > len(labels):
        raise BenchError(
            f"{len(labels)} training examples cannot give {clients} clients at least {least} each. "
            "Lower clients or min_client_size."
        )
    if settings.partition == "iid":
        return [np.sort(rows) for rows in np.array_split(rng.permutation(len(labels)), clients)]

    by_class = rows_by_class(labels, classes, rng)
    cap = len(labels) / clients if settings.partition == "capped-dirichlet" else np.inf
    draws = int(np.clip(_MAX_SHARES // (clients * classes), 1, _MAX_DRAWS))
    for _ in range(draws):
        counts = _draw_counts([len(rows) for rows in by_class], clients, settings.beta, cap, rng)
        if counts.sum(0).min() >= least:
            owners = np.empty(len(labels), np.int64)
            for rows, shares in zip(by_class, counts, strict=True):
                owners[rows] = np.repeat(np.arange(clients), shares)
            return rows_by_owner(owners, clients)
    raise BenchError(
        f"{draws} Dirichlet draws with beta = {settings.beta:g} each left one of the {clients} clients with "
        f"fewer than {least} of the {len(labels)} examples. Raise beta, or lower clients or min_client_size."
    )


def rows_by_owner(owners: Indices, clients: int) -> list[Indices]:
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=clients))[:-1])


def _draw_counts(
    sizes: list[int], clients: int, beta: float, cap: float, rng: np.random.Generator
) -> Indices:
    """Examples per class and client. A client that already holds `cap` gets no share of later classes."""
    counts = np.zeros((len(sizes), clients), np.int64)
    held = np.zeros(clients, np.int64)
    for label, size in enumerate(sizes):
        if size:
            # Dropping clients from a Dirichlet draw and renormalising is a Dirichlet draw over the rest.
            takers = np.flatnonzero(held < cap)
            ends = (np.cumsum(rng.dirichlet(np.full(len(takers), beta))) * size).astype(np.int64)
            ends[-1] = size
            counts[label, takers] = np.diff(ends, prepend=0)
            held += counts[label]
    return counts
