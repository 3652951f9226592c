"""What other libraries' image attacks need in order to run safely on a target."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from bench import Batch, Target


class PlainModel(nn.Module):
    """The target as `model(x)`, with gradients in the standard layout, which libraries `.view()`."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.model = target.model
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        # Not `target.logits`: the graphs of all slices are alive at once, so smaller ones would save no memory.
        parts = x.flatten().view(x.shape).split(self.target.slicer.size)
        return torch.cat([self.model(part, None) for part in parts]).float()


def in_batches(target: Target, attack: Callable[[Tensor, Tensor], Tensor], batch: Batch) -> Tensor:
    """Gives `attack(x, y)` several slices at once, as its loops are paid per batch; fewer if memory runs out."""
    x = batch.x.float().contiguous()
    slicer = replace(target.slicer, size=4 * target.slicer.size)
    return torch.cat(slicer.map(lambda rows: attack(x[rows], batch.y[rows]).detach(), len(x)))


def draw_seed() -> int:
    return int(torch.randint(2**31 - 1, ()))


class _Collector(logging.Handler):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.notes = notes

    def emit(self, record: logging.LogRecord) -> None:
        self.notes.append(record.getMessage().split(" See ")[0].strip())


@contextmanager
def warnings_as_notes(logger_name: str, notes: list[str]) -> Iterator[None]:
    """Keeps a library's logged checks for the record. It also puts back the tracer that AutoAttack clears."""
    logger = logging.getLogger(logger_name)
    collector = _Collector(notes)
    tracer = sys.gettrace()
    propagates = logger.propagate
    logger.propagate = False
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)
        logger.propagate = propagates
        sys.settrace(tracer)
