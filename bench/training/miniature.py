"""A run in miniature: a few steps on made-up examples, in its first, middle and last round.

Its numbers show what the code does, whichever file, variable or library the cause lies in. It runs on one
thread of the CPU, with a fixed seed, so that any machine gives nearly the same ones.
"""

import math
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench._util.arithmetic import arithmetic
from bench._util.seeding import seeded
from bench._util.threads import threads_set
from bench.core.attack import Target
from bench.core.classifier import Classifier, untouched
from bench.core.defence import Defence
from bench.core.examples import Examples
from bench.core.losses import log_odds
from bench.core.modality import modality_of
from bench.core.server import Server, Tensors
from bench.data.split import Split
from bench.records.identity import Behaviour
from bench.records.record import Data
from bench.settings import Role, Settings, keys_with
from bench.training.adapting import adapted
from bench.training.federation import Federation

KeptSelf = Literal["nowhere", "on the server", "everywhere"]

_LABELS = ([0, 0, 0, 1, 0, 1, 2, -1], [-1, 0, 1, -1])
_BATCH_SIZE = 4
_MOST_STEPS = 2
_running = False


def in_miniature() -> bool:
    """Whether a defence is being called for the miniature that names its run. Skip logging and saving then."""
    return _running


def miniature_settings(settings: Settings) -> Settings:
    """Runs that differ only in their data, their evaluation or their logging have the same miniature."""
    left_out = keys_with(Role.SPLIT) | keys_with(Role.EVALUATION) | keys_with(Role.INCIDENTAL)
    changes = {key: Settings.model_fields[key].default for key in left_out}
    changes |= {"batch_size": _BATCH_SIZE, "precision": "fp32"}
    # So small that the steps stay linear. A deep network would otherwise blow up a rounding error.
    changes["lr"] = settings.lr / 100
    changes["local_epochs"] = min(settings.local_epochs, _MOST_STEPS)
    changes["train_steps"] = min(settings.train_steps, _MOST_STEPS)
    return settings.model_copy(update=changes)


class _Federation(Federation):
    """It can let `self` last, to show whether a defence counts on that."""

    kept_self: KeptSelf = "nowhere"

    def _server_self(self, server: Server) -> AbstractContextManager[None]:
        return super()._server_self(server) if self.kept_self == "nowhere" else nullcontext()

    def _client_self(self, attributes: dict[str, Any], server: Server) -> AbstractContextManager[None]:
        return nullcontext() if self.kept_self == "everywhere" else super()._client_self(attributes, server)


@dataclass
class Miniature:
    make_defence: Callable[[], Defence]
    settings: Settings
    """From `miniature_settings`."""
    like: Examples
    class_names: list[str]
    _trained: Classifier | None = None

    def run(self, kept_self: KeptSelf = "nowhere", *, resumed: bool = False) -> Behaviour:
        """If `resumed`, each round begins as after a stop, with a new model and a new defence."""
        numbers = []
        failure = None
        with _isolated():
            try:
                for number in self._numbers(kept_self, resumed):
                    numbers.append(number if math.isfinite(number) else -1.0)
            except (Exception, SystemExit) as error:  # If the real run fails too, it says why.
                failure = type(error).__name__
                self._trained = None
            return Behaviour(arithmetic=arithmetic(), numbers=numbers, failure=failure)

    def rebuilds(self) -> bool:
        """Whether a new model with the last run's weights answers as the one that it trained."""
        if self._trained is None:
            return True
        with _isolated():
            rebuilt = self._build(self.make_defence())
            rebuilt.load_shared(self._trained.shared())
            examples = self._split().test
            return torch.allclose(_logits(rebuilt, examples), _logits(self._trained, examples), 1e-4, 1e-6)

    def _numbers(self, kept_self: KeptSelf, resumed: bool) -> Iterator[float]:
        split = self._split()
        federation = self._federation(split, kept_self)
        model = federation.model
        server = federation.start()
        initial = {name: tensor.clone() for name, tensor in server.weights.items()}
        last = self.settings.rounds - 1
        for round_index in sorted({0, last // 2, last}):
            if resumed and round_index:
                client_states = federation.client_states
                federation = self._federation(split, kept_self)
                federation.client_states = client_states
                federation.start()
                model = federation.model
            # Each round starts from the same weights, or one round's rounding errors would grow in the next.
            server.weights = {name: tensor.clone() for name, tensor in initial.items()}
            server.round = round_index
            yield federation.run_round(server).loss
            deployed = federation.deploy(server)
            yield from _sizes_of_change(initial, deployed, dict(model.named_parameters()))
            model.load_shared(deployed)
            yield float(cross_entropy(_logits(model, split.test), split.test.labels))

        with untouched(model):
            batch = model.batch(model.encode(split.test))
            target = Target(model, federation.threat, len(self.class_names), stop_early=False)
            found = target.ascend(batch, log_odds, steps=_MOST_STEPS)
            yield float(cross_entropy(model(found, batch.mask), batch.y))

    def _federation(self, split: Split, kept_self: KeptSelf) -> Federation:
        defence = self.make_defence()
        self._trained = self._build(defence)
        federation = _Federation(self._trained, defence, split, self.settings, seed=0)
        federation.kept_self = kept_self
        return federation

    def _build(self, defence: Defence) -> Classifier:
        like = self._split().train
        with seeded("miniature", "model"):
            model = modality_of(self.settings).build_miniature(self.settings, like, self.class_names)
            return adapted(model, defence)

    def _split(self) -> Split:
        classes = len(self.class_names)
        by_client = [np.array(labels) % classes for labels in _LABELS]
        labels = np.concatenate(by_client).tolist()
        with seeded("miniature", "examples"):
            examples = modality_of(self.settings).made_up_examples(self.settings, self.like, labels)
        clients = np.split(np.arange(len(labels)), [len(by_client[0])])
        counts = [np.bincount(each, minlength=classes).tolist() for each in by_client]
        data = Data(hash="", size=len(labels), split_hash="", client_counts=counts)
        return Split(examples, clients, examples[-_BATCH_SIZE:], self.class_names, data)


@contextmanager
def _isolated() -> Iterator[None]:
    global _running
    _running = True
    try:
        with threads_set(1), seeded("miniature"):
            yield
    finally:
        _running = False


def _logits(model: Classifier, examples: Examples) -> Tensor:
    with untouched(model), seeded("miniature", "logits"):
        batch = model.batch(model.encode(examples))
        logits: Tensor = model(batch.x, batch.mask)
    return logits.float()


def _sizes_of_change(before: Tensors, after: Tensors, parameters: Container[str]) -> list[float]:
    """The length of the parameters' change; the sum of each one's, in which small layers count; and buffers too."""
    lengths = {name: float((after[name].float() - before[name].float()).norm()) for name in sorted(before)}
    of_parameters = [length for name, length in lengths.items() if name in parameters]
    return [math.hypot(*of_parameters), sum(of_parameters), sum(lengths.values())]
