"""Text classifiers: a new one to train, or one that was trained elsewhere."""

from collections.abc import Sequence
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
from transformers.tokenization_utils_base import LARGE_INTEGER

from bench.core.classifier import Classifier
from bench.core.examples import Text
from bench.errors import BenchError
from bench.loading.hub_models import has_file, identifying_parts, load_config, load_network, load_tokenizer
from bench.settings import Settings
from bench.text.adapters import load_adapted
from bench.text.given import GivenTextClassifier
from bench.text.lora import ADAPTER_CONFIG, DTYPES, LoraClassifier


def check_text_model(settings: Settings) -> dict[str, str]:
    """Refuses a model that cannot be had or trained, without loading its weights."""
    config = load_config(settings.model)
    if config.is_encoder_decoder or config.model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        raise BenchError(
            f"'{settings.model}' is a {config.model_type} model. The text track needs an encoder or decoder "
            "that transformers can load as a sequence classifier."
        )
    longest = _least(_positions(config), load_tokenizer(settings.model).model_max_length)
    if longest and settings.max_length > longest:
        raise BenchError(f"'{settings.model}' reads {longest} tokens at most. Lower max_length to that.")
    return identifying_parts(settings.model)


def build_text_model(settings: Settings, class_names: list[str]) -> Classifier:
    check_text_model(settings)
    base, fresh = load_network(settings.model, DTYPES[settings.precision], len(class_names))
    return LoraClassifier(base, fresh, settings, class_names)


def load_text_model(name: str) -> tuple[Any, Any]:
    """A trained classifier or peft adapter, at the precision that it was saved in, and its tokeniser."""
    if has_file(name, ADAPTER_CONFIG):
        return load_adapted(name)
    network, fresh = load_network(name, "auto")
    if fresh:
        raise BenchError(
            f"'{name}' is not a trained classifier: it has no weights for '{min(fresh)}'. "
            "Give a fine-tuned model, or an adapter that was saved with its whole head (modules_to_save)."
        )
    return network, load_tokenizer(name)


def wrap_text_model(
    model: Any, tokenizer: Any, max_length: int | None, texts: Sequence[Text]
) -> GivenTextClassifier:
    """Texts are cut at `max_length` or else the tokeniser's limit, and where the model's positions end."""
    if not hasattr(model, "get_input_embeddings") or not hasattr(model, "config"):
        raise BenchError(f"A text model must be a transformers or peft model, not a {type(model).__name__}.")
    positions = _positions(model.config)
    if positions:
        positions -= _reserved_positions(model)
    longest = _least(positions, max_length or tokenizer.model_max_length)
    return GivenTextClassifier(model, tokenizer, longest, texts)


def output_names(model: Any) -> list[str]:
    """A lone output speaks for the second of two classes."""
    names = [str(model.config.id2label[index]) for index in range(model.config.num_labels)]
    if len(names) > 1:
        return names
    return ["LABEL_0", "LABEL_1"] if names == ["LABEL_0"] else [f"not {names[0]}", names[0]]


def _positions(config: Any) -> int | None:
    return _least(getattr(config, "max_position_embeddings", None))


def _reserved_positions(model: Any) -> int:
    """RoBERTa counts positions from its padding id, and a soft prompt stands before the text."""
    tables = (module for name, module in model.named_modules() if name.endswith(".position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    prompt = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)
    return (0 if padding is None else int(padding) + 1) + int(prompt or 0)


def _least(*limits: int | None) -> int | None:
    """transformers writes "no limit" as None, as -1 or as a huge number."""
    return min((int(each) for each in limits if each and 0 < each < LARGE_INTEGER), default=None)
