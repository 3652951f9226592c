"""The norms in which a perturbation is bounded. `axes` are those over which one norm is taken."""

import torch
from torch import Tensor

from bench.errors import unknown

Axes = tuple[int, ...]


class Norm(str):
    """The geometry of a ball. A norm equals its name, so `threat.norm == "linf"` holds."""

    __slots__ = ()
    library_name: str
    """What AutoAttack and torchattacks call it."""

    def direction(self, gradient: Tensor, axes: Axes) -> Tensor:
        """The step of unit norm that raises the objective most."""
        raise NotImplementedError

    def project(self, candidate: Tensor, x: Tensor, eps: float, axes: Axes) -> Tensor:
        """A new tensor with the point of the ball around `x` that is nearest to `candidate`."""
        raise NotImplementedError

    def random_perturbation(self, x: Tensor, eps: float, axes: Axes) -> Tensor:
        raise NotImplementedError


class Linf(Norm):
    library_name = "Linf"

    def direction(self, gradient: Tensor, axes: Axes) -> Tensor:
        return gradient.sign()

    def project(self, candidate: Tensor, x: Tensor, eps: float, axes: Axes) -> Tensor:
        return torch.maximum(candidate, x - eps).clamp_max_(x + eps)

    def random_perturbation(self, x: Tensor, eps: float, axes: Axes) -> Tensor:
        return torch.empty_like(x).uniform_(-eps, eps)


class L2(Norm):
    library_name = "L2"

    def direction(self, gradient: Tensor, axes: Axes) -> Tensor:
        tiny = torch.finfo(gradient.dtype).tiny
        gradient = gradient.nan_to_num(0.0)
        # Scaled first, so that the squares of a tiny gradient do not round to zero.
        gradient = gradient / gradient.abs().amax(axes, keepdim=True).clamp_min(tiny)
        return gradient / _length(gradient, axes).clamp_min(tiny)

    def project(self, candidate: Tensor, x: Tensor, eps: float, axes: Axes) -> Tensor:
        delta = candidate - x
        length = _length(delta, axes)
        on_the_sphere = x + delta * (eps / length.clamp_min(1e-30))
        return torch.where(length > eps, on_the_sphere, candidate)

    def random_perturbation(self, x: Tensor, eps: float, axes: Axes) -> Tensor:
        """A uniform direction and a uniform radius."""
        direction = self.direction(torch.randn_like(x), axes)
        radius = eps * torch.rand_like(_length(direction, axes))
        return direction.mul_(radius)


_NORMS: dict[str, Norm] = {norm: norm for norm in (Linf("linf"), L2("l2"))}


def norm_named(name: str) -> Norm:
    if name.lower() not in _NORMS:
        raise unknown("norm", name, _NORMS)
    return _NORMS[name.lower()]


def _length(delta: Tensor, axes: Axes) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(delta, dim=axes, keepdim=True)
    return length
