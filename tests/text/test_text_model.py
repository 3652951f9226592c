import copy
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from text_models import (
    ARCHITECTURES,
    CLASSES,
    PAPER,
    TEXTS,
    VOCABULARY,
    batch_of,
    library_logits,
    logits_of,
    make_network,
    make_tokenizer,
    save_base,
    text_settings,
    trained_model,
)
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from bench import BenchError, eval_mode
from bench._util.seeding import seeded
from bench._util.tensor_files import load_tensors
from bench.text.classifier import TextClassifier
from bench.text.models import build_text_model, wrap_text_model
from bench.text.padding import length_groups

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folders = {}

    def folder_of(architecture):
        if architecture not in folders:
            folders[architecture] = save_base(tmp_path_factory.mktemp(architecture), architecture)
        return folders[architecture]

    return folder_of


def plain_peft(model, base_name, folder):
    model.save(folder)
    network = AutoModelForSequenceClassification.from_pretrained(base_name, num_labels=3, dtype=torch.float32)
    return PeftModel.from_pretrained(network, folder), AutoTokenizer.from_pretrained(base_name)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_mixed_lengths_through_embeddings_give_plain_pefts_logits_of_the_ids(architecture, base, tmp_path):
    model = trained_model(base(architecture))
    network, tokenizer = plain_peft(model, base(architecture), tmp_path)
    expected = library_logits(network, tokenizer)
    assert expected.std(0).min() > 1e-3
    assert_close(logits_of(model), expected, **CLOSE)
    assert_close(logits_of(wrap_text_model(network, tokenizer, 64, TEXTS)), expected, **CLOSE)


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"],
)
def test_real_weights_give_plain_pefts_logits(name, tmp_path):
    texts = [("Stocks fell sharply on Monday, as oil rose.",), ("What a goal!",)]
    model = trained_model(name)
    assert len(model.facts(model.threat("linf", 0.1))["revision"]) == 40
    expected = library_logits(*plain_peft(model, name, tmp_path), texts)
    assert_close(logits_of(model, texts), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_pairs_keep_their_segments(architecture, base, tmp_path):
    pairs = [("the film is good", "a bad plot"), ("dull", "the music is lovely a scene is superb")]
    model = trained_model(base(architecture))
    expected = library_logits(*plain_peft(model, base(architecture), tmp_path), pairs)
    assert_close(logits_of(model, pairs), expected, **CLOSE)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bert", "gpt_neox", "distilbert"])
def test_a_text_has_the_same_logits_alone_and_padded_on_either_side(architecture, base):
    model = trained_model(base(architecture))
    alone = batch_of(model, TEXTS[:1])
    junk, none = torch.randn(1, 3, alone.x.shape[2]), torch.zeros(1, 3, dtype=alone.mask.dtype)
    x = torch.cat([torch.cat([junk, alone.x], 1), torch.cat([alone.x, junk], 1)]).requires_grad_()
    mask = torch.cat([torch.cat([none, alone.mask], 1), torch.cat([alone.mask, none], 1)])
    logits = model(x, mask)
    assert_close(logits, model(alone.x, alone.mask).expand(2, -1), **CLOSE)
    gradient = torch.autograd.grad(logits[:, 0].sum(), x)[0]
    assert not gradient[mask == 0].any() and gradient[mask != 0].any(1).all()


@pytest.mark.parametrize(("pad", "pad_id"), [("<pad>", 1), ("</s>", 2), (None, None)])
@pytest.mark.parametrize("ends", [False, True])
def test_a_decoder_pools_as_the_library_does_whatever_its_pad_token(pad, pad_id, ends):
    network = make_network("llama", pad_token_id=pad_id)
    tokenizer = make_tokenizer(ends=ends, pad_token=pad, padding_side="left")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    wrapped = wrap_text_model(network, tokenizer, 64, TEXTS)
    assert_close(logits_of(wrapped), library_logits(network, tokenizer), **CLOSE)


def test_a_sliding_window_shorter_than_the_text_is_kept(tmp_path):
    folder = save_base(tmp_path / "base", "mistral", sliding_window=20)
    model = trained_model(folder)
    assert_close(logits_of(model), library_logits(*plain_peft(model, folder, tmp_path / "out")), **CLOSE)


def test_gemmas_epsilon_is_in_the_space_of_the_token_table(base, tmp_path):
    """Adding δ to an embedding is the same as adding δ to that token's row of the table."""
    model = trained_model(base("gemma"))
    network, tokenizer = plain_peft(model, base("gemma"), tmp_path)
    table, batch = network.get_input_embeddings().weight, batch_of(model, [("the film is good",)])
    row = VOCABULARY.index("film")
    assert torch.equal(batch.x[0, 1], table[row])
    delta = 0.05 * torch.randn(table.shape[1]).sign()
    batch.x[0, 1] += delta
    table.data[row] += delta
    assert_close(model(batch.x, batch.mask), library_logits(network, tokenizer, TEXTS[:1]), **CLOSE)


def test_epsilon_as_a_share_of_the_rms():
    network = make_network("llama")
    network.get_input_embeddings().weight.data = 0.5 * torch.randn(len(VOCABULARY), 16).sign()
    model = wrap_text_model(network, make_tokenizer(), 64, TEXTS)
    assert model.threat("linf", 0.1, "rms").eps == pytest.approx(0.05)
    assert model.threat("l2", 0.1, "rms").eps == pytest.approx(0.1 * 0.5 * math.sqrt(16))
    facts = model.facts(model.threat("linf", 0.1))
    assert (facts["embedding_rms"], facts["eps_absolute"], facts["eps_rms"]) == pytest.approx((0.5, 0.1, 0.2))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_an_attack_moves_every_token_by_epsilon_and_padding_not_at_all(norm, base):
    model = trained_model(base("bert"))
    batch, threat = batch_of(model), model.threat(norm, 0.01)
    x = threat.maximise(lambda x, rows: model(x, batch.mask[rows])[:, 0], batch.x, steps=1, mask=batch.mask)
    moved = (x - batch.x).norm(math.inf if norm == "linf" else 2, dim=2)
    assert_close(moved, 0.01 * (batch.mask != 0), atol=1e-6, rtol=0)


def test_an_empty_text_and_an_overlong_one_are_scored(base):
    model = trained_model(base("gpt2"), max_length=4)
    logits = logits_of(model, [("",), ("the film is good",), ("the film is good bad bad bad",)])
    assert logits.isfinite().all()
    assert_close(logits[1], logits[2], **CLOSE)


@pytest.mark.parametrize("architecture", [*PAPER, "bert"])
def test_only_the_query_and_value_factors_and_the_head_are_federated(architecture, base):
    model = build_text_model(text_settings(base(architecture)), CLASSES)
    value_width = 8 if architecture in ("gemma", "llama", "mistral") else 16
    head = 3 * 16 + 3 * (architecture == "bert")
    expected = 2 * 8 * ((16 + 16) + (16 + value_width)) + head
    facts = model.facts(model.threat("linf", 0.1))
    assert facts["federated_values"] == expected
    assert facts["lora_averaging"] == "factors"
    assert model.network.active_peft_config.lora_alpha == 32


def test_lora_targets_can_be_chosen_and_a_wrong_one_is_named(base):
    model = build_text_model(text_settings(base("llama"), lora_targets=["up_proj"]), CLASSES)
    assert all("up_proj" in name or "score" in name for name in model.shared())
    with pytest.raises(BenchError, match="Did you mean 'up_proj'"):
        build_text_model(text_settings(base("llama"), lora_targets=["upproj"]), CLASSES)


def saved_bytes(model, batch):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        x = batch.x.clone().requires_grad_()
        logits = model(x, batch.mask)
    return sum(sizes), torch.autograd.grad(logits[:, 0].sum(), x)[0]


@pytest.mark.parametrize("architecture", [*PAPER, "bert"])
def test_bf16_with_checkpointing_keeps_gradients_and_saves_memory_under_attack(architecture, base):
    plain = trained_model(base(architecture), precision="bf16")
    lean = trained_model(base(architecture), precision="bf16", gradient_checkpointing=True)
    assert {tensor.dtype for tensor in lean.shared().values()} == {torch.float32}
    assert lean.network.get_input_embeddings().weight.dtype == torch.bfloat16
    with eval_mode(plain), eval_mode(lean):
        (many, expected), (few, gradient) = (saved_bytes(each, batch_of(each)) for each in (plain, lean))
    assert gradient.dtype == torch.float32 and torch.equal(gradient, expected)
    assert few < many / 3


def test_a_wrapped_model_comes_back_untouched():
    network = make_network("bert").train()
    before, hooks = (
        copy.deepcopy(network.state_dict()),
        repr([m._forward_pre_hooks for m in network.modules()]),
    )
    wrapped = wrap_text_model(network, make_tokenizer(ends=True), 64, TEXTS)
    with eval_mode(wrapped):
        logits_of(wrapped)
    assert all(module.training for module in network.modules())
    assert hooks == repr([module._forward_pre_hooks for module in network.modules()])
    assert_close(network.state_dict(), before, atol=0, rtol=0)


def test_a_model_to_train_that_does_more_than_its_head_is_refused():
    network = make_network("bert")
    network.register_forward_hook(lambda module, inputs, output: (output.logits * 2,))
    with pytest.raises(BenchError, match="differ from those from token ids"):
        TextClassifier(network, make_tokenizer(ends=True), 64)


def test_one_seed_gives_one_model_and_identical_files(base, tmp_path):
    for folder in ("a", "b"):
        with seeded("model"):
            build_text_model(text_settings(base("distilbert")), CLASSES).save(tmp_path / folder)
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    assert json.loads((tmp_path / "a/adapter_config.json").read_text())["target_modules"] == [
        "q_lin",
        "v_lin",
    ]
    assert any("pre_classifier" in name for name in load_tensors(tmp_path / "a/adapter_model.safetensors")[0])


@given(st.lists(st.integers(1, 256), min_size=1, max_size=40))
def test_length_groups_hold_each_row_once_with_the_longest_first(lengths):
    lengths = torch.tensor(lengths)
    groups = length_groups(lengths)
    assert sorted(torch.cat(groups).tolist()) == list(range(len(lengths)))
    assert all(lengths[rows[0]] == lengths[rows].max() for rows in groups)
