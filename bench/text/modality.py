"""Texts, as the rest of the package sees them."""

from typing import TYPE_CHECKING

from bench.core.modality import Modality

if TYPE_CHECKING:
    from bench.core.classifier import Classifier
    from bench.core.examples import Examples, Source
    from bench.settings import Settings

_WORDS = ("the", "film", "is", "good", "bad", "plot", "a", "story", "short", "great", "music", "text")


class Texts(Modality):
    """A language model holds its frozen weights in bf16 itself, and so needs no autocast."""

    # fedEAT's training, and no image attack.
    defaults = {
        "attacks": ("fgsm", "pgd-20", "cw"),
        "batch_size": 8,
        "lr": 2e-4,
        "optimizer": "adamw",
        "shard_size": 100,
        "train_steps": 1,
    }
    libraries = ("transformers", "peft")
    board_title = "Embedding attacks"
    has_pixels = False
    random_start = False
    tracks_misclassified = True
    cheap_passes = False

    def verdict_precision(self, settings: "Settings", *, on_gpu: bool) -> str:
        return settings.precision

    def load_source(self, settings: "Settings") -> "Source":
        from bench.text.source import load_text_source

        return load_text_source(settings)

    def check_model(self, settings: "Settings") -> dict[str, str]:
        from bench.text.models import check_text_model

        return check_text_model(settings)

    def build_model(self, settings: "Settings", like: "Examples", class_names: list[str]) -> "Classifier":
        from bench.text.models import build_text_model

        return build_text_model(settings, class_names)

    def build_miniature(self, settings: "Settings", like: "Examples", class_names: list[str]) -> "Classifier":
        from bench.text.miniature import miniature_classifier

        return miniature_classifier(settings, class_names)

    def made_up_examples(self, settings: "Settings", like: "Examples", labels: list[int]) -> "Examples":
        import torch

        from bench.core.examples import Examples

        texts = []
        for row in range(len(labels)):
            chosen = torch.randint(len(_WORDS), (3 + row % 4,)).tolist()
            texts.append((" ".join(_WORDS[index] for index in chosen),))
        return Examples.from_texts(texts, labels)


MODALITY = Texts()
