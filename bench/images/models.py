"""Image models that a suite names: a built-in, FILE.py:FUNCTION, an entry point, a torchvision name or a Hub id."""

import inspect
import re
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench.core.classifier import Classifier
from bench.errors import BenchError, unknown
from bench.images.networks import IMAGE_MODELS, Centre, Shape
from bench.loading.modules import UserClassifier, borrowed, materialise
from bench.plugins.files import describe, load_file
from bench.plugins.registry import load_entry_point
from bench.plugins.versions import parts_of

VERSIONS: dict[str, int] = {}
"""Of the built-in networks whose numbers have moved. The others are at version 1."""

_FUNCTION = re.compile(r"(.+\.py)(?::(\w*))?", re.IGNORECASE)


def check_image_model(name: str) -> dict[str, str]:
    if name in IMAGE_MODELS:
        return {"version": f"{name} {VERSIONS[name]}"} if name in VERSIONS else {}
    if function := user_function(name):
        return parts_of(function)
    if name in torchvision_names():
        return {}
    if is_hub_model(name):
        from bench.loading.hub_image_models import check_hub_model
        from bench.loading.hub_models import identifying_parts

        check_hub_model(name)
        return identifying_parts(name)
    raise unknown("model", name, [*IMAGE_MODELS, *installed_models(), *torchvision_names()])


def build_image_model(name: str, shape: Shape, classes: int) -> Classifier:
    if name in IMAGE_MODELS:
        return IMAGE_MODELS[name](shape, classes)
    if function := user_function(name):
        network = call_function(name, function, offered_arguments(shape, classes))
    elif name in torchvision_names():
        network = _torchvision(name, shape, classes)
    else:
        check_image_model(name)
        from bench.loading.hub_image_models import load_hub_model

        network = load_hub_model(name, classes)[0]
    if isinstance(network, Classifier):
        return network
    if isinstance(network, nn.Module):
        materialise(network, shape)
    with borrowed(network):
        model = UserClassifier(network, shape, classes)
    if model.classes != classes:
        raise BenchError(
            f"The model '{name}' has {model.classes} outputs, and the data has {classes} classes. "
            "A function with a parameter named num_classes is given their number."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BenchError(f"The model '{name}' has no weights that can be trained.")
    return model


def user_function(name: str) -> Callable[..., Any] | None:
    """The function that `FILE.py:FUNCTION` or an entry point names; None for any other name."""
    if found := _FUNCTION.fullmatch(name):
        module = load_file(Path(found[1]))
        members = vars(module)
        own = [key for key, each in members.items() if getattr(each, "__module__", None) == module.__name__]
        if not found[2]:
            raise BenchError(
                f"Name the function that builds the model, as in {found[1]}:{(own or ['build'])[-1]}."
            )
        if found[2] not in members:
            raise unknown(f"function of {found[1]}", found[2], own)
        function = members[found[2]]
    elif point := installed_models().get(name):
        function = load_entry_point(point)
    else:
        return None
    if isinstance(function, nn.Module) or not callable(function):
        raise BenchError(f"'{name}' must be a function or a class that returns a new nn.Module.")
    checked: Callable[..., Any] = function
    return checked


def offered_arguments(shape: Shape, classes: int) -> dict[str, object]:
    counts = dict.fromkeys(("num_classes", "n_classes", "classes"), classes)
    return counts | {"shape": shape, "in_channels": shape[0]}


def call_function(
    name: str, function: Callable[..., Any], offered: Mapping[str, object], *, keep_defaults: bool = False
) -> Any:
    """Calls it with those of the `offered` arguments that it names."""
    arguments = {}
    for key, parameter in inspect.signature(function).parameters.items():
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        required = parameter.default is parameter.empty and not variadic
        if key in offered and (required or not keep_defaults):
            arguments[key] = offered[key]
        elif required:
            raise BenchError(f"'{name}' needs the argument '{key}'. It can be given: {', '.join(offered)}.")
    try:
        return function(**arguments)
    except Exception as error:
        raise BenchError(f"Cannot build the model '{name}'. {describe(error)}") from error


def is_hub_model(name: str) -> bool:
    return Path(name).is_dir() or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def torchvision_names() -> list[str]:
    from torchvision import models

    return list(models.list_models(module=models))


def installed_models() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="fedrobustbench.models")}


class ThreeChannels(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.expand(-1, 3, -1, -1)


def _torchvision(name: str, shape: Shape, classes: int) -> nn.Module:
    """The architecture with fresh weights, behind our usual centring."""
    from torchvision import models

    options: dict[str, object] = {"num_classes": classes}
    if name in ("googlenet", "inception_v3"):
        options |= {"aux_logits": False, "init_weights": True}
    elif name.startswith("vit_"):
        options["image_size"] = shape[1]
    network = call_function(name, lambda: models.get_model(name, **options), {})
    return nn.Sequential(Centre(), ThreeChannels(), network)
