"""AT-BSL (Yue et al., 2024), with each client's own class counts."""

from dataclasses import dataclass, replace

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import Batch, Classifier, Client

from .start import ChosenStart


@dataclass
class ATBSL(ChosenStart):
    """Adversarial training with the balanced softmax loss, on strongly augmented images."""

    name = "at-bsl"
    version = 1
    strong_augmentation: bool = True
    images_per_draw: PositiveInt = 8
    """How many images share a draw of RandAugment. The authors' 1 costs more than a light model's step."""

    def loss(self, model: Classifier, batch: Batch, client: Client) -> Tensor:
        if self.strong_augmentation and client.settings.modality == "image":
            batch = replace(batch, x=rand_augment(batch.x, self.images_per_draw))
        x_adv = self.adversarial_inputs(model, batch, client)
        return cross_entropy(model(x_adv, batch.mask) + client.log_counts, batch.y)


def rand_augment(images: Tensor, images_per_draw: int) -> Tensor:
    """RandAugment(2, 8), on pixels in [0, 1]."""
    from torchvision.transforms.v2 import RandAugment

    augment = RandAugment(num_ops=2, magnitude=8)
    parts = (images * 255).round().byte().split(images_per_draw)
    return torch.cat([augment(part) for part in parts]) / 255
