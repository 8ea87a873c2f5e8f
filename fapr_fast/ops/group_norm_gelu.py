"""GroupNorm followed by exact GELU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.backends import KERNEL_DTYPES, runs_definition
from fapr_fast.ops.checks import check_companion, check_count, check_float, check_maps
from fapr_fast.ops.registry import Kernel, differentiate
from fapr_kernels.layout import empty_as


def definition(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    # F.group_norm refuses a group of one value, which a 1x1 map can give.
    return F.gelu(torch.group_norm(x, groups, weight.to(x.dtype), bias.to(x.dtype), eps)).to(x.dtype)


def _check(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float = 0.0, mixed: bool = True) -> None:
    check_maps("x", x)
    check_count("groups", groups, 1)
    if x.shape[1] % groups:
        raise ValueError(f"groups must divide the {x.shape[1]} channels of x, got {groups}")
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        check_float(name, parameter)
        master_copy = parameter.dtype == torch.float32 and x.dtype in KERNEL_DTYPES
        check_companion(name, parameter, (x.shape[1],), x, mixed or master_copy)


def _check_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor) -> None:
    if statistics.dim() != 3 or statistics.dtype != torch.float32:
        raise ValueError("statistics must be the forward op's second result")
    _check(x, statistics.shape[1], weight, bias)
    check_companion("statistics", statistics, (len(x), statistics.shape[1], 2), x, mixed=True)
    check_companion("grad", grad, x.shape, x, mixed=True)


def group_norm_gelu(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """`F.gelu(F.group_norm(x, groups, weight, bias, eps))`. Half-precision `x` may have FP32 parameters."""
    _check(x, groups, weight, bias, eps, mixed=False)
    if runs_definition(x, "group_norm_gelu"):
        return definition(x, groups, weight, bias, eps)
    return _forward(x, groups, weight, bias, eps)[0]


# The second result holds each group's mean and reciprocal deviation.
_forward = Kernel(
    "group_norm_gelu(Tensor x, int groups, Tensor weight, Tensor bias, float eps) -> (Tensor, Tensor)",
    lambda x, groups, *rest: (empty_as(x), x.new_empty(x.shape[0], groups, 2, dtype=torch.float32)),
    _check,
)
_backward = Kernel(
    "group_norm_gelu_backward(Tensor grad, Tensor x, Tensor weight, Tensor bias, Tensor statistics)"
    " -> (Tensor, Tensor, Tensor)",
    lambda grad, x, weight, bias, _: (empty_as(x), weight.new_empty(weight.shape), bias.new_empty(bias.shape)),
    _check_backward,
).overload


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, weight, bias, _ = inputs
    ctx.save_for_backward(x, weight, bias, output[1])
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_weight, grad_bias = _backward(grad, *ctx.saved_tensors)
    return grad_x, None, grad_weight, grad_bias, None


differentiate(_forward, _save, _gradients)
