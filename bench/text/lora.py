"""The model that the text track trains: a frozen language model, LoRA factors and a head."""

import json
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from bench._util.files import write_atomically
from bench._util.tensor_files import load_tensors, save_tensors
from bench.core.threat import Threat
from bench.errors import BenchError, unknown
from bench.loading.hub_models import load_tokenizer, revision
from bench.settings import Settings
from bench.text.classifier import TextClassifier
from bench.text.padding import enable_packing

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# What architectures call their query and value projections, or the layer in which those are fused.
_QUERY_AND_VALUE = (
    ("q_proj", "v_proj"),
    ("query", "value"),
    ("q_lin", "v_lin"),
    ("query_proj", "value_proj"),
    ("q", "v"),
    ("c_attn",),
    ("query_key_value",),
    ("qkv_proj",),
    ("Wqkv",),
)


class LoraClassifier(TextClassifier):
    """It has no dropout, so it never enters training mode."""

    weights_file = ADAPTER_WEIGHTS

    def __init__(self, base: Any, fresh: set[str], settings: Settings, class_names: list[str]) -> None:
        """`fresh` names the weights of `base` that its files did not supply."""
        network = get_peft_model(base, _lora_config(base, fresh, settings))
        hold_heads_in_float32(network)
        super().__init__(network, load_tokenizer(settings.model), settings.max_length)
        self.eval()
        self.packed = enable_packing(base, settings.max_length)
        if self.packed:
            self.check_against_ids()
        if settings.gradient_checkpointing:
            _checkpoint_layers(base)
        # A head that came with the model was trained for other classes, or for these in another order.
        for tensor in self.head.parameters():
            nn.init.normal_(tensor, std=0.02 if tensor.ndim > 1 else 0)
        self._trained = [name for name, tensor in self.named_parameters() if tensor.requires_grad]
        self._details = {"class_names": class_names, "precision": settings.precision}
        self._revision = revision(settings.model)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def shared(self) -> dict[str, Tensor]:
        return {name: self.get_parameter(name).detach() for name in self._trained}

    def facts(self, threat: Threat) -> dict[str, Any]:
        return super().facts(threat) | {
            "revision": self._revision,
            "lora_targets": sorted(self.network.active_peft_config.target_modules),
            "lora_averaging": "factors",
        }

    def save(self, folder: Path) -> None:
        config = self.network.active_peft_config.to_dict() | {"inference_mode": True}
        text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
        write_atomically(folder / ADAPTER_CONFIG, text.encode())
        save_tensors(folder / self.weights_file, _adapter_tensors(self.network), self._details)

    def load(self, folder: Path) -> None:
        load_adapter(self.network, load_tensors(folder / self.weights_file)[0], str(folder))


def load_adapter(network: Any, tensors: dict[str, Tensor], source: str) -> None:
    """Insists on every tensor, where peft would leave a missing one random."""
    for name, wanted in _adapter_tensors(network).items():
        if name not in tensors:
            what = "a LoRA factor" if "lora_" in name else "its head"
            raise BenchError(f"The adapter {source} lacks {what}: it has no tensor '{name}'.")
        if tensors[name].shape != wanted.shape:
            raise BenchError(f"The adapter {source} does not fit the model: they differ at '{name}'.")
    set_peft_model_state_dict(network, tensors)


def hold_heads_in_float32(network: Any) -> None:
    """peft does this for the factors only, and bf16 would round most of the head's updates away."""
    for wrapper in network.modules():
        if isinstance(copies := wrapper._modules.get("modules_to_save"), nn.ModuleDict):
            for module in copies.values():
                module.float().register_forward_pre_hook(_first_to_float32)


def _first_to_float32(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (inputs[0].float(), *inputs[1:])


def _adapter_tensors(network: Any) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = get_peft_model_state_dict(network, save_embedding_layers=False)
    return tensors


def _lora_config(base: Any, fresh: set[str], settings: Settings) -> LoraConfig:
    # Whatever starts out random must be trained and saved, or the adapter would load as another model.
    heads = [
        name
        for name, child in base.named_children()
        if child is not base.base_model and list(child.parameters())
    ]
    if any(".pooler." in name for name in fresh):
        heads.append("pooler")
    if lost := sorted(name for name in fresh if not set(name.split(".")) & set(heads)):
        raise BenchError(
            f"The files of '{settings.model}' lack {len(lost)} of its weights, such as '{lost[0]}'."
        )
    layers = {
        name.rpartition(".")[2]: module
        for name, module in base.base_model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    }
    targets = settings.lora_targets or next(
        (each for each in _QUERY_AND_VALUE if set(each) <= set(layers)), ()
    )
    if not targets:
        raise BenchError(
            f"Set lora_targets for '{settings.model}'. Its layers are: {', '.join(sorted(layers))}."
        )
    for name in set(targets) - set(layers):
        raise unknown("layer in lora_targets", name, layers)
    return LoraConfig(
        task_type="SEQ_CLS",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
        target_modules=list(targets),
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
        modules_to_save=heads,
        revision=None if Path(settings.model).is_dir() else revision(settings.model),
    )


def _checkpoint_layers(base: Any) -> None:
    """The library's own switch works in training mode only, and attacks need it as much."""
    layers = [module for module in base.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise BenchError(
            f"{type(base).__name__} has no layers to checkpoint. Set gradient_checkpointing = false."
        )
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
