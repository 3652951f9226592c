"""What differs between kinds of input. Nothing here imports torch."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bench.core.classifier import Classifier
    from bench.core.examples import Examples, Source
    from bench.settings import Settings

_HOMES = {"image": "bench.images.modality", "text": "bench.text.modality"}
MODALITIES = tuple(_HOMES)

HUB_REVISION = "revision"
FOLDER_CONTENT = "folder"


class Modality:
    """Each modality's folder has one instance, whose methods import their heavy libraries only when called."""

    defaults: Mapping[str, Any]
    """The settings whose default differs from that of `Settings`."""
    libraries: tuple[str, ...]
    """Those whose versions a record names."""
    board_title: str
    has_pixels: bool
    """Whether attacks act on the inputs themselves, in [0, 1], so that their results can be saved and drawn."""
    random_start: bool
    """Whether the training attack starts at a random point of the ball, and not at its centre."""
    tracks_misclassified: bool
    """Whether training curves attack the examples that are wrong when clean, too."""
    cheap_passes: bool
    """Whether a pass is so cheap that black-box attacks are affordable, and one thread is enough for a run."""

    def check_radius(self, norm: str, eps: float) -> None:
        """Raises a ValueError for a radius that can only be a mistake."""

    def mixes_precision(self, settings: "Settings") -> bool:
        """Whether training runs under autocast."""
        return False

    def verdict_precision(self, settings: "Settings", *, on_gpu: bool) -> str:
        """The coarsest arithmetic that may have given a record's verdicts."""
        raise NotImplementedError

    def load_source(self, settings: "Settings") -> "Source":
        raise NotImplementedError

    def check_model(self, settings: "Settings") -> dict[str, str]:
        """Refuses a model that cannot be had, without loading weights.

        It returns hashes of what identifies the model beyond its name, such as the parts of a user's code.
        """
        raise NotImplementedError

    def build_model(self, settings: "Settings", like: "Examples", class_names: list[str]) -> "Classifier":
        """An untrained model for inputs `like` these, on the CPU, drawn from torch's global generator."""
        raise NotImplementedError

    def build_miniature(self, settings: "Settings", like: "Examples", class_names: list[str]) -> "Classifier":
        """A model that runs the same code, and can take a few steps on any CPU."""
        return self.build_model(settings, like, class_names)

    def made_up_examples(self, settings: "Settings", like: "Examples", labels: list[int]) -> "Examples":
        """Examples for the miniature, drawn from torch's global generator."""
        raise NotImplementedError


def modality_named(name: str) -> Modality:
    modality: Modality = import_module(_HOMES[name]).MODALITY
    return modality


def modality_of(settings: "Settings") -> Modality:
    return modality_named(settings.modality)


def load_source(settings: "Settings") -> "Source":
    return modality_of(settings).load_source(settings)
