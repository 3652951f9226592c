"""Tiny random language models and a toy data set, so that the text tests need no download."""

import csv
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from bench._util.seeding import seeded
from bench.core.examples import Examples
from bench.settings import Settings
from bench.text.models import build_text_model

GOOD, BAD = ["good", "great", "lovely", "superb"], ["bad", "awful", "dull", "dreary"]
FILLER = ["film", "plot", "actor", "scene", "music", "story", "the", "a", "is", "short", "text", "longer"]
VOCABULARY = ["<s>", "<pad>", "</s>", "<unk>", *GOOD, *BAD, *FILLER]
CLASSES = ["negative", "positive", "neutral"]
TEXTS = [
    ("the film is good",),
    ("bad",),
    (" ".join(FILLER * 5),),
    ("a dull plot a dull actor a lovely scene",),
    ("the plot is bad",),
]

_SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_GROUPED = _SIZE | {"num_key_value_heads": 1, "head_dim": 8}
# The paper's models are gemma (gemma-1.1-2b-it), llama (Falcon3-3B-Base), phi (phi-2) and mistral (Zephyr-7B).
ARCHITECTURES = {
    "gemma": _GROUPED,
    "llama": _GROUPED,
    "phi": _SIZE | {"resid_pdrop": 0.1},
    "mistral": _GROUPED,
    "qwen3": _GROUPED,
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "gpt_neox": _SIZE,
    "bert": _SIZE,
    "roberta": _SIZE,
    "xlm-roberta": _SIZE,
    "electra": _SIZE | {"embedding_size": 8},
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
}
PAPER = ["gemma", "llama", "phi", "mistral"]


def make_tokenizer(*, ends=False, **options):
    """`ends` adds start and end tokens, and segments, as BERT's tokeniser does."""
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    if ends:
        special = [("<s>", 0), ("</s>", 2)]
        inner.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", special
        )
        names.append("token_type_ids")
    options = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"} | options
    return PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=names, **options)


def make_network(architecture, labels=CLASSES, **changes):
    values = {"vocab_size": len(VOCABULARY), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    values |= {"initializer_range": 0.2, "id2label": dict(enumerate(labels))}
    config = AutoConfig.for_model(architecture, **values | ARCHITECTURES[architecture] | changes)
    with seeded(architecture):
        return AutoModelForSequenceClassification.from_config(config).eval()


def save_base(folder, architecture, **changes):
    """A pretrained model's folder: the body and a tokeniser, with no head."""
    make_network(architecture, **changes).base_model.save_pretrained(folder)
    make_tokenizer(ends=architecture in ("bert", "roberta", "xlm-roberta", "electra")).save_pretrained(folder)
    return str(folder)


def text_settings(model, **changes):
    values = {
        "data": "none",
        "modality": "text",
        "model": model,
        "max_length": 64,
        "eps": 0.05,
        "train_steps": 1,
    }
    return Settings(**values | changes)


def trained_model(base, class_names=CLASSES, **changes):
    """A LoRA classifier whose factors and head are all far from zero."""
    with seeded("trained"):
        model = build_text_model(text_settings(base, **changes), class_names)
        model.load_shared({name: 0.2 * torch.randn_like(tensor) for name, tensor in model.shared().items()})
    return model


def batch_of(model, texts=TEXTS):
    return model.batch(model.encode(Examples.from_texts(texts, [index % 2 for index in range(len(texts))])))


def logits_of(model, texts=TEXTS):
    batch = batch_of(model, texts)
    with torch.no_grad():
        return model(batch.x, batch.mask)


def library_logits(network, tokenizer, texts=TEXTS):
    """The library's own answer from token ids, one text at a time."""
    with torch.no_grad():
        return torch.cat([network(**tokenizer(*text, return_tensors="pt")).logits for text in texts]).float()


def write_reviews(path, n=120):
    """Distinct reviews, in each of which one word gives the sentiment."""
    rng, rows = random.Random(0), {}
    while len(rows) < n:
        positive = len(rows) % 2
        words = [*rng.choices(FILLER, k=rng.randint(1, 6)), rng.choice(GOOD if positive else BAD)]
        rows[" ".join(words)] = CLASSES[positive]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows.items()])
    return str(path)
