"""A Hugging Face sequence classifier, opened up at its token embeddings and at its last linear layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.classifier import eval_mode
from bench.core.examples import Examples
from bench.errors import BenchError
from bench.text.padding import Packing, length_groups
from bench.text.tokens import TokenClassifier

_PROBE = [("A short text.",), ("This one is longer, so that the other has to be padded.",)]


class TextClassifier(TokenClassifier):
    """A model to train. The mask is 0 at padding, and 1 plus the segment at tokens."""

    def __init__(self, network: Any, tokenizer: Any, max_length: int) -> None:
        super().__init__(network, tokenizer, max_length)
        self.packed = False
        self._head_name, self._per_token = self._find_head()
        self._expected = self._logits_of_ids()
        self.check_against_ids()

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        head: nn.Module = self.network.get_submodule(self._head_name)
        return head

    @property
    def device(self) -> torch.device:
        return self._table.device

    def embed(self, inputs: Tensor) -> Tensor:
        return nn.functional.embedding(inputs, self._table).float()

    def features(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        mask = x.new_ones(x.shape[:2], dtype=torch.uint8) if mask is None else mask
        features = self._packed(x, mask) if self.packed else self._grouped(x, mask)
        return features.to(next(self.head.parameters()).dtype)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return super().forward(x, mask).float()

    def check_against_ids(self) -> None:
        """Refuses a model whose logits through `embed` and `features` are not those of its token ids."""
        batch = self.batch(self.encode(Examples.from_texts(_PROBE, [0, 0])))
        with torch.no_grad(), eval_mode(self):
            features = self.features(batch.x, batch.mask)
            error = (self.head(features).float() - self._expected).abs().max()
            typical = (
                next(self.head.parameters()).float().norm(dim=1).max()
                * features.float().square().mean().sqrt()
            )
        tolerance = 1e-3 if self._table.dtype.itemsize > 2 else 0.2
        if error > tolerance * typical:
            raise self._unsupported("its logits from token embeddings differ from those from token ids")

    def _tokenise(self, texts: Sequence[tuple[str, ...]]) -> Iterator[Tensor]:
        tokenizer = self.tokenizer
        config = self.transformer.config
        encoded = self._call_tokenizer(texts, self.max_length)
        has_segments = "token_type_ids" in encoded and getattr(config, "type_vocab_size", 0) > 1
        for index, ids in enumerate(encoded["input_ids"]):
            # A decoder's own head reads the last token that is not its pad token, which may be its EOS.
            while self._per_token and len(ids) > 1 and ids[-1] == getattr(config, "pad_token_id", None):
                ids = ids[:-1]
            ids = ids or [tokenizer.eos_token_id or 0]
            segments = encoded["token_type_ids"][index] if has_segments else [0] * len(ids)
            yield torch.tensor([ids, [1 + segment for segment in segments]], dtype=torch.int32).T

    def _packed(self, x: Tensor, mask: Tensor) -> Tensor:
        real = mask != 0
        lengths = real.sum(1)
        places = real.flatten().nonzero()[:, 0]
        packing = Packing.of(lengths)
        # RoBERTa counts positions from its padding id.
        first = getattr(getattr(self.transformer.base_model, "embeddings", None), "padding_idx", -1) + 1
        tokens = x.flatten(0, 1).index_select(0, places)
        positions = real.cumsum(1)[real] - 1 + first
        output = self._run(tokens[None], mask[real][None], position_ids=positions[None], packing=packing)
        return output[0, packing.starts + lengths - 1] if self._per_token else output

    def _grouped(self, x: Tensor, mask: Tensor) -> Tensor:
        lengths = (mask != 0).sum(1)
        # Padding goes to the right, where it shifts no token's position.
        columns = (mask == 0).argsort(dim=1, stable=True)
        groups = length_groups(lengths)
        parts = []
        for rows in groups:
            where = rows[:, None], columns[rows, : int(lengths[rows[0]])]
            output = self._run(x[where], mask[where], attention_mask=(mask[where] != 0).long())
            parts.append(output[range(len(rows)), lengths[rows] - 1] if self._per_token else output)
        return torch.cat(parts)[torch.cat(groups).argsort()]

    def _run(self, x: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        """The head's input: for every token if the head scores each, as a decoder's does."""
        model = self.transformer
        dtype = self._table.dtype
        # Gemma's factor √width is in its embedding module in some versions, and after it in others.
        scale = getattr(model.get_input_embeddings(), "embed_scale", None)
        arguments["inputs_embeds"] = (
            x.to(dtype) if scale is None else x.to(dtype) * torch.as_tensor(scale).to(dtype)
        )
        if getattr(model.config, "type_vocab_size", 0) > 1:
            arguments["token_type_ids"] = (mask.long() - 1).clamp_min(0)
        if self._per_token:
            hidden: Tensor = model.base_model(**arguments, use_cache=False)[0]
            return hidden
        seen: list[Tensor] = []
        with _watching([self.head], lambda _, features: seen.append(features)):
            model(**arguments)
        return seen[-1]

    def _find_head(self) -> tuple[str, bool]:
        """The name of the last linear layer to run, and whether it scores every token."""
        if self.transformer.config.is_encoder_decoder:
            raise self._unsupported("it is an encoder-decoder")
        names: dict[nn.Module, str] = {
            module: name for name, module in self.network.named_modules() if isinstance(module, nn.Linear)
        }
        calls: list[tuple[str, bool]] = []
        with _watching(
            list(names), lambda module, features: calls.append((names[module], features.ndim == 3))
        ):
            self._call_on_ids(torch.tensor(self.tokenizer(_PROBE[0][0])["input_ids"]))
        return calls[-1]

    def _logits_of_ids(self) -> Tensor:
        return torch.cat([self._call_on_ids(row[:, 0]) for row in self._tokenise(_PROBE)])

    def _call_on_ids(self, ids: Tensor) -> Tensor:
        ids = ids[None].long().to(self.device)
        with torch.no_grad(), eval_mode(self):
            logits: Tensor = self.network(input_ids=ids, attention_mask=torch.ones_like(ids))[0]
        return logits.float()

    def _unsupported(self, reason: str) -> BenchError:
        return BenchError(
            f"{type(self.transformer).__name__} cannot be trained through its token embeddings: {reason}. "
            "Use an encoder or a decoder whose last layer is linear."
        )


@contextmanager
def _watching(modules: Sequence[nn.Module], see: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
    """Shows `see` each module's input as it runs."""
    hooks = [
        module.register_forward_pre_hook(lambda each, inputs: see(each, inputs[0])) for module in modules
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
