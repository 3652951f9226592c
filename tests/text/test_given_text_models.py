"""Text models that were trained elsewhere. The truth is the library's own answer, one text at a time."""

import csv
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from text_models import TEXTS, VOCABULARY, batch_of, library_logits, logits_of, make_network, make_tokenizer
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForSequenceClassification

import bench
from bench import BenchError
from bench._util.seeding import seeded
from bench.core.attack import EditAttack
from bench.text.models import load_text_model, wrap_text_model

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
UNUSUAL = {
    "longformer": SMALL | {"attention_window": 4},
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_head": 8, "d_inner": 32},
    "fnet": {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32},
    "convbert": SMALL | {"embedding_size": 16},
    "deberta-v2": SMALL | {"pooler_hidden_size": 16},
    "bart": {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    },
}
ADAPTERS = {
    "LoRA on the table": lambda: peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["word_embeddings", "query"]
    ),
    "a trained table": lambda: peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=["word_embeddings"]),
    "trained tokens": lambda: peft.LoraConfig(task_type="SEQ_CLS", trainable_token_indices=[4, 12]),
    "no head of its own": lambda: peft.LoraConfig(),
    "IA3": lambda: peft.IA3Config(task_type="SEQ_CLS"),
    "a soft prompt": lambda: peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2),
    "p-tuning": lambda: peft.PromptEncoderConfig(
        task_type="SEQ_CLS", num_virtual_tokens=2, encoder_hidden_size=4
    ),
}


def unusual(architecture):
    values = {"vocab_size": len(VOCABULARY), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = AutoConfig.for_model(architecture, initializer_range=0.3, **values | UNUSUAL[architecture])
    with seeded(architecture):
        return AutoModelForSequenceClassification.from_config(config).eval()


def check_against_the_library(model, network, tokenizer):
    """The logits are the library's, and so is the gradient at the output of the token table."""
    assert_close(logits_of(model), library_logits(network, tokenizer), **CLOSE)
    batch = batch_of(model)
    x = batch.x.requires_grad_()
    [gradient] = torch.autograd.grad(model(x, batch.mask)[0, 0], x)

    seen = []
    inputs = tokenizer(*TEXTS[0], return_tensors="pt")
    table = network.get_input_embeddings()
    with table.register_forward_hook(lambda _, __, output: seen.append(output.requires_grad_())):
        [expected] = torch.autograd.grad(network(**inputs).logits[0, 0], seen[0])
    length = inputs["input_ids"].shape[1]
    assert expected.any()
    assert_close(gradient[0, :length], expected.flatten(0, 1)[:length], **CLOSE)


@pytest.mark.parametrize("architecture", [name for name in UNUSUAL if name != "bart"])
def test_models_that_read_their_ids_or_their_padding(architecture):
    network = unusual(architecture)
    tokenizer = make_tokenizer(ends=True, padding_side="left" if architecture == "xlnet" else "right")
    tokenizer.model_input_names = ["input_ids"] if architecture == "fnet" else ["input_ids", "attention_mask"]
    check_against_the_library(wrap_text_model(network, tokenizer, None, TEXTS), network, tokenizer)


@pytest.mark.parametrize("architecture", ["gemma", "gpt2"])
def test_a_perturbation_is_a_change_of_the_tables_row(architecture):
    network = make_network(architecture)
    tokenizer = make_tokenizer(padding_side="left")
    model = wrap_text_model(network, tokenizer, None, TEXTS)
    batch = batch_of(model, TEXTS[:2])
    batch.x[0, 1] += 0.05 * torch.arange(16).remainder(2)
    network.get_input_embeddings().weight.data[VOCABULARY.index("film")] = batch.x[0, 1]
    expected = library_logits(network, tokenizer, TEXTS[:2])
    network.load_state_dict(make_network(architecture).state_dict())
    assert_close(model(batch.x, batch.mask), expected, **CLOSE)
    assert_close(model(batch.x.requires_grad_(), batch.mask), expected, **CLOSE)


def save_adapter(folder, config, tokenizer, rows=None, **options):
    make_network("bert").save_pretrained(folder / "base")
    base = AutoModelForSequenceClassification.from_pretrained(folder / "base")
    with seeded("adapter"):
        if rows:
            base.resize_token_embeddings(rows, mean_resizing=False)
        network = peft.get_peft_model(base, config).eval()
        for weight in network.parameters():
            weight.data += 0.2 * weight.requires_grad * torch.randn_like(weight)
    network.save_pretrained(folder / "adapter", **options)
    tokenizer.save_pretrained(folder / "adapter")
    return network


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_any_adapter_gives_pefts_logits_and_gradients(kind, tmp_path):
    tokenizer = make_tokenizer(ends=True)
    network = save_adapter(tmp_path, ADAPTERS[kind](), tokenizer)
    model = wrap_text_model(*load_text_model(str(tmp_path / "adapter")), None, TEXTS)
    check_against_the_library(model, network, tokenizer)
    assert model.threat("linf", 1, "rms").eps > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("safe", [True, False])
def test_an_adapter_with_added_tokens_and_a_padded_table(safe, tmp_path):
    tokenizer = make_tokenizer(ends=True)
    tokenizer.add_tokens(["sequel"])
    config = peft.LoraConfig(task_type="SEQ_CLS")
    network = save_adapter(tmp_path, config, tokenizer, rows=32, safe_serialization=safe)
    texts = [("the sequel is dull",)]
    model = wrap_text_model(*load_text_model(str(tmp_path / "adapter")), None, texts)
    assert_close(logits_of(model, texts), library_logits(network, tokenizer, texts), **CLOSE)


def test_an_adapter_that_would_stay_partly_random_is_refused(tmp_path):
    tokenizer = make_tokenizer(ends=True)
    tokenizer.add_tokens(["sequel"])
    save_adapter(tmp_path, peft.LoraConfig(task_type="SEQ_CLS"), tokenizer)
    with pytest.raises(BenchError, match="'sequel', which the model's table lacks"):
        wrap_text_model(*load_text_model(str(tmp_path / "adapter")), None, [("a sequel",)])
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: each for name, each in load_file(path).items() if "query.lora_A" not in name}, path)
    with pytest.raises(BenchError, match=r"missing adapter keys.*lora_A"):
        load_text_model(str(tmp_path / "adapter"))


