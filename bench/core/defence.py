"""The interface of a defence. Its hooks stand in the order in which a run calls them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench.core.classifier import Classifier
from bench.core.client import Client
from bench.core.examples import Batch
from bench.core.server import Average, Server, Tensors, Update


@dataclass
class Defence:
    """Subclass this, give it a `name`, and override what differs from FedAvg. Fields are hyperparameters.

    What must outlast a round belongs in `server.state` or `client.state`. What a hook puts on `self` is
    dropped when that client's training, or that round, ends. Use torch's global random generator, which is
    seeded for each round and client.

    Example:
        class FedProx(Defence):
            name = "fedprox"
            mu: float = 0.01

            def loss(self, model, batch, client):
                loss = super().loss(model, batch, client)
                for name, weight in model.named_parameters():
                    if weight.requires_grad:
                        loss = loss + self.mu / 2 * (weight - client.server.weights[name]).square().sum()
                return loss
    """

    name: ClassVar[str]

    def adapt_model(self, model: Classifier) -> Classifier:
        """Changes or wraps the suite's model. It is called for training, and again for each evaluation.

        Args:
            model: The model as built, on the CPU, before any checkpoint is loaded into it.

        Returns:
            That model, or a `bench.Wrapper` around it.
        """
        return model

    def setup(self, model: Classifier, server: Server) -> None:
        """Fills `server.state` before the first round. What it puts on `self` is there for every hook.

        Args:
            model: The model that the clients will train. Changes to it do not reach the evaluation.
            server: The server, with the initial weights.
        """

    def message(self, model: Classifier, client: Client, server: Server) -> Tensors:
        """What a client sends beside its weights, worked out before it trains.

        Args:
            model: The global model, in evaluation mode.
            client: The client.
            server: The same as `client.server`.
        """
        return {}

    def before_training(self, model: Classifier, client: Client) -> None:
        """Prepares a client's local training.

        Args:
            model: The model with the global weights. Local training starts from what this leaves in it.
            client: The client.
        """

    def make_optimizer(self, model: Classifier, client: Client) -> torch.optim.Optimizer:
        """The optimiser for one client and round. By default it is a fresh one, as in both papers' code.

        Args:
            model: The model to train.
            client: The client. `client.lr` is the round's learning rate.
        """
        settings = client.settings
        parameters = model.trainable()
        if settings.optimizer == "adamw":
            return torch.optim.AdamW(parameters, client.lr, weight_decay=settings.weight_decay, fused=True)
        return torch.optim.SGD(parameters, client.lr, settings.momentum, weight_decay=settings.weight_decay)

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        """The local loss of one batch. Gradients that this has already accumulated count in the step.

        Args:
            model: The client's model, in training mode.
            batch: The clean examples, after any augmentation.
            client: The client. `client.attack` gives adversarial inputs.

        Returns:
            A tensor with one number.
        """
        return cross_entropy(model(batch.x, batch.mask), batch.y)

    def after_training(self, model: Classifier, client: Client) -> Tensors | None:
        """Ends a client's local training.

        Args:
            model: The trained model. The client sends the weights that this leaves in it.
            client: The client. `client.step` is the number of steps that it took.

        Returns:
            More tensors for the update's `message`, or None.
        """
        return None

    def aggregate(self, updates: Iterable[Update], server: Server) -> None:
        """Sets `server.weights`, by default to the weighted mean.

        Args:
            updates: The round's updates. Each client trains as its update is drawn, so iterate once, to the end.
            server: The server, which this may change freely.
        """
        average = Average()
        for update in updates:
            average.add(update.weights, update.weight)
        server.weights = average.result()

    def deploy(self, server: Server) -> Tensors:
        """The weights that are evaluated.

        Args:
            server: A copy of the server after a round.
        """
        return server.weights
