"""Text classifiers: a new one to train, or one that was trained elsewhere."""

import re
from typing import Any

import torch
from safetensors import safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from bench._util.tensor_files import load_tensors
from bench.core.classifier import Classifier
from bench.errors import BenchError
from bench.loading.hub_models import (
    has_file,
    identifying_parts,
    load_config,
    load_network,
    load_tokenizer,
    model_file,
    reading,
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


def check_text_model(settings: Settings) -> dict[str, str]:
    """Refuses a model that cannot be had or trained, without loading its weights."""
    config = load_config(settings.model)
    if config.is_encoder_decoder or config.model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        raise BenchError(
            f"'{settings.model}' is a {config.model_type} model. The text track needs an encoder or decoder "
            "that transformers can load as a sequence classifier."
        )
    if settings.max_length > (longest := _longest_input(config, load_tokenizer(settings.model))):
        raise BenchError(f"'{settings.model}' reads {longest} tokens at most. Lower max_length to that.")
    return identifying_parts(settings.model)


def build_text_model(settings: Settings, class_names: list[str]) -> Classifier:
    check_text_model(settings)
    base, fresh = load_network(settings.model, DTYPES[settings.precision], len(class_names))
    return LoraClassifier(base, fresh, settings, class_names)


def load_text_model(name: str) -> tuple[Any, Any]:
    """A trained classifier or peft adapter, at the precision that it was saved in, and its tokeniser."""
    if has_file(name, ADAPTER_CONFIG):
        return _load_adapted(name)
    network, fresh = load_network(name, "auto")
    _refuse_untrained(name, fresh)
    return network, load_tokenizer(name)


def wrap_text_model(model: Any, tokenizer: Any, max_length: int) -> Classifier:
    """`model` is left as it is. Texts are cut at `max_length` tokens, or where the model's positions end."""
    if not hasattr(model, "get_input_embeddings") or not hasattr(model, "config"):
        raise BenchError(f"A text model must be a transformers or peft model, not a {type(model).__name__}.")
    return TextClassifier(model, tokenizer, min(max_length, _longest_input(model.config, tokenizer)))


def output_names(model: Any) -> list[str]:
    return [str(model.config.id2label[index]) for index in range(model.config.num_labels)]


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
