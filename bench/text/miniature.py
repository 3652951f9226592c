"""A language model's architecture and tokeniser at a tiny size, since the real one may not fit a CPU."""

import torch
from transformers import AutoModelForSequenceClassification

from bench._util.seeding import seeded
from bench.loading.hub_models import load_config
from bench.settings import Settings
from bench.text.lora import LoraClassifier

# Most architectures answer to these names, whatever their own are.
_SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 32,
    "hidden_dim": 32,
    "embedding_size": 16,
}


def miniature_classifier(settings: Settings, class_names: list[str]) -> LoraClassifier:
    config = load_config(settings.model)
    config.num_labels = len(class_names)
    for name, size in _SIZES.items():
        if getattr(config, name, None) is not None and not isinstance(
            getattr(type(config), name, None), property
        ):
            setattr(config, name, size)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1]
    with seeded("unused"):
        base = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    # Drawn here, as the library's own draws differ between its versions.
    for _, weight in sorted(base.named_parameters()):
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.2)
    return LoraClassifier(base.eval(), set(), settings, class_names)
