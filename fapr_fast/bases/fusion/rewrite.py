"""Rewrites a recorded pass, so that each convolution takes in the layers around it and runs packed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fapr_fast.ops.backends import in_reference_mode
from fapr_fast.ops.frozen.convolution import JOINED_CHANNELS, Convolution, definition, sweeps
from fapr_fast.ops.frozen.folding import fold_batch_norm
from fapr_fast.ops.frozen.resample import pooling

ADDS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)
RELUS = (F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)


def fuse(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        # `nn.Conv2d` passes all seven arguments by position.
        if node.target is F.conv2d and len(node.args) == 7 and _reads_maps(node):
            _fuse_convolution(node)
        elif (
            node.target is F.max_pool2d
            and _reads_maps(node)
            and (window := _square_window(*node.args[1:], **node.kwargs))
        ):
            _replace([node], pooling(node.all_input_nodes[0].meta["shape"], *window), node.args[0])
    # The taps' copies guard against in-place layers, of which none may be left.
    needs_copies = any(map(_writes_in_place, graph.nodes))
    for node in graph.nodes:
        if node.target is Tensor.clone and not node.kwargs and not needs_copies:
            node.target = Tensor.detach
        elif node.target is Tensor.view:  # which channels-last does not always allow
            node.target = Tensor.reshape


def _reads_maps(node: fx.Node) -> bool:
    """Whether its first argument is (N, C, H, W), and all the others are constants."""
    return node.all_input_nodes == list(node.args[:1]) and len(node.all_input_nodes[0].meta["shape"]) == 4


def _fuse_convolution(conv: fx.Node) -> None:
    """The chain's last node is rewritten in place, so that its users need no change."""
    arguments: tuple[Any, ...] = conv.args
    x, weight, bias, stride, padding, dilation, groups = arguments
    chain, residual = [conv], None
    if (norm := _sole_user(conv, [F.batch_norm])) and (statistics := _statistics(*norm.args, **norm.kwargs)):
        weight, bias = fold_batch_norm(weight, bias, *statistics)
        chain.append(norm)
    if groups != 1 or isinstance(padding, str):
        folded = weight.contiguous(memory_format=torch.channels_last)
        return _replace(chain, F.conv2d, x, folded, bias, *arguments[3:])
    if (add := _sole_user(chain[-1], ADDS)) and (residual := _residual(add, chain[-1])):
        chain.append(add)
    if relu := _sole_user(chain[-1], RELUS):
        chain.append(relu)
    size, window = x.meta["shape"][2:], sweeps(weight.shape[2:], stride, padding, dilation)
    (sources, absorbed), added = _sources(x), [residual] if residual else []
    if in_reference_mode():
        return _replace([*absorbed, *chain], definition, sources, size, weight, bias, window, residual, bool(relu))
    shapes = [source.meta["shape"] for source in sources]
    step = Convolution(weight, bias, window, size).step(shapes, size, bool(added), bool(relu))
    _replace([*absorbed, *chain], step, *sources, *added)


def _replace(chain: Sequence[fx.Node], function: Callable[..., Tensor], *args: Any) -> None:
    *absorbed, last = chain
    last.target, last.args, last.kwargs = function, args, {}
    for node in reversed(absorbed):
        node.graph.erase_node(node)


def _sole_user(node: fx.Node, functions: Sequence[object]) -> fx.Node | None:
    user, *others = node.users or [node]
    return user if not others and user.target in functions else None


def _statistics(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    **rest: Any,
) -> tuple[Any, ...] | None:
    """What folding needs of a call of `F.batch_norm`, if it can be folded."""
    statistics = running_mean, running_var, weight, bias, rest["eps"]
    return None if training or any(isinstance(each, fx.Node) for each in statistics) else statistics


def _residual(add: fx.Node, own: fx.Node) -> fx.Node | None:
    others = [node for node in add.all_input_nodes if node is not own and node.meta["shape"] == own.meta["shape"]]
    # An in-place addition into the other operand would change a tensor that others may read.
    harmless = add.args[0] is own or not _writes_in_place(add)
    return others[0] if others and harmless and not add.kwargs else None


def _sources(x: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """The maps that are doubled and joined to make `x`, and the nodes that do so."""
    parts: Any = [x]
    if x.target is torch.cat and len(x.users) == 1 and (*x.args[1:], *x.kwargs.values()) == (1,):
        parts = x.args[0]
        whole = all(isinstance(part, fx.Node) for part in parts)
        if (
            not whole
            or len(set(parts)) < len(parts)
            or any(part.meta["shape"][1] % JOINED_CHANNELS for part in parts[:-1])
        ):
            return [x], []
    doublings = [part for part in parts if _doubles(part)]
    sources = [part.args[0] if part in doublings else part for part in parts]
    return sources, doublings + [x] * (x not in parts)


def _doubles(node: fx.Node) -> bool:
    if node.target is not F.interpolate or len(node.users) != 1 or node.kwargs.get("mode") != "nearest":
        return False
    sides = [2 * side for source in node.all_input_nodes for side in source.meta["shape"][2:]]
    return sides == list(node.meta["shape"][2:])


def _square_window(size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **rest: Any) -> tuple | None:
    down, along = sweeps(size, stride or size, padding, dilation)
    return (down, rest.get("ceil_mode", False)) if down == along and down.dilation == 1 else None


def _writes_in_place(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "")
    writes = name.endswith("_") and (not name.startswith("__") or name.startswith(("__i", "__set")))
    return writes or bool(node.kwargs.get("inplace")) or "out" in node.kwargs
