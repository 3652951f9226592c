"""Randomness that depends only on what is being done."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from bench._util.hashing import derive_seed


@contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Seeds the global generators from `parts`, and gives the caller's state back afterwards."""
    seed = derive_seed(*parts)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        # Not torch.manual_seed, which also queues a stack trace for every idle accelerator back end.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
