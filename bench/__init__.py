"""A benchmark for the adversarial robustness of federated learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bench._util.files import cache_folder as cache_folder
    from bench.api import add_attacks as add_attacks
    from bench.api import evaluate as evaluate
    from bench.api import export as export
    from bench.api import render as render
    from bench.api import results as results
    from bench.api import run as run
    from bench.core.attack import Attack as Attack
    from bench.core.attack import EditAttack as EditAttack
    from bench.core.attack import PairedAttack as PairedAttack
    from bench.core.attack import PairedSet as PairedSet
    from bench.core.attack import Target as Target
    from bench.core.classifier import Classifier as Classifier
    from bench.core.classifier import Wrapper as Wrapper
    from bench.core.classifier import eval_mode as eval_mode
    from bench.core.client import Client as Client
    from bench.core.defence import Defence as Defence
    from bench.core.examples import Batch as Batch
    from bench.core.examples import Examples as Examples
    from bench.core.examples import Text as Text
    from bench.core.losses import kl_divergence as kl_divergence
    from bench.core.losses import log_odds as log_odds
    from bench.core.losses import margin as margin
    from bench.core.server import Average as Average
    from bench.core.server import Server as Server
    from bench.core.server import Tensors as Tensors
    from bench.core.server import Update as Update
    from bench.core.threat import Rows as Rows
    from bench.core.threat import Threat as Threat
    from bench.errors import BenchError as BenchError
    from bench.errors import missing_extra as missing_extra
    from bench.errors import unknown as unknown
    from bench.loading.downloads import data_file as data_file
    from bench.records.record import Record as Record
    from bench.settings import Settings as Settings
    from bench.settings import Share as Share
    from bench.standalone.result import Result as Result
    from bench.training.local import train_client as train_client
    from bench.training.miniature import in_miniature as in_miniature

# Names load on first use, so that reports and help never pay for importing torch.
_HOMES = {
    "api": ["add_attacks", "evaluate", "export", "render", "results", "run"],
    "core.attack": ["Attack", "EditAttack", "PairedAttack", "PairedSet", "Target"],
    "core.examples": ["Batch", "Examples", "Text"],
    "loading.downloads": ["data_file"],
    "core.client": ["Client"],
    "core.defence": ["Defence"],
    "core.server": ["Average", "Server", "Tensors", "Update"],
    "training.local": ["train_client"],
    "training.miniature": ["in_miniature"],
    "errors": ["BenchError", "missing_extra", "unknown"],
    "standalone.result": ["Result"],
    "_util.files": ["cache_folder"],
    "core.losses": ["kl_divergence", "log_odds", "margin"],
    "core.classifier": ["Classifier", "Wrapper", "eval_mode"],
    "records.record": ["Record"],
    "settings": ["Settings", "Share"],
    "core.threat": ["Rows", "Threat"],
}


def __dir__() -> list[str]:
    return [name for names in _HOMES.values() for name in names]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"bench.{home}"), name)
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
