"""Image augmentation, a whole batch at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def crop_and_flip(images: Tensor, *, flip: bool) -> Tensor:
    """Zero padding of an eighth of the side (4 for CIFAR), a random crop and a random flip, in one gather."""
    n, channels, height, width = images.shape
    margin = max(1, min(height, width) // 8)
    device = images.device
    top, left = torch.randint(2 * margin + 1, (2, n, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    if flip:
        columns = torch.where(torch.rand(n, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = pad(images, (margin,) * 4).flatten(2)
    pixels = (rows[:, :, None] * (width + 2 * margin) + columns[:, None, :]).view(n, 1, -1)
    return padded.gather(2, pixels.expand(n, channels, -1)).view(n, channels, height, width)
