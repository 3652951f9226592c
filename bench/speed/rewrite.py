"""A faster copy of an image model, for attacks to search on. It never gives a verdict."""

import copy
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bench.core.examples import Batch
from bench.speed.agreement import Response
from bench.speed.crop import crop_input
from bench.speed.pooled import PooledConvolution, halves, suits_pooling
from bench.speed.stem import StemConv2d, is_stem
from bench.speed.winograd import WinogradConv2d, use_winograd

_RELUS = (torch.relu, torch.relu_, functional.relu, functional.relu_, "relu", "relu_")


class _ChannelsLast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.to(memory_format=torch.channels_last)
        for module in filter(is_stem, self.model.modules()):
            module.__class__ = StemConv2d
        for layer in use_winograd(self.model):
            layer.freeze()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        logits: Tensor = self.model(x.contiguous(memory_format=torch.channels_last), mask)
        return logits


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, StemConv2d | WinogradConv2d) or super().is_leaf_module(m, module_qualified_name)


def rewritten(model: nn.Module, probe: Batch) -> nn.Module | None:
    """The first rewrite whose logits and gradients match the model's on `probe`, if there is one."""
    if probe.x.ndim != 4 or not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return None
    expected = Response.of(model, probe)
    for rewrite in (lambda m: _ChannelsLast(_simplify_children(m)), _ChannelsLast, _simplify_children):
        # A user's model may refuse to be copied, traced or laid out anew in any number of ways.
        with suppress(Exception):
            candidate: nn.Module = rewrite(copy.deepcopy(model))
            if Response.of(candidate, probe).matches(expected):
                _crop_unread_edge(candidate, model, probe, expected)
                return candidate
    return None


def _crop_unread_edge(faster: nn.Module, model: nn.Module, probe: Batch, expected: Response) -> None:
    with suppress(Exception), ExitStack() as undo:
        height, width = (expected.gradient.abs().sum((0, 1)).nonzero().amax(0) + 1).tolist()
        if (height, width) != probe.x.shape[2:]:
            # A zero gradient may be chance. A NaN that changes nothing is not.
            poisoned = torch.full_like(probe.x, torch.nan)
            poisoned[:, :, :height, :width] = probe.x[:, :, :height, :width]
            undo.enter_context(crop_input(faster, probe.x.shape[2:], (height, width)))
            if model(poisoned, None).isfinite().all() and Response.of(faster, probe).matches(expected):
                undo.pop_all()


def _simplify_children(module: nn.Module) -> nn.Module:
    """Rewrites the largest parts of `module` that torch.fx can trace."""
    for name, child in list(module.named_children()):
        if next(child.children(), None) is None:
            continue
        try:
            traced = fx.GraphModule(child, _Tracer().trace(child))
        except Exception:
            _simplify_children(child)
        else:
            setattr(module, name, _simplify(traced))
    return module


def _simplify(traced: fx.GraphModule) -> fx.GraphModule:
    calls = Counter(node.target for node in traced.graph.nodes if node.op == "call_module")

    def module_of(node: object) -> nn.Module | None:
        is_module = isinstance(node, fx.Node) and node.op == "call_module"
        return traced.get_submodule(str(node.target)) if isinstance(node, fx.Node) and is_module else None

    for node in list(traced.graph.nodes):
        if node.op == "call_method" and node.target == "view":
            node.target = "reshape"
        before = node.args[0] if node.args else None
        if not isinstance(before, fx.Node) or len(before.users) > 1:
            continue
        here = module_of(node)
        earlier = module_of(before)
        if isinstance(here, nn.BatchNorm2d) and isinstance(earlier, nn.Conv2d) and calls[before.target] == 1:
            if here.track_running_stats:
                traced.add_submodule(str(before.target), fuse_conv_bn_eval(earlier, here))
                node.replace_all_uses_with(before)
                traced.graph.erase_node(node)
        elif _is_max_pool(node, here) and (isinstance(earlier, nn.ReLU) or before.target in _RELUS):
            # The two commute, and the ReLU then has a quarter of the work.
            node.replace_input_with(before, before.all_input_nodes[0])
            node.replace_all_uses_with(before)
            before.replace_input_with(before.all_input_nodes[0], node)
            node.append(before)
    for node in list(traced.graph.nodes):
        if not _halves(node, module_of(node)):
            continue
        before = node.all_input_nodes[0]
        conv = module_of(before)
        if suits_pooling(conv) and len(before.users) == 1 and calls[before.target] == 1:
            traced.add_submodule(str(before.target), PooledConvolution(conv))
            node.replace_all_uses_with(before)
            traced.graph.erase_node(node)
    traced.recompile()
    return traced


def _halves(node: fx.Node, module: nn.Module | None) -> bool:
    if module is None and _is_max_pool(node, None):
        with suppress(TypeError):
            options: dict[str, Any] = dict(node.kwargs)
            module = nn.MaxPool2d(*cast("Any", node.args[1:]), **options)
    return halves(module)


def _is_max_pool(node: fx.Node, module: nn.Module | None) -> bool:
    return isinstance(module, nn.MaxPool2d) or node.target in (functional.max_pool2d, torch.max_pool2d)
