"""The one round loop."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
import torch

from bench._util.hashing import derive_seed
from bench._util.seeding import seeded
from bench.core.classifier import Classifier, eval_mode, frozen
from bench.core.client import Client
from bench.core.defence import Defence
from bench.core.passes import counting_passes
from bench.core.server import Server, Tensors, Update
from bench.core.slicing import is_out_of_memory, slicer_for
from bench.data.split import Split
from bench.errors import BenchError
from bench.records.record import Round
from bench.settings import Settings
from bench.speed.agreement import Forward, compiled
from bench.training.isolation import Broadcast, attributes_replaced, copy_attributes
from bench.training.local import train_client

VERSION = 1
"""Of the core: splits, rounds, the client's step and the PGD loop. Raise it when their numbers move."""


class ClientStates(Protocol):
    """Where each client's `state` waits between its rounds. A plain dictionary is one."""

    def get(self, index: int, /) -> Tensors | None: ...

    def __setitem__(self, index: int, state: Tensors, /) -> None: ...


class _WatchedSettings(Settings):
    """The settings as clients see them. They note whether a defence has looked at the number of rounds."""

    __slots__ = ("plain", "rounds_read")

    def __getattribute__(self, name: str) -> Any:
        if name == "learning_rate":  # Rates are compared by themselves before a run is extended.
            return super().__getattribute__("plain").learning_rate
        if name in ("rounds", "__dict__"):
            object.__setattr__(self, "rounds_read", True)
        return super().__getattribute__(name)


