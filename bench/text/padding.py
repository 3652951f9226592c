"""Two ways not to compute on padding: packing a batch into one row, and grouping texts of like length."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# In these, tokens meet only in plain full or causal attention, and positions come from `position_ids`.
_PACKED_DECODERS = ("gemma", "gpt2", "llama", "mistral", "phi", "qwen3")
_PACKED_ENCODERS = ("bert", "electra", "roberta", "xlm-roberta")
_ATTENTION = "fedrobustbench_packed"
# What one more pass through the model costs, in tokens.
_CPU_PASS = 64
_ACCELERATOR_PASS = 2048


@dataclass(frozen=True)
class Packing:
    """Where the texts lie in a packed row. It travels to each layer as a keyword argument."""

    runs: list[tuple[int, int]]
    """The count and length of each run of equally long texts."""
    starts: Tensor

    @classmethod
    def of(cls, lengths: Tensor) -> "Packing":
        runs = [(len(list(same)), length) for length, same in groupby(lengths.tolist())]
        return cls(runs, lengths.cumsum(0) - lengths)


def enable_packing(model: Any, max_length: int) -> bool:
    """Makes `model` take one packed row and a `packing`, if its architecture allows."""
    config = model.config
    window = getattr(config, "sliding_window", None) or max_length
    known = config.model_type in (*_PACKED_DECODERS, *_PACKED_ENCODERS)
    if not known or window < max_length or not model.is_backend_compatible():
        return False
    model.set_attn_implementation(_ATTENTION)
    if config.model_type in _PACKED_ENCODERS:
        model.base_model.encoder.layer[-1].attention.register_forward_hook(_first_tokens, with_kwargs=True)
    return True


def length_groups(lengths: Tensor) -> list[Tensor]:
    """The rows, longest first, cut wherever the padding saved pays for another pass."""
    cost = _CPU_PASS if lengths.device.type == "cpu" else _ACCELERATOR_PASS
    ordered, rows = lengths.sort(descending=True, stable=True)
    cuts = []
    width = int(ordered[0])
    for index, length in enumerate(ordered.tolist()):
        if (width - length) * (len(rows) - index) > cost:
            cuts.append(index)
            width = length
    return list(rows.tensor_split(cuts))


def _attend_within_texts(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    sizes = [count * length for count, length in packing.runs]
    pieces = (each.squeeze(0).transpose(0, 1).split(sizes) for each in (query, key, value))
    outputs = []
    for run, *parts in zip(packing.runs, *pieces, strict=True):
        q, k, v = (part.unflatten(0, run).transpose(1, 2) for part in parts)
        outputs.append(sdpa_attention_forward(module, q, k, v, None, scaling=scaling)[0].flatten(0, 1))
    return torch.cat(outputs)[None], None


def _first_tokens(_: nn.Module, __: Any, kwargs: dict[str, Any], output: tuple[Any, ...]) -> tuple[Any, ...]:
    """After the last attention, the head reads only each text's first token: they go on as texts of one."""
    return (output[0][0, kwargs["packing"].starts, None], *output[1:])


AttentionInterface.register(_ATTENTION, _attend_within_texts)
