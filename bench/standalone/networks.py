"""The model of an evaluation, from a user's function and weights or from the Hub."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from bench._util.progress import Progress
from bench._util.seeding import seeded
from bench.errors import BenchError
from bench.images.models import call_function, is_hub_model, offered_arguments, user_function
from bench.loading.labels import class_count
from bench.loading.modules import materialise
from bench.loading.pixels import Pixels
from bench.loading.weight_files import load_weights
from bench.records.record import Record
from bench.runs.gpus import default_device
from bench.standalone.inputs import Inputs
from bench.standalone.options import Options


@dataclass(frozen=True)
class Network:
    """A model as it was handed over."""

    module: nn.Module
    tokenizer: Any = None
    names: Sequence[str] | None = None
    """Of its outputs, if it brings them."""
    record: Record | None = None
    """Of the run that trained it."""
    in_memory: bool = False
    """Its owner then passes the images as it takes them."""
    notes: tuple[str, ...] = ()


def check_model_name(name: str, weights: str | None) -> None:
    if user_function(name):
        return
    if Path(name).is_file() or not is_hub_model(name):
        raise BenchError(
            f"'{name}' is not a run's folder, FILE.py:FUNCTION or a Hub id. Weights need their architecture "
            "and its normalisation: write a function that returns the model, and pass the file as --weights."
        )
    if weights:
        raise BenchError("--weights goes with FILE.py:FUNCTION. A Hub model brings its own.")


def load_network(name: str, inputs: Inputs, options: Options, progress: Progress) -> Network:
    if function := user_function(name):
        classes = len(options.classes or ()) or class_count(inputs.labels)
        with seeded("model"):
            network = _from_function(name, function, inputs, classes)
    elif isinstance(inputs.x, Pixels):
        from bench.loading.hub_image_models import load_hub_model

        module, names = load_hub_model(name)
        network = Network(module, names=names, notes=("Images go through the model's own processor.",))
    else:
        from bench.text.models import load_text_model

        network = Network(*load_text_model(name))
    if options.weights and (unused := load_weights(network.module, options.weights)):
        progress.warn(
            f"The model has no place for these tensors of {options.weights}: {', '.join(unused[:5])}."
        )
    network.module.to(default_device())
    return network


def _from_function(name: str, function: Callable[..., Any], inputs: Inputs, classes: int) -> Network:
    if not isinstance(inputs.x, Pixels):
        built = call_function(name, function, {"num_classes": classes}, keep_defaults=True)
        if not isinstance(built, tuple) or len(built) != 2 or not isinstance(built[0], nn.Module):
            raise BenchError(f"The data holds texts, so '{name}' must return a model and its tokeniser.")
        return Network(*built)
    built = call_function(name, function, offered_arguments(inputs.x.shape, classes), keep_defaults=True)
    if not isinstance(built, nn.Module):
        raise BenchError(f"'{name}' must return a torch.nn.Module, but it returns a {type(built).__name__}.")
    materialise(built, inputs.x.shape)
    return Network(built)
