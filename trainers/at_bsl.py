"""AT-BSL (Yue et al., 2024), with each client's own class counts."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client, Defence

_IMAGES_PER_DRAW = 8


@dataclass
class ATBSL(Defence):
    """Adversarial training with the balanced softmax loss, on strongly augmented images."""

    name = "at-bsl"
    strong_augmentation: bool = True

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        if self.strong_augmentation and client.settings.modality == "image":
            batch = replace(batch, x=rand_augment(batch.x))
        return cross_entropy(model(client.attack(model, batch), batch.mask) + client.log_counts, batch.y)


def rand_augment(images: Tensor) -> Tensor:
    """RandAugment(2, 8). A draw serves several images, since one per image costs more than a light model's step."""
    from torchvision.transforms.v2 import RandAugment

    augment = RandAugment(num_ops=2, magnitude=8)
    return torch.cat([augment(part) for part in (images * 255).round().byte().split(_IMAGES_PER_DRAW)]) / 255
