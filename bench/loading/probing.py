"""Finding out, by trying, how a model wants to be called. What stays ambiguous is refused."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from bench._util.seeding import seeded
from bench.errors import BenchError
from bench.loading.conventions import Convention
from bench.loading.gradients import find_way
from bench.loading.scores import Key, Reading, candidates
from bench.plugins.files import describe

_FIXED_SIZES = (1, 2, 4, 8, 10, 16, 20, 25, 32, 50, 64, 100, 128, 200, 256, 500, 512)
_LARGEST_PROBE = 1 << 24
_SCORE_NAMES = ("logits", "logit", "scores", "probs", "probabilities")


def find_convention(network: nn.Module, x: Tensor, classes: int, layout: str, *, sure: bool) -> Convention:
    """`x` is eight or more inputs as N×C×H×W, and `layout` how the data gave them.

    If `sure`, the user passes the model that layout. The model must be frozen and in evaluation mode.
    """
    with torch.no_grad():
        convention = _find_input(network, x, layout)
        convention = replace(convention, reading=Reading(_find_key(network, convention, x, classes)))
        if layout == "hwc" and x.shape[1] > 1:
            _check_axes(network, convention, x, sure=sure)
        if _gives_probabilities(network, convention, x):
            convention = replace(convention, reading=replace(convention.reading, probabilities=True))
        _check_independent(network, convention, x[:8])
    return replace(convention, gradient=find_way(network, partial(convention.logits, network), x[:2]))


def _arrangements(x: Tensor, layout: str) -> list[str]:
    _, channels, height, width = x.shape
    if layout == "flat":
        return ["flat", "chw"] if height == width else ["flat"]
    return list(dict.fromkeys([layout, "chw", "flat", "hwc", *(("hw", "rgb") if channels == 1 else ())]))


def _conventions(network: nn.Module, x: Tensor, layout: str) -> Iterator[Convention]:
    own = (tensor.dtype for tensor in network.state_dict().values() if isinstance(tensor, Tensor))
    floats = [dtype for dtype in own if dtype.is_floating_point]
    declared = getattr(network, "input_dtype", None)
    dtypes = dict.fromkeys(
        [declared] if isinstance(declared, torch.dtype) else [*floats[:1], torch.float32, *floats]
    )
    for size in (None, *(size for size in _FIXED_SIZES if size * x[0].numel() <= _LARGEST_PROBE)):
        for arrangement in _arrangements(x, layout):
            for dtype in dtypes:
                yield Convention(arrangement, dtype, size)


def _try(network: nn.Module, convention: Convention, x: Tensor) -> None:
    for rows in (x[:1],) if convention.batch_size else (x[:5], x[:2]):
        convention.logits(network, rows)


class _KeepsStateError(BenchError):
    pass


def _check_stateless(network: nn.Module, convention: Convention, x: Tensor) -> None:
    """With the same random draws, a second call must repeat the first, unless no tensor of the model has changed."""
    answers = []
    states = []
    for _ in range(2):
        with seeded("state"):
            answers.append(convention.logits(network, x[:1] if convention.batch_size else x[:5]))
        states.append(_loose_tensors(network))
    first, second = states
    changed = [name for name in second if name not in first or not torch.equal(first[name], second[name])]
    if changed and answers[0].isfinite().all() and not _close(answers[0], answers[1], 1e-5):
        raise _KeepsStateError(
            f"The model keeps state from one call to the next, in '{changed[0]}', so an answer depends on the "
            "inputs before it. Reset that state at the start of forward()."
        )


def _loose_tensors(network: nn.Module) -> dict[str, Tensor]:
    tensors = {}
    for prefix, module in network.named_modules():
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            if type(value) is Tensor and value.layout == torch.strided:
                tensors[f"{prefix}.{name}".lstrip(".")] = value.detach().clone()
    return tensors


def _find_input(network: nn.Module, x: Tensor, layout: str) -> Convention:
    errors: list[Exception] = []
    for convention in _conventions(network, x, layout):
        try:
            _check_stateless(network, convention, x)
            _try(network, convention, x)
            return convention
        except _KeepsStateError:
            raise
        except Exception as error:  # The user's code may fail in any way.
            errors.append(error.with_traceback(None) if errors else error)
    raise BenchError(
        f"The model cannot score inputs of shape {tuple(x.shape[1:])}. {describe(errors[0])}"
    ) from errors[0]


def _find_key(network: nn.Module, convention: Convention, x: Tensor, classes: int) -> Key:
    batch = convention.batches(x)[0][0]
    found = candidates(network(batch), batch)
    if len(found) == 1:
        return next(iter(found))
    if named := [key for name in _SCORE_NAMES for key in found if str(key).lower() == name]:
        return named[0]
    widths = {key: max(2, scores.shape[1]) for key, scores in found.items()}
    fitting = [key for key in found if widths[key] == classes] or [
        key for key in found if widths[key] > classes
    ]

    # Logits beside their own probabilities are one answer.
    for key in fitting:
        forms = (found[key], found[key].softmax(1), found[key].log_softmax(1), found[key].sigmoid())
        if all(any(_close(form, found[other], 1e-3) for form in forms) for other in fitting):
            return key
    shapes = ", ".join(f"{key!r} with {scores.shape[1]} columns" for key, scores in found.items())
    raise BenchError(
        f"The model returns several tensors that could be the scores of {classes} classes: {shapes}. "
        "Return the logits alone, or in a dictionary under 'logits'."
    )


def _check_axes(network: nn.Module, convention: Convention, x: Tensor, *, sure: bool) -> None:
    """A model that flattens its input takes either order of the axes, and is right on one of them only."""
    if convention.arrangement == "flat":
        raise BenchError(
            "The images are N×H×W×C and the model takes flat rows, whose colours may come first or last. "
            "Flatten the images as the model was trained on them."
        )
    if sure or convention.arrangement != "hwc":
        return
    try:
        other = replace(convention, arrangement="chw").logits(network, x)
    except Exception:
        return
    if not _close(other, convention.logits(network, x), 1e-4):
        raise BenchError(
            "The images are N×H×W×C, and the model takes both that and N×C×H×W, with different answers. Save "
            "them as N×C×H×W, and permute inside the model if it wants the channels last."
        )


def _gives_probabilities(network: nn.Module, convention: Convention, x: Tensor) -> bool:
    def answer(inputs: Tensor) -> Tensor:
        with seeded("answer"):
            return convention.rows(network, partial(convention.reading.scores, network), inputs).float()

    scores = answer(x)
    if scores.min() < 0 or scores.max() > 1:
        return False
    if convention.reading.unsquashed(network, convention.batches(x)[0][0])[1] is not None:
        return True
    if scores.shape[1] > 1:
        return bool((scores.sum(1) - 1).abs().max() < 2e-2)
    # One number in [0, 1] is a logit (cut at 0) or a probability (cut at 0.5). Only a logit can leave it.
    with suppress(Exception):
        for far in (1e3 * (x - 0.5), 1e3 * (0.5 - x)):
            scores = torch.cat([scores, answer(far).nan_to_num(0.5)])
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _check_independent(network: nn.Module, convention: Convention, x: Tensor) -> None:
    def logits(inputs: Tensor) -> Tensor:
        with seeded("company"):
            return convention.logits(network, inputs)

    expected = logits(x)
    changed = x.clone()
    changed[::2] = x[::2] ** 4 * torch.tensor([0.1, 0.3, 0.6, 1.0], device=x.device).view(4, 1, 1, 1)
    changed[0] = 0
    changed[6] = 1
    noise = (logits(x) - expected).abs().max()
    rounding = math.sqrt(torch.finfo(convention.dtype).eps) if convention.dtype.itemsize < 4 else 1e-4
    if (logits(changed) - expected)[1::2].abs().max() > 4 * noise + rounding * expected.abs().max():
        raise BenchError(
            "The model's answer for one image depends on the other images in its batch, so no example has a "
            "verdict of its own. Look for BatchNorm without running statistics or traced in training mode, a "
            "softmax over dim=0, or a mean, a minimum or a maximum over the batch."
        )


def _close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    return one.shape == other.shape and bool((one - other).abs().max() <= tolerance * other.abs().max())
