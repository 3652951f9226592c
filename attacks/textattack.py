"""TextAttack's recipes (Morris et al., 2020), with the model as a black box."""

import logging
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from bench import BenchError, EditAttack, Examples, Settings, Text, cache_folder, missing_extra, unknown

BUDGET = 1000
_QUERIES_AT_ONCE = 128
_REFUSED = {
    **dict.fromkeys(("a2t", "hotflip"), "needs the model's gradients, and recipes get only its outputs"),
    **dict.fromkeys(
        ("bad-characters", "input-reduction", "morpheus", "seq2sick"),
        "does not try to change a predicted class",
    ),
}

Predict = Callable[[Sequence[Text]], Tensor]


class TextAttack(EditAttack):
    """A TextAttack recipe, with 1,000 queries an example; `textattack:deepwordbug:200` sets another limit."""

    name = "textattack:RECIPE"
    version = 1

    def check(self, settings: Settings) -> None:
        super().check(settings)
        _rehearse(self._parts()[0])

    def propose(self, predict: Predict, examples: Examples, notes: list[str]) -> list[Text]:
        recipe, budget = self._parts()
        victim = _Victim(recipe, budget, predict)
        notes.append(f"TextAttack {version('textattack')}, at most {budget} queries an example.")
        assert examples.texts is not None and examples.mask is not None
        edited = []
        for text, label, mask in zip(examples.texts, examples.labels.tolist(), examples.mask, strict=True):
            edited.append(victim.edit(text, label, int(mask.count_nonzero())))
            if victim.exhausted and len(notes) < 2:
                notes.append("The budget ran out on some examples, which count as robust.")
        return edited

    def _parts(self) -> tuple[str, int]:
        if not (match := re.fullmatch(r"([^:]+)(?::([1-9][0-9]{1,8}))?", self.argument)):
            raise BenchError(
                f"'textattack:{self.argument}' must be textattack:RECIPE, or textattack:RECIPE:QUERIES "
                "with at least 10 queries."
            )
        return match[1], int(match[2] or BUDGET)


class _Victim:
    """A recipe, and the model as its wrapper: a callable with a `model`."""

    model = None

    def __init__(self, recipe: str, budget: int, predict: Predict) -> None:
        library = _library()
        known = library.attack_args.ATTACK_RECIPE_NAMES
        if recipe in _REFUSED:
            raise BenchError(f"The TextAttack recipe '{recipe}' {_REFUSED[recipe]}.")
        if recipe not in known:
            raise unknown("TextAttack recipe", recipe, known.keys() - _REFUSED.keys())
        self._predict = predict
        self.exhausted = False
        self._tails: Sequence[str] = ()
        self._attack = getattr(library.attack_recipes, known[recipe].rpartition(".")[2]).build(self)
        self._attack.goal_function.query_budget = budget
        self._attack.goal_function.batch_size = _QUERIES_AT_ONCE

    def __call__(self, inputs: Sequence[str | Text]) -> Tensor:
        # In double precision, so that a confident model's scores still rank the candidates.
        return self._predict([self._whole(each) for each in inputs]).double().softmax(1)

    def edit(self, text: Text, label: int, tokens: int) -> Text:
        """A word is at least one token, so no query is spent on words past the model's first `tokens`."""
        ends = [re.match(rf"(?:\s*\S+){{0,{tokens}}}+", field).end() for field in text]  # type: ignore[union-attr]
        self._tails = [field[end:] for field, end in zip(text, ends, strict=True)]
        heads = OrderedDict((f"text{index}", field[: ends[index]]) for index, field in enumerate(text))
        result = self._attack.attack(heads, label).perturbed_result
        self._attack.clear_cache()
        goal = self._attack.goal_function
        self.exhausted = goal.num_queries >= goal.query_budget and result.output == label
        return self._whole(result.attacked_text.tokenizer_input)

    def _whole(self, heads: str | Text) -> Text:
        fields = (heads,) if isinstance(heads, str) else heads
        return tuple(head + tail for head, tail in zip(fields, self._tails, strict=True))


@cache
def _rehearse(recipe: str) -> None:
    """Attacks one sentence, since recipes load some of their data only when they first need it."""
    try:
        victim = _Victim(recipe, 30, lambda texts: torch.tensor([[1.0, 0.0]] * len(texts)))
        victim.edit(("The quick brown fox jumps over the lazy dog.",), 0, 64)
    except BenchError:
        raise
    except Exception as error:  # Each recipe has its own libraries and downloads.
        if isinstance(error, LookupError) and (
            data := re.search(r"nltk\.download\('([\w.-]+)'\)", str(error))
        ):
            advice = f"needs NLTK's data. Run: python -m nltk.downloader {data[1]}"
        else:
            advice = f"cannot start: {type(error).__name__}: {error}"
        raise BenchError(f"The TextAttack recipe '{recipe}' {advice}") from error


@cache
def _library() -> Any:
    """Imports TextAttack without the downloads of its first import, and without moving the Hub's cache."""
    if find_spec("textattack") is None:
        raise missing_extra("A TextAttack recipe", "textattack")
    for early in ("huggingface_hub.constants", "transformers", "datasets"):  # They read HF_HOME on import.
        import_module(early)
    folder = cache_folder() / "textattack"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "post_install_check_3").touch()
    with patch.dict(os.environ, TA_CACHE_DIR=str(folder)):
        library = import_module("textattack")
    library.shared.utils.logger.setLevel(logging.ERROR)
    return library
