"""A text classifier that was trained elsewhere, called on token ids as its owner calls it."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench._util.seeding import seeded
from bench.core.classifier import untouched
from bench.core.examples import Examples, Text
from bench.core.slicing import is_out_of_memory
from bench.core.threat import Threat
from bench.errors import BenchError
from bench.loading.gradients import WAY_WORDS, Way, differentiable, find_way
from bench.loading.scores import Reading
from bench.plugins.files import describe
from bench.text.padding import length_groups
from bench.text.tokens import TokenClassifier

_SEGMENTS = 16
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_TRIED = 6


class GivenTextClassifier(TokenClassifier):
    """An attack's perturbation is added to what the token table returns, and nothing else differs.

    The model needs the ids as well as `x`, so a token's value in the mask holds its id and its segment.
    Verdicts are given without padding. A search pads, if that changes nothing on some of `texts`.
    """

    mask_dtype = torch.int64

    def __init__(self, network: Any, tokenizer: Any, max_length: int | None, texts: Sequence[Text]) -> None:
        super().__init__(network, tokenizer, max_length)
        self._inputs = self._input_names(texts[0])
        self._reading = Reading()
        self._way: Way = "plain"
        self._takes_batches = False
        self._pads = False
        sample = self.encode(Examples.from_texts(texts[:_TRIED], [0] * len(texts[:_TRIED])))
        with untouched(self), seeded("text model"):
            columns = self._find_reading(sample)
            self._find_batching(sample)
            self.unattackable = self._find_obstacle(sample)
        length = "whole" if max_length is None else f"cut at {max_length} tokens"
        taken = f"The model gets its tokeniser's {', '.join(self._inputs)}, {length} and without padding."
        self.called = f"{taken} {self._reading.words(columns)} {WAY_WORDS[self._way]}".strip()

    def embed(self, inputs: Tensor) -> Tensor:
        if self.unattackable:
            return torch.zeros(*inputs.shape, 1, device=inputs.device)
        looked_up: Tensor = self._lookup(inputs.long())
        return looked_up.float() / self._scale

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            raise BenchError("A text model needs the batch's mask. Call it as model(x, batch.mask).")
        if self.unattackable:
            return self._logits(mask, None)
        with torch.no_grad():
            clean = self.embed(_ids(mask))
        return differentiable(self._way, self.network, partial(self._logits, mask), x - clean)

    def threat(self, norm: str, eps: float, unit: str = "absolute") -> Threat:
        return super().threat(norm, eps, "absolute" if self.unattackable else unit)

    @property
    def _lookup(self) -> nn.Module:
        """The token table, with any adapter on it."""
        module: nn.Module = self.transformer.get_input_embeddings()
        return module

    @property
    def _scale(self) -> float:
        """Gemma's factor √width, where the table's module applies it."""
        scales = (each.embed_scale for each in self._lookup.modules() if hasattr(each, "embed_scale"))
        return float(torch.as_tensor(next(scales, 1)))

    def _input_names(self, text: Text) -> list[str]:
        given = list(self._call_tokenizer([text], self.max_length))
        if others := [name for name in given if name not in _INPUTS]:
            raise BenchError(f"The tokeniser gives {others[0]}. Only {', '.join(_INPUTS)} can be passed on.")
        parameters = inspect.signature(self.transformer.forward).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        return [name for name in given if takes_any or name in parameters]

    def _tokenise(self, texts: Sequence[Text]) -> Iterator[Tensor]:
        encoded = self._call_tokenizer(texts, self.max_length)
        known = None
        with suppress(AttributeError, NotImplementedError):  # A model of characters has no table.
            known = len(self._table)
        for index, own in enumerate(encoded["input_ids"]):
            ids = torch.tensor(own or [self.tokenizer.eos_token_id or 0])
            if known and ids.max() >= known:
                token = self.tokenizer.convert_ids_to_tokens(int(ids.max()))
                raise BenchError(f"The tokeniser gives the token {token!r}, which the model's table lacks.")
            segments = encoded["token_type_ids"][index] if own and "token_type_ids" in encoded else [0]
            yield torch.stack([ids, 1 + ids * _SEGMENTS + torch.tensor(segments)], 1)

    def _logits(self, mask: Tensor, delta: Tensor | None, *, pad: bool = False) -> Tensor:
        searching = delta is not None and delta.requires_grad and torch.is_grad_enabled()
        if delta is not None and not searching and not delta.any():
            delta = None
        lengths = (mask != 0).sum(1)
        if pad or (searching and self._pads):
            groups = length_groups(lengths)
        elif self._takes_batches:
            groups = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
        else:
            groups = list(torch.arange(len(mask), device=mask.device).split(1))
        columns = (mask == 0).argsort(dim=1, stable=True)
        parts = []
        for rows in groups:
            chosen = columns[rows, : int(lengths[rows[0]])]
            if self.tokenizer.padding_side == "left":
                chosen = chosen.gather(1, (mask[rows[:, None], chosen] != 0).argsort(dim=1, stable=True))
            where = rows[:, None], chosen
            call = partial(self._call, delta=None if delta is None else delta[where])
            parts.append(self._reading.logits(call, mask[where]))
        return torch.cat(parts)[torch.cat(groups).argsort()]

    def _call(self, mask: Tensor, delta: Tensor | None = None) -> Any:
        real = mask != 0
        ids = _ids(mask).masked_fill(~real, self.tokenizer.pad_token_id or 0)
        values = dict(zip(_INPUTS, (ids, real.long(), (mask - 1).clamp_min(0) % _SEGMENTS), strict=True))
        arguments = {name: values[name] for name in self._inputs}
        if delta is None:
            return self.network(**arguments)
        with _adding(self._lookup, ids, delta * self._scale):
            return self.network(**arguments)

    def _find_reading(self, sample: Examples) -> int:
        """It returns the number of the model's outputs."""
        try:
            with torch.no_grad():
                scores, source = self._reading.unsquashed(self._call, self._mask_of(sample[:1]))
        except Exception as error:  # The user's code may fail in any way.
            raise BenchError(f"The model cannot score the first text. {describe(error)}") from error
        self._reading = Reading(probabilities=source is not None)
        return scores.shape[1]

    def _find_batching(self, sample: Examples) -> None:
        mask = self._mask_of(sample)
        lengths = (mask != 0).sum(1)
        uneven = torch.cat([mask, _shortened(mask[:1], int(lengths[0]) - 2)])
        self._pads = self._agrees(uneven)
        self._takes_batches = self._agrees(_shortened(torch.cat([mask, mask[:1]]), int(lengths.min())))

    def _agrees(self, mask: Tensor) -> bool:
        """Whether texts have the same logits together as alone."""
        with torch.no_grad():
            alone = self._logits(mask, None)
            try:
                together = self._logits(mask, None, pad=True)
            except Exception as error:  # A decoder without a pad token takes one text at a time.
                if is_out_of_memory(error):
                    raise
                return False
        is_coarse = any(each.dtype in (torch.float16, torch.bfloat16) for each in self.parameters())
        return bool((together - alone).abs().max() <= (2e-2 if is_coarse else 1e-4) * alone.abs().max())

    def _find_obstacle(self, sample: Examples) -> str | None:
        if self.transformer.config.is_encoder_decoder:
            return "it is an encoder-decoder, which embeds the text twice"
        mask = self._mask_of(sample[:2])
        try:
            with torch.no_grad():
                delta = torch.full_like(self.embed(_ids(mask)), 1e-3)
                self._logits(mask, delta)
        except BenchError as error:
            return str(error)
        except Exception as error:  # transformers raises NotImplementedError if it knows of no table.
            return f"it has no token table that maps ids to vectors ({type(error).__name__}: {error!s:.100})"
        way = find_way(self.network, partial(self._logits, mask), delta)
        if way == "none":
            return "it has no gradient in evaluation mode"
        self._way = way
        return None

    def _mask_of(self, examples: Examples) -> Tensor:
        assert examples.mask is not None
        return examples.mask.to(self.device)


def _ids(mask: Tensor) -> Tensor:
    return (mask - 1).clamp_min(0) // _SEGMENTS


def _shortened(mask: Tensor, length: int) -> Tensor:
    """Each text's first tokens and its last, which a head may look for."""
    places = (mask != 0).cumsum(1)
    return mask * ((places < length) | (places == places[:, -1:]))


@contextmanager
def _adding(table: nn.Module, ids: Tensor, delta: Tensor) -> Iterator[None]:
    """Adds `delta` wherever `table` looks up `ids`, which the model may have padded or transposed."""
    length = ids.shape[1]
    lookups = 0

    def add(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
        nonlocal lookups
        lookups += 1
        asked = (*args, *kwargs.values())[0]
        if asked.ndim == 2 and torch.equal(asked[:, :length], ids):
            placed = nn.functional.pad(delta, (0, 0, 0, asked.shape[1] - length))
        elif torch.equal(asked, ids.T):
            placed = delta.transpose(0, 1)
        else:
            raise BenchError("it looks up other tokens than those of the text")
        return (output + placed).to(output.dtype)

    with table.register_forward_hook(add, with_kwargs=True):
        yield
    if not lookups:
        raise BenchError("it does not call the module that get_input_embeddings() returns")
