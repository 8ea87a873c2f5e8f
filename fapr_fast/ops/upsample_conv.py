"""A 3x3 convolution of a bilinearly doubled tensor and a skip, neither upsampled nor joined in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.backends import is_exporting, runs_definition
from fapr_fast.ops.checks import autocast_dtype, check_companion, check_maps, half_size
from fapr_fast.ops.registry import Kernel, differentiate
from fapr_kernels.layout import empty_as


def output_size(x: Tensor, skip: Tensor | None) -> tuple[int, int]:
    return (2 * x.shape[2], 2 * x.shape[3]) if skip is None else (skip.shape[2], skip.shape[3])


def _cropped(x: Tensor, size: tuple[int, int]) -> Tensor:
    if not is_exporting():
        return x[..., : size[0], : size[1]]
    # A slice would tie a dynamic export to even sizes, if its example has them.
    for dim, side in enumerate(size, 2):
        if not torch.fx.experimental.symbolic_shapes.statically_known_true(x.shape[dim] == side):
            x = x.index_select(dim, torch.arange(side, device=x.device))
    return x


def definition(x: Tensor, skip: Tensor | None, weight: Tensor, size: tuple[int, int] | None = None) -> Tensor:
    x = _cropped(F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=False), size or output_size(x, skip))
    return F.conv2d(x if skip is None else torch.cat([x, skip], 1), weight, padding=1)


def _check(x: Tensor, skip: Tensor | None, weight: Tensor) -> None:
    check_maps("x", x)
    check_maps("weight", weight)
    channels = x.shape[1]
    if skip is not None:
        check_maps("skip", skip)
        if (half_size(skip.shape[2]), half_size(skip.shape[3])) != x.shape[2:]:
            raise ValueError(
                f"x must be half the size of skip, rounded up: got shapes {tuple(x.shape)} and {tuple(skip.shape)}"
            )
        check_companion("skip", skip, (x.shape[0], *skip.shape[1:]), x)
        channels += skip.shape[1]
    check_companion("weight", weight, (weight.shape[0], channels, 3, 3), x)


def _check_backward(grad: Tensor, x: Tensor, skip: Tensor | None, weight: Tensor) -> None:
    _check(x, skip, weight)
    check_companion("grad", grad, (len(x), len(weight), *output_size(x, skip)), x)


def upsample_conv(x: Tensor, skip: Tensor | None, weight: Tensor) -> Tensor:
    """`conv3x3(cat(bilinear_x2(x), skip))`. Where `skip` is odd, the doubled `x` loses its last row or column."""
    _check(x, skip, weight)
    if runs_definition(x, "upsample_conv"):
        return definition(x, skip, weight)
    if (dtype := autocast_dtype(x)) is not None:
        x, skip, weight = x.to(dtype), None if skip is None else skip.to(dtype), weight.to(dtype)
    return _forward(x, skip, weight)


_forward = Kernel(
    "upsample_conv(Tensor x, Tensor? skip, Tensor weight) -> Tensor",
    lambda x, skip, weight: empty_as(x, (x.shape[0], weight.shape[0], *output_size(x, skip))),
    _check,
)
# Without a skip, its gradient is an empty tensor.
_backward = Kernel(
    "upsample_conv_backward(Tensor grad, Tensor x, Tensor? skip, Tensor weight) -> (Tensor, Tensor, Tensor)",
    lambda grad, x, skip, weight: (
        empty_as(x),
        x.new_empty(0) if skip is None else empty_as(skip),
        weight.new_empty(weight.shape),
    ),
    _check_backward,
).overload


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, skip, weight = ctx.saved_tensors
    grad_x, grad_skip, grad_weight = _backward(grad, x, skip, weight)
    return grad_x, None if skip is None else grad_skip, grad_weight


differentiate(_forward, lambda ctx, inputs, output: ctx.save_for_backward(*inputs), _gradients)
