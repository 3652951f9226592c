"""A convolution and the 2×2 max-pooling after it as one step, whose input gradient is quick on a CPU.

Pooling leaves three quarters of the convolution's gradient zero, and oneDNN multiplies all of it. Here each
pooled value adds one shifted kernel to its patch of the input, which is what `embedding_bag` computes.
"""

from functools import lru_cache
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, embedding_bag, max_pool2d, pad, unfold

from bench.speed.stem import StemConv2d

_Pair = tuple[int, ...]
# With more weights, the shifted kernels no longer fit the cache.
_MOST_WEIGHTS = 16_384
_SHIFTS = ((0, 0), (0, 1), (1, 0), (1, 1))


class PooledConvolution(nn.Module):
    """The same function as `max_pool2d(conv(x), 2)`, for a copy that attacks search on."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        if _is_attacked(x, self.conv):
            return _pooled(x, self.conv)
        return _block_maxima(self.conv(x)) if _is_plain_cpu_batch(x) else max_pool2d(self.conv(x), 2)


class PoolingSequential(nn.Sequential):
    """The same function as `nn.Sequential`. Under attack, it runs a convolution and its pooling as one."""

    def forward(self, input: Tensor) -> Tensor:
        x = input
        waiting = list(self)
        while waiting:
            layer = waiting.pop(0)
            if waiting and suits_pooling(layer) and halves(waiting[0]) and _is_attacked(x, layer):
                x = _pooled(x, layer)
                waiting.pop(0)
            else:
                x = layer(x)
        return x


def suits_pooling(conv: nn.Module | None) -> TypeGuard[nn.Conv2d]:
    return (
        type(conv) in (nn.Conv2d, StemConv2d)
        and isinstance(conv, nn.Conv2d)
        and conv.weight.numel() <= _MOST_WEIGHTS
        and (conv.stride, conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), (1, 1), 1, "zeros")
        and not isinstance(conv.padding, str)
        and not _is_hooked(conv)
    )


def halves(pool: nn.Module | None) -> bool:
    """Whether the layer takes the maximum of plain 2×2 blocks."""
    return (
        type(pool) is nn.MaxPool2d
        and (pool.kernel_size, pool.stride) in ((2, 2), ((2, 2), (2, 2)))
        and (pool.padding, pool.dilation, pool.ceil_mode, pool.return_indices) == (0, 1, False, False)
        and not _is_hooked(pool)
    )


def _is_hooked(layer: nn.Module) -> bool:
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return any(hooks) or "forward" in vars(layer)


def _is_plain_cpu_batch(x: Tensor) -> bool:
    return (
        type(x) is Tensor
        and not torch.compiler.is_compiling()
        and x.is_cpu
        and x.ndim == 4
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


def _is_attacked(x: Tensor, conv: nn.Conv2d) -> bool:
    """Whether the input's gradient is wanted, and not the weights'."""
    is_frozen = not any(parameter.requires_grad for parameter in conv.parameters())
    return _is_plain_cpu_batch(x) and x.requires_grad and torch.is_grad_enabled() and is_frozen


def _pooled(x: Tensor, conv: nn.Conv2d) -> Tensor:
    pooled: Tensor = _Pooled.apply(x, conv.weight, conv.bias, conv.padding)
    return pooled


def _block_maxima(x: Tensor) -> Tensor:
    """`max_pool2d` without the indices, which torch works out even when nothing needs them."""
    if x.requires_grad:
        return max_pool2d(x, 2)
    rows = torch.maximum(x[:, :, :-1:2], x[:, :, 1::2])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: _Pair) -> Tensor:
        convolved = conv2d(x, weight, bias, padding=padding)
        pooled, places = max_pool2d(convolved, 2, return_indices=True)
        ctx.save_for_backward(weight, places)
        ctx.geometry = x.shape, padding, convolved.shape[3]
        result: Tensor = pooled
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = gradients
        weight, places = ctx.saved_tensors
        (images, channels, height, width), padding, convolved_width = ctx.geometry
        outputs, _, kernel_height, kernel_width = weight.shape
        patch = kernel_height + 1, kernel_width + 1

        # A block's winner lies 0, 1, W or W + 1 places after its first value. The other rows stay unread.
        kernel = weight.permute(0, 2, 3, 1)
        shifted = weight.new_empty(convolved_width + 2, outputs, *patch, channels)
        for down, right in _SHIFTS:
            shifted[down * convolved_width + right] = pad(kernel, (0, 0, right, 1 - right, down, 1 - down))
        offsets = _row_offsets(places.shape[1:], convolved_width)
        rows = torch.add(offsets, places.permute(0, 2, 3, 1), alpha=outputs)
        patches = embedding_bag(
            rows.reshape(-1, outputs),
            shifted.flatten(2).flatten(0, 1),
            mode="sum",
            per_sample_weights=gradient.permute(0, 2, 3, 1).reshape(-1, outputs),
        )

        pixels = _patch_pixels((channels, height, width), patch, padding)
        total = gradient.new_zeros(images, 1 + height * width * channels)
        total.scatter_add_(1, pixels.expand(images, -1), patches.view(images, -1))
        return total[:, 1:].view(images, height, width, channels).permute(0, 3, 1, 2), None, None, None


@lru_cache(maxsize=16)
def _row_offsets(pooled_shape: _Pair, convolved_width: int) -> Tensor:
    """What to add to C times a winner's place, to get its row among the shifted kernels."""
    channels, height, width = pooled_shape
    first_places = 2 * (convolved_width * torch.arange(height)[:, None] + torch.arange(width))
    return torch.arange(channels) - channels * first_places[:, :, None]


@lru_cache(maxsize=16)
def _patch_pixels(shape: _Pair, patch: _Pair, padding: _Pair) -> Tensor:
    """Which value of an H×W×C input each value of each patch is, counted from 1. The padding is 0."""
    channels, height, width = shape
    numbers = torch.arange(1, 1 + channels * height * width, dtype=torch.float64)
    image = numbers.view(1, height, width, channels).permute(0, 3, 1, 2)
    patches = unfold(image, patch, padding=padding, stride=2).long()
    return patches.view(channels, patch[0] * patch[1], -1).permute(2, 1, 0).flatten()
