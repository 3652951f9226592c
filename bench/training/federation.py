"""The one round loop."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bench._util.hashing import derive_seed
from bench._util.seeding import seeded
from bench.core.classifier import Classifier, eval_mode, frozen
from bench.core.defence import Client, Defence, Server, Tensors, Update
from bench.core.slicing import is_out_of_memory, slicer_for
from bench.data.split import Split
from bench.errors import BenchError
from bench.records.record import Round
from bench.settings import Settings
from bench.speed.agreement import Forward, compiled
from bench.training.augment import crop_and_flip


class _WatchedSettings(Settings):
    """The settings as clients see them. They note whether a defence has looked at the number of rounds."""

    __slots__ = ("rounds_read",)

    def __getattribute__(self, name: str) -> Any:
        if name in ("rounds", "__dict__"):
            object.__setattr__(self, "rounds_read", True)
        return super().__getattribute__(name)


class Federation:
    """Trains the clients in turn on one model. A round depends only on the seed and the `Server` before it."""

    def __init__(
        self, model: Classifier, defence: Defence, split: Split, settings: Settings, seed: int
    ) -> None:
        self.model, self.defence, self.settings, self.seed = model, defence, settings, seed
        self._client_settings = _WatchedSettings.model_construct(**dict(settings))
        object.__setattr__(self._client_settings, "rounds_read", False)
        self.threat = model.threat(settings.norm, settings.eps, settings.eps_unit)
        self.examples = model.encode(split.train).to(model.device)
        self.client_rows = split.clients
        self.counts = torch.tensor(split.data.client_counts, dtype=torch.float32, device=model.device)
        with eval_mode(model), frozen(model), seeded(seed, "probe"):
            self.slicer = slicer_for(model, model.batch(self.examples[:4]))

    @property
    def depends_on_length(self) -> bool:
        """Whether the defence has read `client.progress`, or the number of rounds in any other way."""
        return bool(self._client_settings.rounds_read)

    def start(self) -> Server:
        server = Server(self._weights())
        with seeded(self.seed, "setup"):
            self.defence.setup(self.model, server)
        return server

    def run_round(self, server: Server) -> Round:
        started, cohort = time.perf_counter(), self.cohort(server.round)
        # The defence may assign to the server while clients still train; they all start from this one.
        broadcast = Server(dict(server.weights), dict(server.state), server.round)
        losses, sizes, sent = [], [], []

        def updates() -> Iterator[Update]:
            for index in cohort:
                update = self._update(index, broadcast)
                losses.append(update.loss)
                sizes.append(len(self.client_rows[index]))
                sent.append(sum(each.nbytes for each in (*update.weights.values(), *update.message.values())))
                yield update

        with seeded(self.seed, "server", server.round):
            self.defence.aggregate(updates(), server)
        if len(losses) != len(cohort):
            raise BenchError(f"{self.defence.name}: aggregate() must iterate over all of its updates.")
        for name, tensor in (*server.weights.items(), *server.state.items()):
            if not tensor.isfinite().all():
                raise self._diverged(f"the server's '{name}'", server.round)
        server.round += 1
        return Round(
            round=server.round,
            loss=float(np.average(losses, weights=sizes)),
            seconds=round(time.perf_counter() - started, 3),
            bytes_sent=sum(sent),
        )

    def cohort(self, round_index: int) -> list[int]:
        """The round's clients: the participating share, rounded down, of those that hold data."""
        holders = [index for index, rows in enumerate(self.client_rows) if len(rows)]
        size = max(1, int(len(holders) * self.settings.participation + 1e-9))
        rng = np.random.default_rng(derive_seed(self.seed, "cohort", round_index))
        return sorted(rng.choice(holders, size, replace=False).tolist())

    def _update(self, index: int, server: Server) -> Update:
        examples = self.examples[self.client_rows[index]]
        client = Client(
            index, examples, self.counts[index], server.round, self.threat, self._client_settings, self.slicer
        )
        self.model.load_shared(server.weights)
        with seeded(self.seed, "message", server.round, index), eval_mode(self.model):
            message = self.defence.message(self.model, client, server)
        if message:
            self.model.load_shared(server.weights)
        try:
            with self._compiled_if_asked(), seeded(self.seed, "train", server.round, index):
                loss = self._train(client)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise BenchError(
                    f"Out of memory on a training batch of {self.settings.batch_size}. Lower batch_size or, "
                    "for a language model, set gradient_checkpointing = true."
                ) from error
            raise
        if not math.isfinite(loss):
            raise self._diverged(f"the loss of client {index}", server.round)
        weight = len(examples) if self.settings.averaging == "weighted" else 1
        return Update(index, weight, loss, self._weights(), message)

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

    def _weights(self) -> Tensors:
        return {name: tensor.clone() for name, tensor in self.model.shared().items()}

    def _train(self, client: Client) -> float:
        model, settings = self.model.train(), self.settings
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = self._optimizer(parameters, client.round)
        # Text models hold their frozen weights in bf16 themselves.
        mixed = settings.precision == "bf16" and settings.modality == "image"
        total = torch.zeros((), device=model.device)
        for _ in range(settings.local_epochs):
            for rows in batches(len(client.examples), settings.batch_size, model.device):
                examples = client.examples[rows]
                if settings.augment != "none":
                    images = crop_and_flip(examples.inputs, flip=settings.augment == "crop-flip")
                    examples = replace(examples, inputs=images)
                optimizer.zero_grad()
                # Cached casts would carry over from an attack's frozen weights, and cut the gradient.
                with torch.autocast(model.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
                    loss = self.defence.loss(model, model.batch(examples), client)
                if not isinstance(loss, torch.Tensor) or loss.ndim:
                    raise BenchError(f"{self.defence.name}: loss() must return a tensor with one number.")
                if loss.requires_grad:
                    loss.backward()
                elif all(parameter.grad is None for parameter in parameters):
                    raise BenchError(f"{self.defence.name}: loss() gave no gradient to any weight.")
                if settings.clip_norm:
                    torch.nn.utils.clip_grad_norm_(parameters, settings.clip_norm)
                optimizer.step()
                total += loss.detach() * len(rows)
        return float(total) / (len(client.examples) * settings.local_epochs)

    def _optimizer(self, parameters: list[torch.nn.Parameter], rounds_done: int) -> torch.optim.Optimizer:
        """A fresh one for each client and round, as in both papers' code."""
        settings = self.settings
        lr = settings.learning_rate(rounds_done)
        if settings.optimizer == "adamw":
            return torch.optim.AdamW(parameters, lr, weight_decay=settings.weight_decay, fused=True)
        return torch.optim.SGD(parameters, lr, settings.momentum, weight_decay=settings.weight_decay)

    def _diverged(self, what: str, round_index: int) -> BenchError:
        return BenchError(
            f"Training of {self.defence.name} diverged: {what} is not finite in round {round_index + 1}. "
            f"Lower lr (now {self.settings.lr:g}) or set clip_norm."
        )


def batches(n: int, size: int, device: torch.device | None = None) -> list[torch.Tensor]:
    """A shuffled epoch that skips nothing. A lone last example joins the batch before it, for BatchNorm."""
    parts = list(torch.randperm(n).to(device).split(size))
    if size > 1 and len(parts) > 1 and len(parts[-1]) == 1:
        parts[-2:] = [torch.cat(parts[-2:])]
    return parts
