"""FedCART's classifier refinement (Qin et al., 2026), as a mixin for any local loss."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from bench import Average, BenchError, Classifier, Client, Defence, Server, Tensors, Update


@dataclass
class Refinement(Defence):
    """Clients send a gradient per class; the server turns them into balanced features and retrains a head.

    The auxiliary head h′ is one C×(D+1) matrix whose last column is the bias. List this class before the
    defence that gives the loss: `class Mine(Refinement, FedTRADES)`.
    """

    refine: bool = True
    auxiliary: bool = True
    """If false, the refined head replaces h, and clients go on training it."""
    prototype_examples: PositiveInt = 64
    """The sample of each class from which a client works out its prototype."""
    virtual_features: PositiveInt = 100
    """For each class."""
    matching_steps: NonNegativeInt = 100
    """The paper's T_V."""
    matching_lr: PositiveFloat = 0.03
    retraining_steps: NonNegativeInt = 50
    """The paper's T_R."""
    retraining_lr: PositiveFloat = 0.03

    def views(self, x: Tensor, x_adv: Tensor) -> list[Tensor]:
        """The inputs whose cross-entropy a prototype is the gradient of."""
        return [x, x_adv]

    def setup(self, model: Classifier, server: Server) -> None:
        super().setup(model, server)
        if not self.refine:
            return
        if not isinstance(model.head, nn.Linear):
            raise BenchError(f"{self.name} retrains the classifier, so the model must end in a linear layer.")
        shared = model.shared()
        for part, tensor in model.head.named_parameters():
            # Remembers which federated tensors are the head, since the server never sees the model.
            name = next(name for name in shared if shared[name].data_ptr() == tensor.data_ptr())
            server.state[f"head.{part}:{name}"] = torch.empty(0)
        head = _read_head(server)
        server.state["auxiliary"] = head
        shape = (len(head), self.virtual_features, head.shape[1] - 1)
        server.state["virtual"] = torch.randn(shape, device=head.device)

    def message(self, model: Classifier, client: Client, server: Server) -> Tensors:
        """Algorithm 1, lines 6 to 9: the prototypes, under the global extractor and h′."""
        message = super().message(model, client, server)
        if not self.refine:
            return message
        model.load_shared(_with_head(server))
        head = server.state["auxiliary"]
        for c, features in self._features_by_class(model, client).items():
            label = torch.tensor([c], device=head.device)
            [prototype] = head_gradients(head, features[None], label)
            message[f"prototype.{c}"] = prototype
        return message

    def aggregate(self, updates: Iterable[Update], server: Server) -> None:
        """Algorithm 2, lines 6 to 8."""
        prototypes = Average()

        def collecting() -> Iterator[Update]:
            for update in updates:
                prototypes.add(update.message, update.weight)
                yield update

        super().aggregate(collecting(), server)
        if not self.refine:
            return
        head = server.state["auxiliary"]
        virtual = server.state["virtual"].clone()
        means = prototypes.result()
        held = [c for c in range(len(head)) if f"prototype.{c}" in means]
        labels = torch.tensor(held, device=head.device)
        targets = torch.stack([means[f"prototype.{c}"] for c in held])
        virtual[labels] = self._match(virtual[labels], labels, head, targets)

        # Classes that no client has yet reported still hold noise, so the head does not learn from them.
        none_seen = torch.zeros(len(head), dtype=torch.bool, device=head.device)
        seen = server.state.get("seen", none_seen).clone()
        seen[labels] = True
        start = head if self.auxiliary else _read_head(server)
        head = self._retrain(start, virtual[seen], seen.nonzero()[:, 0], bias="bias" in _head_names(server))
        server.state |= {"auxiliary": head, "virtual": virtual, "seen": seen}
        if not self.auxiliary:
            server.weights = _with_head(server)

    def deploy(self, server: Server) -> Tensors:
        """Inference goes through h′."""
        weights = super().deploy(server)
        return _with_head(Server(weights, server.state)) if self.refine else weights

    def _features_by_class(self, model: Classifier, client: Client) -> dict[int, Tensor]:
        """For a sample of each class that the client holds, the features of all its views, one to a row."""
        order = torch.randperm(len(client.examples))
        labels = client.examples.labels.cpu()[order]
        samples = {c: order[labels == c][: self.prototype_examples] for c in labels.unique().tolist()}
        parts = []
        for rows in torch.cat(list(samples.values())).split(4 * client.settings.batch_size):
            batch = model.batch(client.examples[rows])
            views = self.views(batch.x, client.attack(model, batch))
            with torch.no_grad():
                features = [model.features(x, batch.mask).float() for x in views]
            parts.append(torch.stack(features, 1))
        by_class = torch.cat(parts).split([len(rows) for rows in samples.values()])
        return {c: features.flatten(0, 1) for c, features in zip(samples, by_class, strict=True)}

    def _match(self, virtual: Tensor, labels: Tensor, head: Tensor, prototypes: Tensor) -> Tensor:
        """Equations 8 and 9: moves each class's virtual features until their gradient is its prototype."""
        virtual = virtual.requires_grad_()
        optimizer = torch.optim.Adam([virtual], self.matching_lr, fused=True)
        for _ in range(self.matching_steps):
            optimizer.zero_grad()
            mismatch = head_gradients(head, virtual, labels) - prototypes
            mismatch.square().sum().backward()
            optimizer.step()
        return virtual.detach()

    def _retrain(self, head: Tensor, virtual: Tensor, labels: Tensor, *, bias: bool) -> Tensor:
        """Equation 10: gradient descent on the cross-entropy of the balanced virtual features."""
        for _ in range(self.retraining_steps):
            head = head - self.retraining_lr * head_gradients(head, virtual, labels).mean(0)
            head[:, -1] *= bias
        return head


def head_gradients(head: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """For K sets of M features, each of one class: the gradient of each set's mean cross-entropy in the head.

    In closed form it is the mean of (p − onehot(y)) ⊗ [features, 1].
    """
    p = nn.functional.linear(features, head[:, :-1], head[:, -1]).softmax(2)
    errors = p - one_hot(labels, len(head))[:, None]
    errors = errors.transpose(1, 2) / features.shape[1]
    of_weight = errors @ features
    of_bias = errors.sum(2, keepdim=True)
    return torch.cat([of_weight, of_bias], 2)


def _head_names(server: Server) -> dict[str, str]:
    """The names of the head's `weight` and `bias` among the federated tensors."""
    names = {}
    for key in server.state:
        if key.startswith("head."):
            part, name = key.removeprefix("head.").split(":", 1)
            names[part] = name
    return names


def _read_head(server: Server) -> Tensor:
    """The global head h, in the form of h′."""
    names = _head_names(server)
    weight = server.weights[names["weight"]].float()
    if "bias" not in names:
        return pad(weight, (0, 1))
    bias = server.weights[names["bias"]]
    return torch.cat([weight, bias[:, None]], 1)


def _with_head(server: Server) -> Tensors:
    """The global weights with h′ in place of h."""
    head = server.state["auxiliary"]
    parts = {"weight": head[:, :-1], "bias": head[:, -1]}
    return server.weights | {name: parts[part].clone() for part, name in _head_names(server).items()}
