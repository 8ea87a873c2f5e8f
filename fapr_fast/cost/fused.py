"""The multiply-accumulates that fused ops really execute."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fapr_fast.ops.upsample_conv import output_size

# Ours that hold no convolution or matrix product.
ELEMENT_WISE = {
    "checked",
    "context",
    "corrupt",
    "descriptors",
    "gated_update",
    "group_norm_gelu",
    "in_unit_range",
    "largest_component",
    "moments",
    "plan",
}
# PyTorch's that hold some, and have no formula.
_HIDDEN_PRODUCTS = ("conv", "linear", "rnn", "lstm", "gru", "attention", "transformer", "_mm", "addmv", "addbmm")


def winograd(inputs: int, outputs: int, size: Sequence[int]) -> int:
    """F(4x4, 3x3): 36 products for each pair of channels and each 4x4 tile, whole or not."""
    return 36 * inputs * outputs * math.prod((side + 3) // 4 for side in size)


def _conv3x3(on_cpu: bool, inputs: int, outputs: int, size: Sequence[int]) -> int:
    return winograd(inputs, outputs, size) if on_cpu else 9 * inputs * outputs * math.prod(size)


def _upsampling_conv(on_cpu: bool, below: Sequence[int], weight: Tensor, size: Sequence[int]) -> int:
    """`below` is the (C, H, W) that is upsampled; the weight's other input channels are the skip's."""
    outputs, inputs = weight.shape[:2]
    if on_cpu:
        return winograd(inputs, outputs, size)
    return 9 * outputs * math.prod(below) + _conv3x3(on_cpu, inputs - below[0], outputs, size)


def _upsample_conv(x: Tensor, skip: Tensor | None, weight: Tensor) -> int:
    return len(x) * _upsampling_conv(x.is_cpu, x.shape[1:], weight, output_size(x, skip))


def _decode(features: list[Tensor], parameters: list[Tensor], height: int, width: int, *rest: Any) -> int:
    on_cpu, below, macs = features[0].is_cpu, tuple(features[-1].shape[1:]), 0
    for level, size in enumerate([*(skip.shape[2:] for skip in features[-2::-1]), (height, width)]):
        weight = parameters[6 * level]
        macs += _upsampling_conv(on_cpu, below, weight, size) + _conv3x3(on_cpu, len(weight), len(weight), size)
        below = (len(weight), *size)
    decoders = len(parameters) // (6 * len(features) + 2)
    return len(features[0]) * decoders * (macs + math.prod(below))


def _stage(mask: Tensor, area: Tensor, decoded: Tensor, sample_gate: Tensor, heads: list[Tensor], *rest: Any) -> int:
    return mask.numel() * sum(weight.numel() for weight in heads[::2])


def _route(mask: Tensor, pooled: Tensor, layers: list[Tensor], *rest: Any) -> int:
    """The hidden layer, and one stage's logit."""
    return len(mask) * (layers[0].numel() + len(layers[0]))


MACS_OF: dict[str, Callable[..., int]] = {
    "decode": _decode,
    "packed": lambda result, macs: macs,
    "route": _route,
    "stage": _stage,
    "upsample_conv": _upsample_conv,
}


def is_opaque(op: Any) -> bool:
    """Whether an op without a formula may hold a convolution or a matrix product."""
    namespace, _, name = str(op).partition(".")
    if namespace == "aten":
        return name in ("mv", "dot") or ("linear2d" not in name and any(part in name for part in _HIDDEN_PRODUCTS))
    return namespace not in ("prim", "prims", "profiler") and not (namespace == "fapr" and name in ELEMENT_WISE)
