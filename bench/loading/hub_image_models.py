"""Image classifiers from the Hugging Face Hub, with their preprocessing moved inside."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModelForImageClassification

from bench.errors import BenchError
from bench.loading.hub_models import load_config, model_file, reading, revision


class HubImageModel(nn.Module):
    """Resizes pixels in [0, 1] to the model's input, and normalises them as its image processor does."""

    scale: Tensor
    offset: Tensor

    def __init__(self, network: nn.Module, processor: Any, channels: int) -> None:
        super().__init__()
        self.network = network
        # Read off black and white, since each processor has its own names for its scaling.
        black, white = (
            processor(
                torch.full((channels, 64, 64), value, dtype=torch.uint8),
                return_tensors="pt",
                input_data_format="channels_first",
            )["pixel_values"].float()
            for value in (0, 255)
        )
        self.size = tuple(black.shape[-2:]) if getattr(processor, "do_resize", True) else None
        self.register_buffer("offset", black.mean((2, 3), keepdim=True), persistent=False)
        self.register_buffer("scale", (white - black).mean((2, 3), keepdim=True), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.size and x.shape[-2:] != self.size:
            shrinks = x.shape[-1] > self.size[1]
            x = nn.functional.interpolate(x, self.size, mode="bilinear", antialias=shrinks)
        logits: Tensor = self.network(pixel_values=x * self.scale + self.offset).logits
        return logits


def check_hub_model(name: str) -> str:
    if b'"pretrained_cfg"' in model_file(name, "config.json").read_bytes() and not find_spec("timm"):
        raise BenchError(f"The model '{name}' needs the timm library. Run: pip install timm")
    config = load_config(name)
    if type(config) not in AutoModelForImageClassification._model_mapping:
        raise BenchError(f"The model '{name}' is a {config.model_type}, which does not classify images.")
    return revision(name)


def load_hub_model(name: str, classes: int | None = None) -> tuple[nn.Module, list[str] | None]:
    """With `classes`, a model to train, whose head may be new. Without, the trained one and its labels."""
    version, config = check_hub_model(name), load_config(name)
    options: dict[str, Any] = {
        "revision": None if Path(name).is_dir() else version,
        "trust_remote_code": False,
    }
    if classes is not None:
        config.num_labels = classes
    with reading(name):
        processor = AutoImageProcessor.from_pretrained(name, **options)
        network, report = AutoModelForImageClassification.from_pretrained(
            name,
            config=config,
            dtype="auto" if classes is None else torch.float32,
            ignore_mismatched_sizes=classes is not None,
            output_loading_info=True,
            **options,
        )
        model = HubImageModel(network, processor, getattr(config, "num_channels", 3))
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    if classes is None and missing:
        raise BenchError(
            f"The model '{name}' is not a trained classifier: it has no weights for {missing[0]}."
        )
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    return model, None if names[0] == "LABEL_0" else names
