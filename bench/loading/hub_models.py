"""Getting a language model from the Hugging Face Hub or from a folder, with errors that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging

from bench._util.hashing import digest, digest_file
from bench.core.modality import FOLDER_CONTENT, HUB_REVISION
from bench.errors import BenchError
from bench.loading.image_cache import fingerprint

_MODEL_FILES = (".bin", ".json", ".model", ".safetensors", ".txt")


def model_file(name: str, file: str) -> Path:
    """One file of a model, downloaded if need be."""
    if not Path(name).is_dir():
        return _download(name, file)
    if not Path(name, file).is_file():
        raise BenchError(f"The folder {name} has no {file}. Write the model there with save_pretrained().")
    return Path(name, file)


def has_file(name: str, file: str) -> bool:
    try:
        model_file(name, file)
    except BenchError:
        return False
    return True


def revision(name: str) -> str:
    """What identifies the weights: the Hub commit, or a hash of the folder's files."""
    folder = model_file(name, "config.json").parent
    return _digest_folder(folder, fingerprint(folder)) if Path(name).is_dir() else folder.name


def identifying_parts(name: str) -> dict[str, str]:
    return {FOLDER_CONTENT if Path(name).is_dir() else HUB_REVISION: revision(name)}


def load_config(name: str) -> Any:
    folder = model_file(name, "config.json").parent
    with reading(name):
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    return _load_tokenizer(name, fingerprint(Path(name)) if Path(name).is_dir() else None)


def load_network(
    name: str, dtype: torch.dtype | str, classes: int | None = None, commit: str | None = None
) -> tuple[Any, set[str]]:
    """The model as a sequence classifier, and the names of the weights that its files did not supply."""
    options: dict[str, Any] = {"revision": None if Path(name).is_dir() else commit or revision(name)}
    config = load_config(name)
    if classes is not None:
        config.num_labels, options["ignore_mismatched_sizes"] = classes, True
    with reading(name):
        network, report = AutoModelForSequenceClassification.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, trust_remote_code=False, **options
        )
    mismatched = {key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]}
    return network, set(report["missing_keys"]) | mismatched


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns a failed load into advice. The library's own report is off, as we act on what it would say."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    hide_bars = bars and _is_on_disk(name)
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    except BenchError:
        raise
    except OSError as error:
        raise _unavailable(name, error) from error
    except Exception as error:  # Each file format has its own types.
        raise BenchError(f"Cannot load the model '{name}'. {type(error).__name__}: {error!s:.400}") from error
    finally:
        logging.set_verbosity(level)
        if hide_bars:
            logging.enable_progress_bar()


def _is_on_disk(name: str) -> bool:
    """Whether the weights need no download, which is worth a progress bar."""
    config = None if Path(name).is_dir() else try_to_load_from_cache(name, "config.json")
    return not isinstance(config, str) or any(Path(config).parent.glob("*.safetensors"))


@cache
def _download(name: str, file: str) -> Path:
    """Asks once in a process, so that all of its runs see one revision."""
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:
        raise _unavailable(name, error) from error


@lru_cache(maxsize=2)
def _load_tokenizer(name: str, version: str | None) -> Any:
    with reading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, transformers 5 makes a tokeniser that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise BenchError(f"The model '{name}' has no tokeniser. Save one beside it with save_pretrained().")
    return tokenizer


@cache
def _digest_folder(folder: Path, version: str) -> str:
    return digest({file.name: digest_file(file) for file in folder.iterdir() if file.suffix in _MODEL_FILES})


def _unavailable(name: str, error: BaseException) -> BenchError:
    cause = str(error).strip().split("\n")[0]
    if Path(name).is_dir():
        return BenchError(f"Cannot load the model in {name}: {cause}")
    if any(isinstance(each, GatedRepoError) for each in (error, error.__cause__)):
        return BenchError(
            f"The model '{name}' is gated. Accept its terms at https://huggingface.co/{name}, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    return BenchError(
        f"The model '{name}' is not a folder, and cannot be loaded from the Hugging Face Hub. "
        "Check its name and the connection; for a private or gated model, run `hf auth login` or set "
        f"HF_TOKEN; or give a folder that holds a copy. The cause: {cause}"
    )
