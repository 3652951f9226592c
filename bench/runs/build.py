"""From a suite's `model` setting to a classifier."""

import torch

from bench.core.classifier import Classifier
from bench.data.split import Split
from bench.images.networks import IMAGE_MODELS
from bench.runs.gpus import require_kernels
from bench.settings import Settings


def default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    require_kernels(0)
    return torch.device("cuda")


def check_model(settings: Settings) -> str:
    """Refuses a model that cannot be had, without loading weights.

    Returns what identifies the model beyond its name, such as the hash of the file that defines it.
    """
    if settings.modality == "text":
        from bench.text.models import check_text_model

        return check_text_model(settings)
    if settings.model in IMAGE_MODELS:
        return ""
    from bench.images.models import check_user_model

    return check_user_model(settings)


def build_model(settings: Settings, split: Split) -> Classifier:
    """An untrained model on the CPU, drawn from torch's global generator."""
    if settings.modality == "text":
        from bench.text.models import build_text_model

        return build_text_model(settings, split.class_names)
    shape = tuple(split.train.inputs.shape[1:])
    if settings.model in IMAGE_MODELS:
        return IMAGE_MODELS[settings.model](shape, len(split.class_names))
    from bench.images.models import build_user_model

    return build_user_model(settings, shape, split.class_names)