class Reversed(EditAttack):
    name = "reversed"

    def propose(self, predict, examples, notes):
        return [(" ".join(text.split()[::-1]),) for (text,) in examples.texts]


def test_without_embeddings_to_attack_the_rest_still_works():
    network = unusual("bart")
    tokenizer = make_tokenizer(ends=True)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    y = library_logits(network, tokenizer).argmax(1)
    options = {"tokenizer": tokenizer, "eps": 0.01, "eps_unit": "rms"}
    result = bench.evaluate(network, TEXTS, y, **options)
    assert (result.natural, result.attacks, result.worst_case) == (1, {}, None)
    assert "encoder-decoder" in str(result) and json.dumps(result.row())

    edited = [(" ".join(text.split()[::-1]),) for (text,) in TEXTS]
    right = library_logits(network, tokenizer, edited).argmax(1) == y
    result = bench.evaluate(network, TEXTS, y, attacks=[Reversed], **options)
    assert result.evaluation.attacks["reversed"].right.tolist() == right.tolist()
    with pytest.raises(BenchError, match="cannot be attacked: it is an encoder-decoder"):
        bench.evaluate(network, TEXTS, y, attacks=["fgsm"], **options)


def test_a_model_that_bypasses_its_table_is_not_called_robust():
    network = make_network("bert")
    network.get_input_embeddings = lambda: torch.nn.Embedding(len(VOCABULARY), 16)
    model = wrap_text_model(network, make_tokenizer(ends=True), None, TEXTS)
    assert "does not call" in model.unattackable
    assert_close(logits_of(model), library_logits(network, make_tokenizer(ends=True)), **CLOSE)


def test_a_model_without_a_gradient_is_not_called_robust():
    network = make_network("bert")
    network.classifier.register_forward_hook(lambda _, __, output: torch.tensor(output.tolist()))
    assert "no gradient" in wrap_text_model(network, make_tokenizer(ends=True), None, TEXTS).unattackable


@pytest.mark.parametrize("squash", [False, True])
def test_one_output_for_two_classes(squash):
    network = make_network("bert", labels=["spam"])
    tokenizer = make_tokenizer(ends=True)
    network.classifier.bias.data -= library_logits(network, tokenizer).mean()
    y = (library_logits(network, tokenizer)[:, 0] > 0).long()
    if squash:
        network.register_forward_hook(lambda _, __, output: (output.logits.sigmoid(),))
    result = bench.evaluate(network, TEXTS, y, tokenizer=tokenizer, eps=1, attacks=["pgd-5"])
    assert (result.natural, result.worst_case) == (1, 0)
    assert result.evaluation.class_names == ["not spam", "spam"]
    assert ("cut at 0.5" if squash else "cut at 0.") in result.model_called


@pytest.mark.parametrize(
    ("architecture", "limit", "declared", "expected"),
    [("bert", 20, None, 20), ("bert", 20, 25, 25), ("bert", None, None, 30), ("roberta", None, 99, 28)],
)
def test_a_text_is_cut_only_where_it_must_be(architecture, limit, declared, expected):
    network = make_network(architecture, max_position_embeddings=30)
    tokenizer = make_tokenizer(ends=True, model_max_length=limit)
    inputs = tokenizer(*TEXTS[2], truncation=True, max_length=expected, return_tensors="pt")
    model = wrap_text_model(network, tokenizer, declared, TEXTS)
    assert_close(logits_of(model, TEXTS[2:3]), network(**inputs).logits, **CLOSE)


def test_the_result_says_how_the_model_was_called(cli, tmp_path):
    make_network("llama", max_position_embeddings=300).bfloat16().save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    with (tmp_path / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), ("a " * 280, 0), ("the " * 301, 1)])
    arguments = ["--model", tmp_path / "model", "--data", tmp_path / "texts.csv", "--eps", 0]
    printed = cli("eval", *arguments, "--attack", "fgsm").stdout
    for words in ("cut at 300 tokens", "1 of 2 texts are longer", "bfloat16"):
        assert words in " ".join(printed.split())
