"""Labelled examples, whatever they are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Text = tuple[str, ...]
"""One example's fields: a single text, or a pair."""


@dataclass(frozen=True)
class Examples:
    """Labelled examples as they are stored. `model.batch(examples[rows])` makes a `Batch` of some.

    Attributes:
        inputs: Images as N×C×H×W, or token ids padded on the right. Texts not yet encoded have N×0.
        labels: The index of each one's class.
        mask: For text: 0 at padding, and above 0 at tokens.
        texts: For text: each example's one or two fields.
    """

    inputs: Tensor
    labels: Tensor
    mask: Tensor | None = None
    texts: Sequence[Text] | None = None

    @classmethod
    def from_texts(cls, texts: Sequence[Text], labels: Sequence[int] | NDArray[np.int64]) -> Self:
        return cls(torch.empty(len(texts), 0), torch.tensor(labels, dtype=torch.long), texts=texts)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor | NDArray[Any]) -> "Examples":
        """Rows by slice or by position. Columns that hold only padding are dropped."""
        index = rows if isinstance(rows, slice) else torch.as_tensor(rows, dtype=torch.long)
        inputs = self.inputs[index]
        mask = None
        texts = self.texts
        if self.mask is not None:
            mask = self.mask[index]
            width = int((mask != 0).sum(1).max()) if len(mask) else 0
            inputs = inputs[:, :width]
            mask = mask[:, :width]
        if texts is not None:
            texts = texts[index] if isinstance(index, slice) else [texts[row] for row in index.tolist()]
        return Examples(inputs, self.labels[index], mask, texts)

    def to(self, device: torch.device) -> "Examples":
        mask = None if self.mask is None else self.mask.to(device)
        return Examples(self.inputs.to(device), self.labels.to(device), mask, self.texts)


@dataclass(frozen=True)
class Batch:
    """Examples in the space where attacks act. `batch[rows]` takes some of them.

    Attributes:
        x: Pixels in [0, 1] as N×C×H×W, or token embeddings as N×T×D.
        y: The index of each one's class.
        mask: For text, 0 at padding. Pass it to the model with `x`.
    """

    x: Tensor
    y: Tensor
    mask: Tensor | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Tensor) -> "Batch":
        return Batch(self.x[rows], self.y[rows], self.mask_of(rows))

    def mask_of(self, rows: slice | Tensor) -> Tensor | None:
        return None if self.mask is None else self.mask[rows]


@dataclass(frozen=True)
class Source:
    """A data set as loaded, before the long tail and the clients are drawn."""

    train: Examples
    test: Examples | None
    """None if the data set has no test split of its own, so that one is held out."""
    class_names: list[str]
    hash: str
    owners: NDArray[np.int64] | None = None
    """Each training example's client, where the data says."""
    notes: tuple[str, ...] = ()
    """What the record should say, such as how many repeated texts were left out."""
    train_rows: NDArray[np.int64] | None = None
    test_rows: NDArray[np.int64] | None = None
    """Each example's row in the user's file, if the examples were put in another order."""


def plain(text: Text) -> str:
    """Equal for texts that differ only in letter case or spacing."""
    return "\n".join(" ".join(field.casefold().split()) for field in text)
