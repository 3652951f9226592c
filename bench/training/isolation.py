"""Keeping what one client or round does from reaching another, except through what is saved."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn

from bench.core.defence import Defence
from bench.core.server import Server, Tensors
from bench.errors import BenchError

_READ_ONLY = (
    "A client may read the server's weights and state, and not change them. Clone a tensor before you change "
    "it, keep it in client.state, or send it in the message."
)


class _ReadOnly(dict[str, Tensor]):
    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise BenchError(_READ_ONLY)

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the client's own."""
        return dict, (dict(self),)


class Broadcast:
    """The server as it was at the start of a round. The defence may change the real one while clients train."""

    def __init__(self, server: Server) -> None:
        self._round = server.round
        self._weights = _ReadOnly(_cloned(server.weights))
        self._state = _ReadOnly(_cloned(server.state))

    @contextmanager
    def received(self) -> Iterator[Server]:
        before = self._versions()
        yield Server(self._weights, self._state, self._round)
        if self._versions() != before:
            raise BenchError(_READ_ONLY)

    def _versions(self) -> list[int]:
        """torch counts the changes that are made to a tensor in place."""
        return [tensor._version for tensor in (*self._weights.values(), *self._state.values())]


def copy_attributes(
    attributes: Mapping[str, Any], model: nn.Module, others: dict[int, Any]
) -> dict[str, Any]:
    """A deep copy, but for the parts of the `model`, and with `others` in place of the objects of those ids."""
    live = [*model.modules(), *model.parameters(), *model.buffers()]
    copies = {id(part): part for part in live} | others
    copied = {}
    for name, value in attributes.items():
        try:
            copied[name] = copy.deepcopy(value, copies)
        except Exception:  # An open file, a lock or a logger's thread.
            copied[name] = value
    return copied


@contextmanager
def attributes_replaced(defence: Defence, attributes: dict[str, Any]) -> Iterator[None]:
    """The object stays the same one, since a hook on the model may hold it."""
    own = vars(defence)
    before = dict(own)
    own.clear()
    own.update(attributes)
    try:
        yield
    finally:
        own.clear()
        own.update(before)


def _cloned(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}
