"""Images, as the rest of the package sees them."""

from typing import TYPE_CHECKING

from bench.core.modality import Modality

if TYPE_CHECKING:
    from bench.core.classifier import Classifier
    from bench.core.examples import Examples, Source
    from bench.settings import Settings

# These networks take images of any size, and are slow on whole ones.
_MINIATURE_SIDES = {"resnet18-cifar": 12}


class Images(Modality):
    defaults = {}
    libraries = ("torchvision", "pyautoattack")
    board_title = "Leaderboard"
    has_pixels = True
    random_start = True
    tracks_misclassified = False
    cheap_passes = True

    def check_radius(self, norm: str, eps: float) -> None:
        if norm == "linf" and eps > 1:
            raise ValueError(f"eps = {eps:g} is more than the pixel range [0, 1]. Did you mean {eps:g}/255?")

    def mixes_precision(self, settings: "Settings") -> bool:
        return settings.precision == "bf16"

    def verdict_precision(self, settings: "Settings", *, on_gpu: bool) -> str:
        """However a model was trained, it is evaluated in float32. Format 1 let a GPU use TF32 for that."""
        return "tf32" if on_gpu else "fp32"

    def load_source(self, settings: "Settings") -> "Source":
        from bench.images.data_sets import IMAGE_NAMES, load_image_set

        if settings.data in IMAGE_NAMES:
            settings.refuse_own_data_keys()
            return load_image_set(settings.data)
        from bench.images.own_data import load_user_images

        return load_user_images(settings)

    def check_model(self, settings: "Settings") -> dict[str, str]:
        from bench.images.models import check_image_model

        return check_image_model(settings.model)

    def build_model(self, settings: "Settings", like: "Examples", class_names: list[str]) -> "Classifier":
        from bench.images.models import build_image_model

        return build_image_model(settings.model, tuple(like.inputs.shape[1:]), len(class_names))

    def made_up_examples(self, settings: "Settings", like: "Examples", labels: list[int]) -> "Examples":
        import torch

        from bench.core.examples import Examples

        shape = like.inputs.shape[1:]
        if side := _MINIATURE_SIDES.get(settings.model):
            shape = torch.Size([shape[0], side, side])
        pixels = torch.randint(256, (len(labels), *shape), dtype=torch.uint8)
        return Examples(pixels if like.inputs.dtype == torch.uint8 else pixels / 255, torch.tensor(labels))


MODALITY = Images()
