"""Rewrites a recorded forward pass so that each Conv-BatchNorm-add-ReLU is one call."""

import inspect
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.bases.fusion.folding import fold_batch_norm
from fapr_fast.bases.fusion.program import Call
from fapr_fast.ops.conv_relu import conv_relu

ADDS = (torch.add, Tensor.add, Tensor.add_)
RELUS = (F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
SAME_3X3 = (1, 1), (1, 1), (1, 1), 1  # stride, padding, dilation and groups


def fuse(calls: Sequence[Call]) -> list[Call]:
    """The calls, fused. Each chain's last call is rewritten in place, so that its users need no change."""
    users = defaultdict(list)
    for call in calls:
        for used in call.inputs():
            users[used].append(call)
    absorbed: set[Call] = set()
    for call in calls:
        if call not in absorbed and (chain := _chain(call, users, absorbed)):
            last = chain[-1]
            fused = _fused(chain)
            last.function, last.args, last.kwargs = fused.function, fused.args, None
            absorbed.update(chain[:-1])
    kept = [call for call in calls if call not in absorbed]
    # The taps' copies guard against in-place layers, of which none may be left.
    needs_copies = any(map(_writes_in_place, kept))
    for call in kept:
        if call.function is Tensor.clone and not call.kwargs and not needs_copies:
            call.function = Tensor.detach
        elif call.function is Tensor.view:  # which channels-last does not always allow
            call.function = Tensor.reshape
    return kept


def _chain(conv: Call, users: dict[Call, list[Call]], absorbed: set[Call]) -> list[Call]:
    """A convolution and its BatchNorm, with the addition and ReLU that follow, while nothing else reads them."""

    def sole_user(call: Call, functions: Sequence[object]) -> Call | None:
        (user, *others) = users[call] or [call]
        return user if not others and user.function in functions and user not in absorbed else None

    # `nn.Conv2d` passes all seven arguments by position.
    if conv.function is not F.conv2d or len(conv.args) != 7 or len(conv.inputs()) != 1:
        return []
    norm = sole_user(conv, [F.batch_norm])
    if norm is None or len(norm.inputs()) != 1 or _norm_arguments(norm)["training"]:
        return []
    add = sole_user(norm, ADDS)
    # An in-place addition into the other operand would change a tensor that others may read.
    if add and not add.kwargs and len(add.inputs()) == 2 and (add.args[0] is norm or add.function is not Tensor.add_):
        return [conv, norm, add, relu] if (relu := sole_user(add, RELUS)) else [conv, norm]
    return [conv, norm, relu] if (relu := sole_user(norm, RELUS)) else [conv, norm]


def _norm_arguments(norm: Call) -> dict:
    bound = inspect.signature(F.batch_norm).bind(*norm.args, **norm.kwargs or {})
    bound.apply_defaults()
    return bound.arguments


def _fused(chain: Sequence[Call]) -> Call:
    conv, norm, *rest = chain
    x, weight, bias, *geometry = conv.args
    arguments = _norm_arguments(norm)
    scale, shift = fold_batch_norm(
        bias, *(arguments[name] for name in ("running_mean", "running_var", "weight", "bias", "eps"))
    )
    residual = next(used for used in rest[0].inputs() if used is not norm) if len(rest) == 2 else None
    if rest and weight.shape[2:] == (3, 3) and tuple(geometry) == SAME_3X3:
        return Call(conv_relu, (x, weight, scale, shift, residual))
    folded = (weight * scale.view(-1, 1, 1, 1)).contiguous(memory_format=torch.channels_last)
    return Call(_folded_conv, (x, folded, shift, tuple(geometry), residual, bool(rest)))


def _folded_conv(
    x: Tensor, weight: Tensor, shift: Tensor, geometry: tuple, residual: Tensor | None, relu: bool
) -> Tensor:
    y = F.conv2d(x, weight, shift, *geometry)
    y = y if residual is None else y.add_(residual)
    return y.relu_() if relu else y


def _writes_in_place(call: Call) -> bool:
    name, kwargs = getattr(call.function, "__name__", ""), call.kwargs or {}
    return (name.endswith("_") and name != "__getitem__") or bool(kwargs.get("inplace")) or "out" in kwargs
