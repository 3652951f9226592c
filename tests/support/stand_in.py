"""A stand-in for a CUDA device. Its tensors hold real values in the CPU's memory, and obey CUDA's rules on mixing.

A tensor is on the stand-in if its storage is marked, so views and parameters follow by themselves. Only calls
from Python are seen: a backward pass is not checked, and neither are CUDA's kernels, rounding or memory.
"""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from bench.runs.gpus import default_device

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)

_PLACE = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
_MAY_MIX = {
    Tensor.copy_,
    Tensor.view_as,
    Tensor.expand_as,
    Tensor.reshape_as,
    Tensor.data.__set__,
    torch._has_compatible_shallow_copy_type,
}
_MOVES = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as}
_JOINS = {torch.cat, torch.stack}


class StandIn(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _PLACE and _is_marked(args[0]):
            return _PLACE[func]
        if func in _MAY_MIX or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if func in _MOVES:
            return _move(func, args, kwargs)
        if kwargs.get("device") is not None:
            return _create(func, args, kwargs)
        inputs = _tensors_in([*args, *kwargs.values()])
        on_cpu = [each for each in inputs if not _is_marked(each)]
        if len(on_cpu) == len(inputs):
            return func(*args, **kwargs)
        if func in (Tensor.numpy, Tensor.__array__):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        _refuse_cpu_generator(kwargs)
        if on_cpu and not _may_mix(func, args, on_cpu):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func.__name__}.")
        result = func(*args, **kwargs)
        if func is not Tensor.__getitem__ or _is_marked(args[0]):
            _mark(result)
        return result


def _may_mix(func, args, on_cpu):
    if func in (Tensor.__getitem__, Tensor.__setitem__):
        return _may_index(*args)
    name = func.__name__
    in_place = name.startswith("__i") if name.endswith("__") else name.endswith("_")
    if func in _JOINS or (in_place and args[0] is on_cpu[0]):
        return False
    return all(each.ndim == 0 for each in on_cpu)


def _may_index(tensor, index, value=None):
    """Indices may be on the CPU. An assignment to a slice copies across devices, and one by indices does not."""
    parts = index if isinstance(index, tuple) else (index,)
    indices = [part for part in parts if isinstance(part, list) or getattr(part, "ndim", 0)]
    if not _is_marked(tensor) and any(_is_marked(each) for each in _tensors_in(indices)):
        return False
    if indices and isinstance(value, Tensor) and value.ndim:
        return _is_marked(value) == _is_marked(tensor)
    return True


def _move(func, args, kwargs):
    tensor, *rest = args
    to_device = _is_marked(tensor)
    if func in (Tensor.cpu, Tensor.cuda):
        to_device = func is Tensor.cuda
        rest = []
    for each in (*rest[:1], kwargs.get("device")):
        if isinstance(each, Tensor):
            to_device = _is_marked(each)
        elif isinstance(each, str | torch.device):
            to_device = torch.device(each).type == "cuda"
    rest = [CPU if isinstance(each, str | torch.device) else each for each in rest]
    kwargs = {key: value for key, value in kwargs.items() if key != "device"}
    moved = (Tensor.type_as if func is Tensor.type_as else Tensor.to)(tensor, *rest, **kwargs)
    return _placed(moved if to_device == _is_marked(tensor) else moved.clone(), to_device)


def _create(func, args, kwargs):
    device = torch.device(kwargs["device"])
    to_device = device.type == "cuda"
    if to_device:
        _refuse_cpu_generator(kwargs)
    made = func(*args, **kwargs | {"device": CPU if to_device else device})
    if func in (torch.as_tensor, torch.asarray) and to_device != _is_marked(made):
        made = made.clone()  # It may share its source's memory.
    return _placed(made, to_device)


def _refuse_cpu_generator(kwargs):
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def _placed(tensor, on_device):
    if on_device:
        _mark(tensor)
    return tensor


def _mark(result):
    for tensor in _tensors_in([result]):
        _storage(tensor).on_stand_in = True


def _is_marked(tensor):
    return not is_lazy(tensor) and hasattr(_storage(tensor), "on_stand_in")


def _storage(tensor):
    """Under `vmap`, with which transformers 4 builds its masks, a tensor is a wrapper with no storage."""
    return torch.func.debug_unwrap(tensor).untyped_storage()


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


@contextmanager
def _default_device_is(function):
    """Replaces the function's code, since many modules have imported the function itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(default_device, "__code__", function.__code__)
        yield patch


@contextmanager
def on_cpu():
    """Runs happen on the CPU, even if there is a GPU."""
    with _default_device_is(lambda: torch.device("cpu")):
        yield


@contextmanager
def on_stand_in():
    """Runs happen on the stand-in, which they take for a CUDA device."""

    class CpuAutocast(torch.autocast):
        def __init__(self, device_type, *arguments, **options):
            super().__init__("cpu", *arguments, **options)

    with _default_device_is(lambda: torch.device("cuda")) as patch, StandIn():
        patch.setattr(torch, "autocast", CpuAutocast)
        patch.setattr(torch.cuda, "get_device_name", lambda *_: "Stand-in")
        yield
