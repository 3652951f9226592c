"""Loading a peft adapter of any kind onto its base model. peft does it; this sees that nothing stays random."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from bench._util.tensor_files import load_tensors
from bench.errors import BenchError
from bench.loading.hub_models import has_file, load_config, load_network, load_tokenizer, model_file, reading
from bench.text.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, DTYPES, hold_heads_in_float32, load_adapter

_PICKLED_WEIGHTS = "adapter_model.bin"
_UNLIKELY_SIZE = 100_003


def load_adapted(name: str) -> tuple[Any, Any]:
    """The model with its adapter, and its tokeniser."""
    is_pickled = not has_file(name, ADAPTER_WEIGHTS) and has_file(name, _PICKLED_WEIGHTS)
    path = model_file(name, _PICKLED_WEIGHTS if is_pickled else ADAPTER_WEIGHTS)
    folder = str(model_file(name, ADAPTER_CONFIG).parent)
    with reading(name):
        config = PeftConfig.from_pretrained(folder)
        tensors = load_peft_weights(folder, "cpu")
        details = {} if is_pickled else _details_of_run(path)
    saved = {
        key.removeprefix("base_model.model.").removeprefix("base_model."): each
        for key, each in tensors.items()
    }

    base_name = str(config.base_model_name_or_path)
    tokenizer = load_tokenizer(name if has_file(name, "tokenizer_config.json") else base_name)
    dtype = DTYPES[details["precision"]] if details else "auto"
    base, fresh = load_network(base_name, dtype, _count_classes(base_name, saved), config.revision)
    if lacking := sorted(fresh - saved.keys()):
        raise BenchError(
            f"The adapter {name} lacks its head: neither it nor its base has weights for '{lacking[0]}'. "
            "Save it from a model with task_type='SEQ_CLS', and name all new layers in modules_to_save."
        )
    if details:
        base.config.id2label = dict(enumerate(details["class_names"]))
    elif has_file(name, "config.json"):
        base.config.id2label = load_config(name).id2label

    with reading(name), warnings.catch_warnings():
        _resize_table(base, saved, len(tokenizer))
        warnings.filterwarnings("error", ".*missing adapter keys")
        network = PeftModel.from_pretrained(base, folder, torch_device="cpu")
    if details:
        hold_heads_in_float32(network)
        load_adapter(network, tensors, name)
    return network.eval(), tokenizer


def _details_of_run(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        is_ours = "fedrobustbench" in (file.metadata() or {})
    return load_tensors(path)[1] if is_ours else {}


def _count_classes(base_name: str, saved: dict[str, Tensor]) -> int | None:
    """Those of the adapter's head, if it has one. The head is the tensor that grows with the classes."""
    config = load_config(base_name)
    config.num_labels = _UNLIKELY_SIZE
    with reading(base_name), torch.device("meta"):
        empty = AutoModelForSequenceClassification.from_config(config)
    heads = (key for key, weight in empty.named_parameters() if weight.shape[:1] == (_UNLIKELY_SIZE,))
    return next((len(saved[key]) for key in heads if key in saved), None)


def _resize_table(base: Any, saved: dict[str, Tensor], tokens: int) -> None:
    """Makes room for tokens that were added for training, if the adapter brings their vectors."""
    table = base.get_input_embeddings()
    prefix = next(f"{key}." for key, module in base.named_modules() if module is table)
    own = {key: tensor for key, tensor in saved.items() if key.startswith(prefix)}
    rows = next((len(tensor) for key, tensor in own.items() if key.endswith(".weight")), None)
    if rows is None and any("trainable_tokens" in key for key in own):
        rows = max(tokens, len(table.weight))
    if rows not in (None, len(table.weight)):
        base.resize_token_embeddings(rows, mean_resizing=False)
