"""Image classifiers from the Hugging Face Hub, with their preprocessing moved inside."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image
from transformers import AutoImageProcessor, AutoModelForImageClassification

from bench.errors import BenchError
from bench.loading.hub_models import load_config, model_file, reading, revision


class ProcessedModel(nn.Module):
    """A trained classifier behind its own processor, which resizes, crops and normalises."""

    input_dtype = torch.float32
    default_processor: Any = None
    """The one that an owner gets, if `processor` is its stand-in with a gradient."""

    def __init__(self, network: Any, processor: Any, channels: int) -> None:
        super().__init__()
        self.network = network
        self.processor = processor
        self.channels = channels
        self._checked_shapes: set[tuple[int, ...]] = set()
        # The processor's two ways are compared on a picture whose channels and corners all differ.
        ramp = torch.linspace(0, 1, 64).expand(64, 64)
        picture = torch.stack([ramp, ramp.T, 1 - ramp])[None, :channels]
        expected = _from_8_bit(processor, picture)
        if (self._from_floats(picture) - expected).abs().mean() > 0.05 * expected.std():
            raise BenchError(
                f"{type(processor).__name__} treats floats and 8-bit images differently, so it cannot be given "
                "adversarial images. Write a function that returns the model with its preprocessing inside."
            )

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(-1, self.channels, -1, -1) if x.shape[1] == 1 else x
        self._check_stand_in(tuple(x.shape[1:]))
        values = self._from_floats(x)
        # Resizing 8-bit images rounds and clips. An owner's images are such, and get just that treatment.
        levels = 255 * x.data
        is_8_bit = ((levels - levels.round().clamp(0, 255)).abs() < 1e-3).flatten(1).all(1)
        if is_8_bit.any():
            exact = values.data.clone()
            exact[is_8_bit] = _from_8_bit(self.processor, x.data[is_8_bit]).to(exact)
            values = exact + (values - values.data)
        logits: Tensor = self.network(pixel_values=values.to(self.network.dtype)).logits
        return logits

    def _check_stand_in(self, shape: tuple[int, ...]) -> None:
        """At some sizes, the two round a crop's edge differently."""
        if self.default_processor is None or shape in self._checked_shapes:
            return
        noise = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
        expected = _from_8_bit(self.default_processor, noise)
        if (_from_8_bit(self.processor, noise) - expected).abs().mean() > 0.05 * expected.std():
            raise BenchError(
                f"In transformers {transformers.__version__}, this model's processor has no gradient, and its fast "
                f"form treats images of shape {shape} differently. Upgrade to transformers 5."
            )
        self._checked_shapes.add(shape)

    def _from_floats(self, x: Tensor) -> Tensor:
        if hasattr(self.processor, "val_transforms"):  # timm's, which takes tensors in [0, 1].
            answer = self.processor(x, return_tensors="pt")
        else:
            answer = self.processor(255 * x, return_tensors="pt", input_data_format="channels_first")
        values: Tensor = answer["pixel_values"].to(x)
        return values


class FineTunedModel(nn.Module):
    """A model to train. It sees the whole image, resized to its input and normalised as its processor does."""

    scale: Tensor
    offset: Tensor

    def __init__(self, network: nn.Module, processor: Any, channels: int) -> None:
        super().__init__()
        self.network = network
        # Read off black and white, since each processor has its own names for its scaling.
        black = _from_8_bit(processor, torch.zeros(1, channels, 64, 64))
        white = _from_8_bit(processor, torch.ones(1, channels, 64, 64))
        self.size = tuple(black.shape[-2:]) if getattr(processor, "do_resize", True) else None
        self.register_buffer("offset", black.mean((2, 3), keepdim=True), persistent=False)
        self.register_buffer("scale", (white - black).mean((2, 3), keepdim=True), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.size and x.shape[-2:] != self.size:
            shrinks = x.shape[-1] > self.size[1]
            x = nn.functional.interpolate(x, self.size, mode="bilinear", antialias=shrinks)
        logits: Tensor = self.network(pixel_values=x * self.scale + self.offset).logits
        return logits


def _from_8_bit(processor: Any, x: Tensor) -> Tensor:
    pictures = [to_pil_image(each) for each in (255 * x).round().to("cpu", torch.uint8)]
    values: Tensor = processor(pictures, return_tensors="pt")["pixel_values"].float()
    return values


def check_hub_model(name: str) -> str:
    if b'"pretrained_cfg"' in model_file(name, "config.json").read_bytes() and not find_spec("timm"):
        raise BenchError(f"The model '{name}' needs the timm library. Run: pip install timm")
    config = load_config(name)
    if type(config) not in AutoModelForImageClassification._model_mapping:
        raise BenchError(f"The model '{name}' is a {config.model_type}, which does not classify images.")
    return revision(name)


def load_hub_model(name: str, classes: int | None = None) -> tuple[nn.Module, list[str] | None]:
    """With `classes`, a model to train, whose head may be new. Without, the trained one and its labels."""
    version = check_hub_model(name)
    config = load_config(name)
    options: dict[str, Any] = {
        "revision": None if Path(name).is_dir() else version,
        "trust_remote_code": False,
    }
    if classes is not None:
        config.num_labels = classes
    # Before version 5, the default processors work in NumPy, and so have no gradient.
    in_torch: dict[str, Any] = {}
    if classes is None and transformers.__version__.startswith("4."):
        in_torch["use_fast"] = True
    with reading(name):
        processor = AutoImageProcessor.from_pretrained(name, **options, **in_torch)
        network, report = AutoModelForImageClassification.from_pretrained(
            name,
            config=config,
            dtype="auto" if classes is None else torch.float32,
            ignore_mismatched_sizes=classes is not None,
            output_loading_info=True,
            **options,
        )
        wrapper = ProcessedModel if classes is None else FineTunedModel
        model = wrapper(network, processor, getattr(config, "num_channels", 3))
        if in_torch:
            model.default_processor = AutoImageProcessor.from_pretrained(name, **options)
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    if classes is None and missing:
        raise BenchError(
            f"The model '{name}' is not a trained classifier: it has no weights for {missing[0]}."
        )
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    return model, None if names[0] == "LABEL_0" else names
