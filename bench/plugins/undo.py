"""Putting users' variables, classes and containers back as they were."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any


class Undo:
    """Each method notes how something is now, and `restore` brings that back. Tensors keep their new values."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def restore(self) -> None:
        for step in self._steps:
            step()

    def call(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def variable(self, namespace: dict[str, Any], name: str) -> None:
        if name in namespace:
            self.call(partial(namespace.__setitem__, name, namespace[name]))
        else:
            self.call(partial(namespace.pop, name, None))

    def members(self, cls: type) -> None:
        self.call(partial(_put_back, cls, dict(vars(cls))))

    def contents(self, value: object) -> None:
        for container in (value, getattr(value, "__dict__", None)):
            if isinstance(container, list | deque | dict | set):
                self.call(partial(_refill, container, _contents(container)))


def _put_back(cls: type, members: dict[str, object]) -> None:
    for name in vars(cls).keys() - members.keys():
        delattr(cls, name)
    for name, member in members.items():
        if vars(cls).get(name) is not member:
            setattr(cls, name, member)


def _contents(container: Any) -> list[Any]:
    return (
        [each for pair in container.items() for each in pair]
        if isinstance(container, dict)
        else list(container)
    )


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
