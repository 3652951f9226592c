"""A first convolution whose input gradient is quick on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import fold


class StemConv2d(nn.Conv2d):
    """The same function as `nn.Conv2d`.

    Ordinary training never needs the gradient in the image, and oneDNN's kernel for it wastes most of each
    vector on three channels. Attacks need it at every step, so it is computed as a matrix product.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (input.requires_grad and torch.is_grad_enabled() and input.is_cpu and input.ndim == 4):
            return super().forward(input)
        output: Tensor = _ImageGradient.apply(super().forward(input.detach()), input, self.weight, self)
        return output


def is_stem(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and module.in_channels <= 4
        and module.out_channels >= 64
        and module.groups == 1
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


class _ImageGradient(torch.autograd.Function):
    """Passes the convolution's output on, and adds the path from it back to the image."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, image: Tensor, weight: Tensor, conv: nn.Conv2d) -> Tensor:
        ctx.mark_dirty(output)
        ctx.save_for_backward(weight)
        ctx.geometry = (image.shape[2:], conv.kernel_size, conv.dilation, conv.padding, conv.stride)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (gradient,) = gradients
        (weight,) = ctx.saved_tensors
        patches = gradient.flatten(2).transpose(1, 2) @ weight.flatten(1).to(gradient.dtype)
        return gradient, fold(patches.transpose(1, 2), *ctx.geometry), None, None
