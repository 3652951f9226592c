"""Counting the examples that go through a classifier, which is the work that a defence spends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Method = TypeVar("Method", bound=Callable[..., Tensor])


@dataclass
class Passes:
    examples: int = 0
    inside: bool = False
    """Whether a counted call is under way, as when `forward` calls `features`."""


_counts: list[Passes] = []


@contextmanager
def counting_passes() -> Iterator[Passes]:
    _counts.append(Passes())
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


def counted(method: Method) -> Method:
    @wraps(method)
    def counting(*arguments: Any, **options: Any) -> Tensor:
        if torch.compiler.is_compiling() or not _counts or _counts[-1].inside:
            return method(*arguments, **options)
        passes = _counts[-1]
        passes.inside = True
        try:
            output = method(*arguments, **options)
        finally:
            passes.inside = False
        passes.examples += len(output)
        return output

    return cast("Method", counting)
