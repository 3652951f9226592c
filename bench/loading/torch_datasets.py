"""A PyTorch `Dataset` or `DataLoader` as examples and labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from bench._util.seeding import seeded
from bench.errors import BenchError
from bench.loading.table_files import LABEL_NAMES

_INPUT_NAMES = ("x", "image", "img", "pixel_values", "text", "sentence")


def read_dataset(data: Any) -> tuple[list[Any], list[Any]]:
    """The inputs and the labels. It is read once, so that a random transform cannot change an example."""
    is_loader = isinstance(data, DataLoader)
    if is_loader and data.drop_last and (isinstance(data.dataset, IterableDataset) or _has_short_batch(data)):
        raise BenchError("The DataLoader would leave out its last examples. Set drop_last=False.")
    items: Iterable[Any]
    if is_loader or isinstance(data, IterableDataset):
        items = data
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__") and not hasattr(data, "dtype"):
        items = (data[row] for row in range(len(data)))
    else:
        raise BenchError(f"Give y, or a Dataset or DataLoader as x. It is a {type(data).__name__}.")

    inputs = []
    labels = []
    with seeded("dataset"):
        for item in items:
            x, y = _input_and_label(item)
            y = y.tolist() if hasattr(y, "tolist") else y
            if not is_loader or data.batch_sampler is None:
                inputs.append(_own_copy(x))
                labels.append(y)
            elif isinstance(x[0], list | tuple):
                raise BenchError("A DataLoader regroups pairs of texts and lists. Pass its .dataset instead.")
            else:
                inputs.extend(_own_copy(x))
                labels.extend(y)
    if not inputs:
        raise BenchError("x holds no examples.")
    return inputs, labels


def declared_classes(data: Any) -> Sequence[str] | None:
    """What a torchvision data set's labels stand for. An ImageFolder numbers only the folders that it finds."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    if isinstance(data, ConcatDataset):
        first, *others = map(declared_classes, data.datasets)
        if any(other != first for other in others):
            raise BenchError(
                "The parts of the ConcatDataset number different classes, so one label means several things. "
                "Give them one class_to_idx, or pass x and y."
            )
        return first
    classes = getattr(data, "classes", None)
    if getattr(data, "target_transform", None) or not isinstance(classes, list):
        return None
    if numbers := getattr(
        data, "class_to_idx", None
    ):  # This gives the labels, and need not follow `classes`.
        if sorted(numbers.values()) != list(range(len(classes))):
            return None
        classes = sorted(numbers, key=numbers.get)
    return classes if all(isinstance(name, str) for name in classes) else None


def _has_short_batch(loader: Any) -> bool:
    return bool(len(loader.sampler) % loader.batch_size)


def _own_copy(x: Any) -> Any:
    """A loader may reuse its buffers, and its workers' shared memory runs out if batches are kept."""
    return x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x


def _input_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        inputs = [name for name in _INPUT_NAMES if name in item]
        labels = ["label"] if "label" in item else [name for name in LABEL_NAMES if name in item]
        if len(inputs) == len(labels) == 1:
            return item[inputs[0]], item[labels[0]]
    elif isinstance(item, list | tuple) and len(item) == 2:
        return item[0], item[1]
    raise BenchError(
        "Without y, each item of x must be a pair of an input and its label, or a dict with 'label' and one of "
        f"{', '.join(_INPUT_NAMES)}. The first is {item!r:.100}."
    )
