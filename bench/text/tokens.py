"""What all text models share: a tokeniser, and a threat in the units of their token table."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bench.core.classifier import Classifier
from bench.core.examples import Examples, Text
from bench.core.threat import Threat
from bench.errors import BenchError

_TOKENISED_AT_ONCE = 1024


class TokenClassifier(Classifier):
    """`network` is a transformers or peft model, and is never changed. A `max_length` of None cuts no text."""

    mask_dtype = torch.uint8

    def __init__(self, network: Any, tokenizer: Any, max_length: int | None) -> None:
        super().__init__()
        self.network = network
        self.tokenizer = tokenizer
        self.max_length = max_length

    @property
    def transformer(self) -> Any:
        """The transformers model, inside its peft wrapper if it has one."""
        return self.network.get_base_model() if hasattr(self.network, "get_base_model") else self.network

    def encode(self, examples: Examples) -> Examples:
        if examples.texts is None:
            raise BenchError("A text model needs texts, and these examples have none.")
        rows = [
            row
            for start in range(0, len(examples), _TOKENISED_AT_ONCE)
            for row in self._tokenise(examples.texts[start : start + _TOKENISED_AT_ONCE])
        ]
        ids, mask = pad_sequence(rows, batch_first=True).unbind(2)
        return Examples(ids.contiguous(), examples.labels, mask.to(self.mask_dtype), examples.texts)

    def threat(self, norm: str, eps: float, unit: str = "absolute") -> Threat:
        return Threat(norm, eps * self._typical(norm) if unit == "rms" else eps, per_token=True)

    def facts(self, threat: Threat) -> dict[str, Any]:
        return super().facts(threat) | {
            "architecture": self.transformer.config.model_type,
            "embedding_rms": self.embedding_rms,
            "eps_absolute": threat.eps,
            "eps_rms": threat.eps / self._typical(threat.norm),
        }

    def count_cut(self, texts: Sequence[Text]) -> int:
        """How many of `texts` the model does not read to the end."""
        if self.max_length is None:
            return 0
        return sum(
            len(self._call_tokenizer([text], None)["input_ids"][0]) > self.max_length for text in texts
        )

    @cached_property
    def embedding_rms(self) -> float:
        tokens = torch.arange(len(self._table), device=self.device)
        with torch.no_grad():
            squares = sum(float(self.embed(ids[None]).double().square().sum()) for ids in tokens.split(4096))
        return math.sqrt(squares / self._table.numel())

    @property
    def _table(self) -> Tensor:
        table: Tensor = self.transformer.get_input_embeddings().weight
        return table

    def _typical(self, norm: str) -> float:
        """The RMS of one value of the token table or, for L2, of one token's length."""
        return self.embedding_rms * (math.sqrt(self._table.shape[1]) if norm == "l2" else 1)

    def _tokenise(self, texts: Sequence[Text]) -> Iterator[Tensor]:
        """For each text, a row per token: its id and its value in the mask."""
        raise NotImplementedError

    def _call_tokenizer(self, texts: Sequence[Text], max_length: int | None) -> Any:
        if {len(text) for text in texts} not in ({1}, {2}):
            raise BenchError("Each example must be one text, or each a pair of texts.")
        fields = map(list, zip(*texts, strict=True))
        return self.tokenizer(
            *fields, truncation=max_length is not None, max_length=max_length, verbose=False
        )
