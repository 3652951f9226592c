"""Pooling rounds down, so many models compute features of last rows and columns that they then drop."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

Size = tuple[int, ...]
"""Height and width."""


def crop_input(module: nn.Module, size: Size, read: Size) -> RemovableHandle:
    """Makes `module` see only the top left `read` pixels of images of `size`. Its tensors keep their names."""
    return module.register_forward_pre_hook(_Crop(size, read))


@dataclass(frozen=True)
class _Crop:
    size: Size
    read: Size

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        images, *others = arguments
        # Cropped to fit, images of a wrong size would get an answer in place of an error.
        if images.shape[2:] != self.size:
            return arguments
        height, width = self.read
        return images[:, :, :height, :width], *others
