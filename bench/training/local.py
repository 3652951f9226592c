"""One client's step: its message, its local epochs, and the update that it sends."""

from dataclasses import replace

import torch
from torch import Tensor

from bench._util.seeding import seeded
from bench.core.classifier import Classifier, eval_mode
from bench.core.client import Client
from bench.core.defence import Defence
from bench.core.examples import Examples
from bench.core.modality import modality_of
from bench.core.server import Tensors, Update
from bench.errors import BenchError
from bench.training.augment import crop_and_flip


def train_client(defence: Defence, model: Classifier, client: Client) -> Update:
    """Trains one client for one round, and calls each of the defence's client hooks on the way.

    Args:
        defence: The defence.
        model: The model to train in. It is first given `client.server.weights`, if there are any.
        client: The client. The hooks may change its `state`.

    Returns:
        What the client sends.
    """
    trainable = model.trainable()
    global_weights = client.server.weights or model.copy_shared()
    model.load_shared(global_weights)
    with seeded(client.seed, "message", client.round, client.index), eval_mode(model):
        message = _copied(defence.message(model, client, client.server))
    if message:
        model.load_shared(global_weights)

    with seeded(client.seed, "train", client.round, client.index):
        model.train()
        defence.before_training(model, client)
        loss, steps = _train_epochs(defence, model, client)
        message |= _copied(defence.after_training(model, replace(client, step=steps)))

    for parameter in trainable:  # What one client froze, the next may train.
        parameter.requires_grad_(True)

    weight = len(client.examples) if client.settings.averaging == "weighted" else 1
    return Update(client.index, weight, loss, model.copy_shared(), message)


def _copied(message: Tensors | None) -> Tensors:
    """A message may hold views of the model, which training overwrites."""
    return {name: tensor.detach().clone() for name, tensor in (message or {}).items()}


def _train_epochs(defence: Defence, model: Classifier, client: Client) -> tuple[float, int]:
    """Returns the mean loss of an example, and the number of steps."""
    settings = client.settings
    parameters = model.trainable()
    optimizer = defence.make_optimizer(model, client)
    if not hasattr(optimizer, "step"):
        raise BenchError(f"{defence.name}: make_optimizer() must return the optimiser.")
    device = model.device
    mixed = modality_of(settings).mixes_precision(settings)
    total = torch.zeros((), device=device)
    steps = 0
    for _ in range(settings.local_epochs):
        for rows in batches(len(client.examples), settings.batch_size, device):
            examples = _augmented(client.examples[rows], settings.augment)
            # The optimiser may hold only some of the model's parameters, or others too.
            optimizer.zero_grad()
            for parameter in parameters:
                parameter.grad = None
            # Cached casts would carry over from an attack's frozen weights, and cut the gradient.
            with torch.autocast(device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
                loss = defence.loss(model, model.batch(examples), replace(client, step=steps))
            if not isinstance(loss, Tensor) or loss.ndim:
                raise BenchError(f"{defence.name}: loss() must return a tensor with one number.")
            if loss.requires_grad:
                loss.backward()
            elif all(parameter.grad is None for parameter in parameters):
                raise BenchError(f"{defence.name}: loss() gave no gradient to any weight.")
            if settings.clip_norm:
                torch.nn.utils.clip_grad_norm_(parameters, settings.clip_norm)
            optimizer.step()
            total += loss.detach() * len(rows)
            steps += 1
    return float(total) / (len(client.examples) * settings.local_epochs), steps


def _augmented(examples: Examples, augment: str) -> Examples:
    if augment == "none":
        return examples
    return replace(examples, inputs=crop_and_flip(examples.inputs, flip=augment == "crop-flip"))


def batches(n: int, size: int, device: torch.device | None = None) -> list[Tensor]:
    """A shuffled epoch that skips nothing. A lone last example joins the batch before it, for BatchNorm."""
    parts = list(torch.randperm(n).to(device).split(size))
    if size > 1 and len(parts) > 1 and len(parts[-1]) == 1:
        parts[-2:] = [torch.cat(parts[-2:])]
    return parts
