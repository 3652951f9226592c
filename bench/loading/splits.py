"""Which of a data set's named parts is for training, and which for testing."""

import re
from collections.abc import Collection
from typing import TypeVar

from bench.errors import BenchError

T = TypeVar("T")

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "validation", "validation_matched", "valid", "val", "dev")
_NAMES = TRAIN_NAMES + TEST_NAMES


def role(name: str) -> str | None:
    """Either "train" or "test" for a name such as `test`, `training_set`, `seg_test` or `TrainData`."""
    word = _split_word(name)
    if word is None:
        return None
    return "train" if word in TRAIN_NAMES else "test"


def train_and_test(origin: str, names: Collection[str]) -> list[str]:
    """The training and test splits among these, or the only one that there is."""
    chosen = []
    for wanted in ("train", "test"):
        found = sorted((name for name in names if role(name) == wanted), key=_preference)
        if found[1:] and _preference(found[0]) == _preference(found[1]):
            raise BenchError(
                f"{origin} has two {wanted} splits, '{found[0]}' and '{found[1]}'. Join them, or name the "
                "one that you mean as the data or the test_data."
            )
        chosen += found[:1]
    if not chosen and len(names) != 1:
        raise BenchError(
            f"{origin} has no split named train or test. It has: {', '.join(names) or 'nothing'}."
        )
    return chosen or list(names)


def with_test_data(splits: list[T], test_splits: list[T] | None) -> list[T]:
    """The training split, and then the test split if there is one. `test_data` wins over the data's own."""
    return splits if test_splits is None else [splits[0], test_splits[-1]]


def unused_note(names: Collection[str]) -> tuple[str, ...]:
    """What a result says of the splits and files that were passed over, if there are any."""
    if not names:
        return ()
    listed = ", ".join(repr(name) for name in sorted(names)[:5])
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return (f"These parts of the data are not used: {listed}{more}.",)


def _split_word(name: str) -> str | None:
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name):
        stem: str = word.lower().removesuffix("set").removesuffix("data")
        if stem in _NAMES:
            return stem
    return None


def _preference(name: str) -> tuple[bool, int]:
    """A plain name comes before a longer one, and a test split before a validation split."""
    is_plain = name.lower() in _NAMES
    return not is_plain, _NAMES.index(name.lower() if is_plain else _split_word(name))