class Federation:
    """Trains the clients in turn on one model.

    A round depends only on the seed, the `Server` before it and the clients' states.
    """

    def __init__(
        self, model: Classifier, defence: Defence, split: Split, settings: Settings, seed: int
    ) -> None:
        model.pin_shared()
        self.model = model
        self.defence = defence
        self.settings = settings
        self.seed = seed
        self.threat = model.threat(settings.norm, settings.eps, settings.eps_unit)
        self.examples = model.encode(split.train).to(model.device)
        self.client_rows = split.clients
        self.client_states: ClientStates = {}
        self.counts = torch.tensor(split.data.client_counts, dtype=torch.float32, device=model.device)
        with eval_mode(model), frozen(model), seeded(seed, "probe"):
            self.slicer = slicer_for(model, model.batch(self.examples[:4]))
        self._client_settings = _WatchedSettings.model_construct(**dict(settings))
        object.__setattr__(self._client_settings, "plain", settings)
        object.__setattr__(self._client_settings, "rounds_read", False)

    @property
    def depends_on_length(self) -> bool:
        """Whether the defence has read `client.progress`, or the number of rounds in any other way."""
        return bool(self._client_settings.rounds_read)

    def start(self) -> Server:
        server = Server(self.model.copy_shared())
        with seeded(self.seed, "setup"):
            self.defence.setup(self.model, server)
        return server

    def run_round(self, server: Server) -> Round:
        started = time.perf_counter()
        cohort = self.cohort(server.round)
        broadcast = Broadcast(server)
        losses = []
        bytes_sent: list[int] = []

        def updates() -> Iterator[Update]:
            attributes = self._copy(vars(self.defence), server)
            for index in cohort:
                with broadcast.received() as received, self._client_self(attributes, received):
                    update = self._update(index, received)
                losses.append(update.loss)
                bytes_sent.extend(
                    each.nbytes for each in (*update.weights.values(), *update.message.values())
                )
                yield update

        with (
            seeded(self.seed, "server", server.round),
            self._server_self(server),
            counting_passes() as passes,
        ):
            returned = cast("Any", self.defence).aggregate(updates(), server)
        if len(losses) != len(cohort):
            raise BenchError(f"{self.defence.name}: aggregate() must iterate over all of its updates.")
        if returned is not None and returned is not server.weights:
            raise BenchError(
                f"{self.defence.name}: aggregate() must assign to server.weights, and return nothing."
            )
        if not server.weights:
            raise BenchError(
                f"{self.defence.name}: aggregate() left no weights. Its updates can be iterated over only once."
            )
        self._check_saved("the server's", server.weights, server.round)
        self._check_saved("the server's", server.state, server.round)
        server.round += 1
        sizes = [len(self.client_rows[index]) for index in cohort]
        return Round(
            round=server.round,
            loss=float(np.average(losses, weights=sizes)),
            seconds=round(time.perf_counter() - started, 3),
            bytes_sent=sum(bytes_sent),
            passes=round(passes.examples / sum(sizes), 3),
        )

    def deploy(self, server: Server) -> Tensors:
        """The weights to evaluate. Curves ask for them in mid-run, which must leave no trace on the training."""
        copy = Server(as_if_loaded(server.weights), as_if_loaded(server.state), server.round)
        with seeded(self.seed, "deploy", server.round), self._server_self(copy):
            return self.defence.deploy(copy)

    def cohort(self, round_index: int) -> list[int]:
        """The round's clients: the participating share, rounded down, of those that hold data."""
        holders = [index for index, rows in enumerate(self.client_rows) if len(rows)]
        size = max(1, int(len(holders) * self.settings.participation + 1e-9))
        rng = np.random.default_rng(derive_seed(self.seed, "cohort", round_index))
        return sorted(rng.choice(holders, size, replace=False).tolist())

    def _update(self, index: int, server: Server) -> Update:
        state = self.client_states.get(index) or {}
        had_state = bool(state)
        client = Client(
            index=index,
            examples=self.examples[self.client_rows[index]],
            counts=self.counts[index].clone(),
            round=server.round,
            threat=self.threat,
            settings=self._client_settings,
            slicer=self.slicer,
            server=server,
            state=state,
            seed=self.seed,
        )
        try:
            with self._compiled_if_asked():
                update = train_client(self.defence, self.model, client)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise BenchError(
                    f"Out of memory on a training batch of {self.settings.batch_size}. Lower batch_size or, "
                    "for a language model, set gradient_checkpointing = true."
                ) from error
            raise
        if not math.isfinite(update.loss):
            raise self._diverged(f"the loss of client {index}", server.round)
        if state or had_state:
            self._check_saved(f"client {index}'s", state, server.round, finite=False)
            self.client_states[index] = as_if_loaded(state)
        return update

    def _server_self(self, server: Server) -> AbstractContextManager[None]:
        return attributes_replaced(self.defence, self._copy(vars(self.defence), server))

    def _client_self(self, attributes: dict[str, Any], server: Server) -> AbstractContextManager[None]:
        return attributes_replaced(self.defence, self._copy(attributes, server))

    def _copy(self, attributes: Mapping[str, Any], server: Server) -> dict[str, Any]:
        """A server that the defence has kept on `self` stands for the current one."""
        kept_servers = [each for each in attributes.values() if isinstance(each, Server)]
        others = {id(each): server for each in kept_servers} | {id(self.defence): self.defence}
        return copy_attributes(attributes, self.model, others)

    def _check_saved(self, owner: str, tensors: Tensors, round_index: int, *, finite: bool = True) -> None:
        for name, tensor in tensors.items():
            if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
                raise BenchError(
                    f"{self.defence.name}: only tensors with a string for a name can be saved, and {owner} "
                    f"{name!r} has the type {type(tensor).__name__}."
                )
            if finite and not tensor.isfinite().all():
                raise self._diverged(f"{owner} '{name}'", round_index)

    @cached_property
    def _compiled_features(self) -> Forward:
        model = self.model
        with eval_mode(model), frozen(model), seeded(self.seed, "probe"):
            return compiled(model.features, model.batch(self.examples[:8]), model.head)

    @contextmanager
    def _compiled_if_asked(self) -> Iterator[None]:
        if self.settings.compile:
            vars(self.model)["features"] = self._compiled_features
        try:
            yield
        finally:
            if self.settings.compile:
                del vars(self.model)["features"]

    def _diverged(self, what: str, round_index: int) -> BenchError:
        return BenchError(
            f"Training of {self.defence.name} diverged: {what} is not finite in round {round_index + 1}. "
            f"Lower lr (now {self.settings.lr:g}) or set clip_norm."
        )


def as_if_loaded(tensors: Tensors) -> Tensors:
    """Sums round differently in another memory layout, so a run that goes on must match one that resumes."""
    return {
        name: each.detach().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()
    }
