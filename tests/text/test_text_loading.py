import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from text_models import (
    CLASSES,
    TEXTS,
    library_logits,
    logits_of,
    make_network,
    make_tokenizer,
    save_base,
    text_settings,
    trained_model,
)
from torch.testing import assert_close
from transformers import BartConfig

from bench import BenchError
from bench._util.tensor_files import load_tensors, save_tensors
from bench.loading import hub_models as text_hub
from bench.text.models import (
    build_text_model,
    check_text_model,
    load_text_model,
    output_names,
    wrap_text_model,
)


def load_text_classifier(folder):
    return wrap_text_model(*load_text_model(str(folder)), 64, TEXTS)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("llama"), "llama")


def test_an_adapter_gives_the_same_logits_in_a_new_process(tmp_path):
    """The base has no pooler, so that too starts out random."""
    network = make_network("bert").base_model
    network.pooler = None
    network.save_pretrained(tmp_path / "base")
    make_tokenizer(ends=True).save_pretrained(tmp_path / "base")
    model = trained_model(str(tmp_path / "base"))
    model.save(tmp_path / "adapter")
    script = """
import sys, peft, transformers
base, adapter = sys.argv[1:]
network = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
inputs = transformers.AutoTokenizer.from_pretrained(base)("the film is good", return_tensors="pt")
print(*peft.PeftModel.from_pretrained(network, adapter)(**inputs).logits[0].tolist())
"""
    command = [sys.executable, "-c", script, tmp_path / "base", tmp_path / "adapter"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert list(map(float, printed.split())) == pytest.approx(logits_of(model)[0].tolist(), abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_checkpoint_loads_into_a_new_model_and_on_its_own(precision, llama, tmp_path):
    model = trained_model(llama, precision=precision)
    model.save(tmp_path)
    fresh = build_text_model(text_settings(llama, precision=precision), CLASSES)
    fresh.load(tmp_path)
    assert torch.equal(logits_of(fresh), logits_of(model))
    alone = load_text_classifier(tmp_path)
    assert output_names(alone.network) == CLASSES
    assert_close(logits_of(alone), logits_of(model), atol=1e-5 if precision == "fp32" else 0.05, rtol=0)


def test_an_adapter_without_its_head_is_an_error(llama, tmp_path):
    model = trained_model(llama)
    model.save(tmp_path)
    tensors, details = load_tensors(tmp_path / model.weights_file)
    save_tensors(tmp_path / model.weights_file, {k: v for k, v in tensors.items() if "lora_" in k}, details)
    with pytest.raises(BenchError, match="lacks its head"):
        model.load(tmp_path)
    with pytest.raises(BenchError, match="lacks its head"):
        load_text_classifier(tmp_path)


def test_an_adapter_saved_by_peft_loads(tmp_path):
    network = make_network("roberta")
    network.name_or_path = network.config.name_or_path = save_base(tmp_path / "base", "roberta")
    adapted = get_peft_model(network, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    expected = library_logits(adapted, make_tokenizer(ends=True))
    assert_close(logits_of(load_text_classifier(tmp_path / "adapter")), expected)


def test_a_model_with_no_trained_head_is_not_scored(llama):
    with pytest.raises(BenchError, match=r"not a trained classifier.*score"):
        load_text_classifier(llama)


def test_a_base_that_lacks_weights_is_refused(tmp_path):
    path = Path(save_base(tmp_path, "llama"), "model.safetensors")
    save_file({k: v for k, v in load_file(path).items() if "up_proj" not in k}, path, {"format": "pt"})
    with pytest.raises(BenchError, match="lack 2 of its weights"):
        build_text_model(text_settings(str(tmp_path)), CLASSES)


def test_other_weights_in_the_same_folder_are_another_model(tmp_path):
    first = check_text_model(text_settings(save_base(tmp_path / "a", "llama")))
    assert check_text_model(text_settings(save_base(tmp_path / "b", "llama"))) == first
    path = tmp_path / "a/model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    assert check_text_model(text_settings(str(tmp_path / "a"))) != first


def test_unusable_folders_are_refused_before_any_weights_load(tmp_path):
    with pytest.raises(BenchError, match=r"has no config\.json"):
        check_text_model(text_settings(str(tmp_path)))
    BartConfig().save_pretrained(tmp_path)
    with pytest.raises(BenchError, match="needs an encoder or decoder"):
        check_text_model(text_settings(str(tmp_path)))
    make_network("bert").save_pretrained(tmp_path / "bare")
    with pytest.raises(BenchError, match=r"no tokeniser|Cannot load the model"):
        check_text_model(text_settings(str(tmp_path / "bare")))
    with pytest.raises(BenchError, match="reads 512 tokens at most"):
        check_text_model(text_settings(save_base(tmp_path / "bert", "bert"), max_length=513))


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (
            GatedRepoError.__new__(GatedRepoError),
            r"gated\. Accept its terms at https://huggingface\.co/some/model",
        ),
        (OSError("no route"), "not a folder, and cannot be loaded.*hf auth login.*no route"),
    ],
)
def test_a_gated_or_missing_model_says_what_to_do(error, advice, monkeypatch):
    def refuse(*_):
        raise error

    monkeypatch.setattr(text_hub, "hf_hub_download", refuse)
    with pytest.raises(BenchError, match=advice):
        check_text_model(text_settings("some/model"))
