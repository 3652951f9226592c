"""Text classifiers: a new one to train, or one that was trained elsewhere."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from bench._util.tensor_files import load_tensors
from bench.core.classifier import Classifier
from bench.errors import BenchError
from bench.loading.hub_models import (
    has_file,
    load_config,
    load_network,
    load_tokenizer,
    model_file,
    reading,
    revision,
)
from bench.settings import Settings
from bench.text.classifier import TextClassifier
from bench.text.lora import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    DTYPES,
    LoraClassifier,
    hold_heads_in_float32,
    load_adapter,
)

_UNNAMED = re.compile(r"(label|class)?\d+")


def check_text_model(settings: Settings) -> str:
    """Refuses a model that cannot be had or trained, without loading its weights. Returns its revision."""
    config = load_config(settings.model)
    if config.is_encoder_decoder or config.model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        raise BenchError(
            f"'{settings.model}' is a {config.model_type} model. The text track needs an encoder or decoder "
            "that transformers can load as a sequence classifier."
        )
    if settings.max_length > (longest := _longest_input(config, load_tokenizer(settings.model))):
        raise BenchError(f"'{settings.model}' reads {longest} tokens at most. Lower max_length to that.")
    return revision(settings.model)


def build_text_model(settings: Settings, class_names: list[str]) -> Classifier:
    check_text_model(settings)
    return LoraClassifier(settings, class_names)


def load_text_classifier(id_or_folder: str | Path, class_names: list[str], max_length: int) -> Classifier:
    """A trained classifier or peft adapter, at the precision that it was saved or trained in."""
    name = str(id_or_folder)
    if has_file(name, ADAPTER_CONFIG):
        network, tokenizer = _load_adapted(name)
    else:
        (network, fresh), tokenizer = load_network(name, "auto"), load_tokenizer(name)
        _refuse_untrained(name, fresh)
    return wrap_text_model(network, tokenizer, class_names, max_length)


def wrap_text_model(model: Any, tokenizer: Any, class_names: list[str], max_length: int) -> Classifier:
    """`model` is left as it is. Texts are cut at `max_length` tokens, or where the model's positions end."""
    if not hasattr(model, "get_input_embeddings") or not hasattr(model, "config"):
        raise BenchError(f"A text model must be a transformers or peft model, not a {type(model).__name__}.")
    labels = [str(model.config.id2label[index]) for index in range(model.config.num_labels)]
    longest = min(max_length, _longest_input(model.config, tokenizer))
    return TextClassifier(model, tokenizer, longest, match_labels(labels, class_names))


def match_labels(labels: list[str], class_names: list[str]) -> list[int]:
    """The model's outputs in the order of the data's classes, then those that the data lacks.

    Names match whatever their case and punctuation, or if one begins the other (`neg`, `NEGATIVE`). Where
    either side has only numbers for names, the order is taken as it is.
    """
    ours, theirs = (
        [re.sub(r"[\W_]", "", name.casefold()) for name in names] for names in (class_names, labels)
    )
    matches = [
        [index for index, label in enumerate(theirs) if label == name]
        or [
            index
            for index, label in enumerate(theirs)
            if _abbreviates(name, label) or _abbreviates(label, name)
        ]
        for name in ours
    ]
    order = [found[0] for found in matches if len(found) == 1]
    if len(set(order)) == len(ours):
        return order + [index for index in range(len(labels)) if index not in order]
    if len(ours) == len(theirs) and any(all(map(_UNNAMED.fullmatch, names)) for names in (ours, theirs)):
        return list(range(len(labels)))
    raise BenchError(
        f"The model's labels ({', '.join(labels)}) do not match the classes ({', '.join(class_names)}). "
        "Rename the classes in the data, or the labels in the model's id2label."
    )


def _abbreviates(short: str, long: str) -> bool:
    return len(short) >= 3 and not _UNNAMED.fullmatch(short) and long.startswith(short)


def _longest_input(config: Any, tokenizer: Any) -> int:
    positions = getattr(config, "max_position_embeddings", None) or 0
    # RoBERTa's table has two more rows than it can use; its tokeniser knows.
    return int(min(positions if positions > 0 else torch.inf, tokenizer.model_max_length))


def _refuse_untrained(name: str, fresh: set[str]) -> None:
    if fresh:
        raise BenchError(
            f"'{name}' is not a trained classifier: it has no weights for '{min(fresh)}'. "
            "Give a fine-tuned model, or an adapter that was saved with its whole head (modules_to_save)."
        )


def _load_adapted(name: str) -> tuple[Any, Any]:
    from peft import PeftConfig, get_peft_model

    path = model_file(name, ADAPTER_WEIGHTS)
    with reading(name), safe_open(path, "pt") as file:
        config = PeftConfig.from_pretrained(str(model_file(name, ADAPTER_CONFIG).parent))
        tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
        details = load_tensors(path)[1] if "fedrobustbench" in (file.metadata() or {}) else {}
    head = re.compile(r"base_model\.model\.(classifier|score)\.(out_proj\.)?weight")
    classes = next((len(tensor) for key, tensor in tensors.items() if head.fullmatch(key)), None)
    if classes is None:
        raise BenchError(f"The adapter {name} lacks its head. Save it from a model with task_type='SEQ_CLS'.")
    base_name = str(config.base_model_name_or_path)
    base, fresh = load_network(base_name, DTYPES[details.get("precision", "fp32")], classes, config.revision)
    _refuse_untrained(name, {key for key in fresh if f"base_model.model.{key}" not in tensors})
    if "class_names" in details:
        base.config.id2label = dict(enumerate(details["class_names"]))
    elif has_file(name, "config.json"):
        base.config.id2label = load_config(name).id2label
    network = get_peft_model(base, config)
    hold_heads_in_float32(network)
    load_adapter(network, tensors, name)
    return network.eval(), load_tokenizer(name if has_file(name, "tokenizer_config.json") else base_name)
