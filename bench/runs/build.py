"""From a run's settings to its model."""

import gc

import torch

from bench._util.seeding import seeded
from bench.core.classifier import Classifier
from bench.core.defence import Defence
from bench.core.modality import modality_of
from bench.data.split import Split
from bench.runs.gpus import default_device
from bench.settings import Settings
from bench.training.adapting import adapted


def build_model(settings: Settings, split: Split, seed: int, defence: Defence | None = None) -> Classifier:
    """The untrained model, on the device. Training and evaluation each build their own."""
    if torch.cuda.is_initialized():
        gc.collect()  # An earlier model may still fill the card.
    with seeded(seed, "model"):
        model = modality_of(settings).build_model(settings, split.train, split.class_names)
        if defence is not None:
            model = adapted(model, defence)
        return model.to(default_device())
