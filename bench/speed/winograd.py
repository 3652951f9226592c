"""A 3×3 convolution in a quarter of the multiplications: Lavin and Gray's F(4×4, 3×3), as matrix products."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

# Narrower layers spend the gain on the transforms. Wider ones would hold too much: a kernel grows fourfold.
_CHANNELS = range(128, 641)


def _transforms() -> list[Tensor]:
    """Toom-Cook on five points and infinity, for both axes at once. The error is about 2e-6 of the output."""
    points = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64)

    def evaluation(terms: int) -> Tensor:
        return torch.cat([torch.linalg.vander(points, N=terms), torch.eye(terms, dtype=points.dtype)[-1:]])

    one_axis = evaluation(6).inverse().T, evaluation(3), evaluation(4).T
    return [torch.kron(each.contiguous(), each.contiguous()).float() for each in one_axis]


_INPUT, _KERNEL, _OUTPUT = _transforms()


class WinogradConv2d(nn.Conv2d):
    """The same function as `nn.Conv2d`. Plain inference stays torch's own, unless the layer is frozen."""

    _frozen_kernel: Tensor | None = None

    def freeze(self) -> None:
        """Transforms the weights once, for a copy whose weights never change."""
        self._frozen_kernel = self._kernel().detach()

    def forward(self, input: Tensor) -> Tensor:
        if not (input.requires_grad or self._frozen_kernel is not None) or not self._pays(input):
            return super().forward(input)
        (n, channels, _, _) = input.shape
        (height, width) = self._output_size(input)
        top, left = cast("tuple[int, int]", self.padding)
        margins = (0, 0, left, left + -width % 4, top, top + -height % 4)
        x = input.permute(0, 2, 3, 1)
        tiles = _Tiles.apply(pad(x, margins) if any(margins) else x)
        rows, columns = tiles.shape[1:3]
        kernel = self._kernel() if self._frozen_kernel is None else self._frozen_kernel
        product = _each(_INPUT, tiles.view(-1, 36, channels)).transpose(0, 1) @ kernel
        y = _each(_OUTPUT, product.transpose(0, 1)).view(n, rows, columns, 4, 4, -1)
        y = y.transpose(2, 3).reshape(n, 4 * rows, 4 * columns, -1)
        y = y[:, :height, :width].permute(0, 3, 1, 2)
        # Not a view, since an in-place ReLU on one would copy its gradient.
        return y.clone() if self.bias is None else y + self.bias[:, None, None]

    def _kernel(self) -> Tensor:
        return (_KERNEL @ self.weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, self.in_channels, -1)

    def _output_size(self, x: Tensor) -> list[int]:
        return [x.shape[2 + axis] + 2 * int(self.padding[axis]) - 2 for axis in (0, 1)]

    def _pays(self, x: Tensor) -> bool:
        if not x.is_cpu or x.ndim != 4 or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return False
        height, width = self._output_size(x)
        tiles = -(-height // 4) * -(-width // 4)
        enough = 32 if self._frozen_kernel is None else 4
        return 0 < 10 * tiles <= height * width and len(x) * tiles >= enough


def use_winograd(model: nn.Module) -> list[WinogradConv2d]:
    """Turns the model's suitable layers into `WinogradConv2d` in place, and returns them."""
    layers = list(filter(_suits, model.modules()))
    for layer in layers:
        layer.__class__ = WinogradConv2d
    return cast("list[WinogradConv2d]", layers)


def _suits(module: nn.Module) -> bool:
    return (
        type(module) in (nn.Conv2d, WinogradConv2d)
        and isinstance(module, nn.Conv2d)
        and (module.kernel_size, module.stride, module.dilation, module.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and module.in_channels in _CHANNELS
        and module.out_channels in _CHANNELS
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
        and module.weight.is_cpu
        and module.weight.dtype == torch.float32
    )


def _each(transform: Tensor, tiles: Tensor) -> Tensor:
    """A small product per tile stays in the cache, where one wide product does not."""
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)


def _windows(x: Tensor) -> Tensor:
    return x.unfold(1, 6, 4).unfold(2, 6, 4).movedim(3, 5)


class _Tiles(torch.autograd.Function):
    """Overlapping 6×6 windows of N×H×W×C. Four block sums are quicker than `unfold`'s own gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return _windows(x).contiguous()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (gradient,) = gradients
        total = gradient.new_zeros(ctx.shape)
        for rows in (slice(4), slice(4, 6)):
            for columns in (slice(4), slice(4, 6)):
                _windows(total)[..., rows, columns, :].add_(gradient[..., rows, columns, :])
        return total
