"""A benchmark for the adversarial robustness of federated learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bench.api import add_attacks as add_attacks
    from bench.api import evaluate as evaluate
    from bench.api import export as export
    from bench.api import render as render
    from bench.api import results as results
    from bench.api import run as run
    from bench.attack import Attack as Attack
    from bench.attack import EditAttack as EditAttack
    from bench.attack import PairedAttack as PairedAttack
    from bench.attack import PairedSet as PairedSet
    from bench.attack import Target as Target
    from bench.data.examples import Batch as Batch
    from bench.data.examples import Examples as Examples
    from bench.data.examples import Text as Text
    from bench.data.text_files import data_file as data_file
    from bench.defence import Average as Average
    from bench.defence import Client as Client
    from bench.defence import Defence as Defence
    from bench.defence import Server as Server
    from bench.defence import Tensors as Tensors
    from bench.defence import Update as Update
    from bench.errors import BenchError as BenchError
    from bench.errors import missing_extra as missing_extra
    from bench.errors import unknown as unknown
    from bench.evaluation.result import Result as Result
    from bench.files import cache_folder as cache_folder
    from bench.losses import kl_divergence as kl_divergence
    from bench.losses import log_odds as log_odds
    from bench.losses import margin as margin
    from bench.models.classifier import Classifier as Classifier
    from bench.models.classifier import eval_mode as eval_mode
    from bench.record import Record as Record
    from bench.settings import Settings as Settings
    from bench.settings import Share as Share
    from bench.threat import Rows as Rows
    from bench.threat import Threat as Threat

# Names load on first use, so that reports and help never pay for importing torch.
_HOMES = {
    "api": ["add_attacks", "evaluate", "export", "render", "results", "run"],
    "attack": ["Attack", "EditAttack", "PairedAttack", "PairedSet", "Target"],
    "data.examples": ["Batch", "Examples", "Text"],
    "data.text_files": ["data_file"],
    "defence": ["Average", "Client", "Defence", "Server", "Tensors", "Update"],
    "errors": ["BenchError", "missing_extra", "unknown"],
    "evaluation.result": ["Result"],
    "files": ["cache_folder"],
    "losses": ["kl_divergence", "log_odds", "margin"],
    "models.classifier": ["Classifier", "eval_mode"],
    "record": ["Record"],
    "settings": ["Settings", "Share"],
    "threat": ["Rows", "Threat"],
}


def __dir__() -> list[str]:
    return [name for names in _HOMES.values() for name in names]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"bench.{home}"), name)
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
